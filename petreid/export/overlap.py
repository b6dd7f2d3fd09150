"""Recognizes a model's training and validation animals in other files: by resized copies, and by their names.

Neither signature is proof, unlike the content hashes of `SeenPhotos`, so a match gives a warning and not an error.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from petreid.data.file_scan import inspect_files, read_box_thumbnails
from petreid.data.thumbnails import ThumbnailIndex
from petreid.evaluation.seen_photos import SeenPhotos, describe_rows
from petreid.formatting import format_count, format_list
from petreid.hashing import compute_hash
from petreid.store.cache import Cache

_MAX_DIFFERING_BITS = 2
_MIN_DISTINCT_LEVELS = 16
"""A thumbnail with fewer distinct values is nearly flat, and its perceptual hash is noise."""


def add_signatures(seen_photos: SeenPhotos, split_table: pd.DataFrame, cache: Cache) -> SeenPhotos:
    """Add the hashed names of the seen animals of `split_table`, and the perceptual hashes of their readable photos.

    A name is omitted if another animal of the split has it too, as when each directory numbers its animals from 1.
    """
    is_seen = pd.Series(seen_photos.find_seen_rows(split_table), split_table.index)
    name_hashes = _hash_names(split_table["identity"], seen_photos.salt)
    is_seen_animal = is_seen.groupby(split_table["identity"]).transform("any")
    perceptual_hashes: set[int] = set()
    for _, rows in split_table.groupby("source"):  # The cache of inspected files has one table per source.
        indices, hashes = _compute_perceptual_hashes(rows, cache)
        perceptual_hashes.update(hashes[is_seen[indices], 0].tolist())
    signatures = {
        "name_hashes": sorted(set(name_hashes[is_seen]) - set(name_hashes[~is_seen_animal])),
        "perceptual_hashes": [f"{value:016x}" for value in sorted(perceptual_hashes)],
    }
    return seen_photos.model_copy(update=signatures)


def list_overlap_warnings(seen_photos: SeenPhotos, rows: pd.DataFrame, cache: Cache) -> list[str]:
    """Return warnings on the animals of `rows` that the model has seen. One seen photo makes its animal seen."""
    rows = rows.reset_index(drop=True).assign(identity=lambda rows: rows.get("identity"))
    is_identical = seen_photos.find_seen_rows(rows)
    is_copy = ~is_identical & _find_copies(seen_photos, rows, cache)
    warnings = list(filter(None, [seen_photos.describe_overlap(rows)]))
    if is_copy.any():
        warnings.append(f"The model's training or validation used near-copies of {describe_rows(rows[is_copy])}.")
    if warnings:
        warnings[-1] += " Scores on any photos of those animals overstate its accuracy."
    identities = rows["identity"].dropna().drop_duplicates()
    identities = identities[~identities.isin(rows.loc[is_identical | is_copy, "identity"])]
    if names := sorted(identities[_hash_names(identities, seen_photos.salt).isin(seen_photos.name_hashes)]):
        warnings.append(
            f"The model's training or validation used the names of {format_count(len(names), 'animal')} "
            f"({format_list(names, 3)}). If they are the same animals, scores on them overstate its accuracy."
        )
    return warnings


def _find_copies(seen_photos: SeenPhotos, rows: pd.DataFrame, cache: Cache) -> NDArray[np.bool_]:
    """Return the mask of the `rows` whose perceptual hash, in some orientation, is close to that of a seen photo."""
    is_copy = np.zeros(len(rows), bool)
    if seen_photos.perceptual_hashes:
        seen_hashes = np.array([int(value, 16) for value in seen_photos.perceptual_hashes], np.uint64)
        for index, hashes in zip(*_compute_perceptual_hashes(rows, cache), strict=True):
            is_copy[index] = np.bitwise_count(hashes[:, None] ^ seen_hashes).min() <= _MAX_DIFFERING_BITS
    return is_copy


def _compute_perceptual_hashes(rows: pd.DataFrame, cache: Cache) -> tuple[pd.Index, NDArray[np.uint64]]:
    """Return the index labels of the `rows` that are unchanged and not flat, and their hashes in each orientation."""
    files = inspect_files(rows["path"].unique().tolist(), cache)
    rows = rows[rows["digest"] == rows["path"].map(files["digest"])]
    thumbnails = rows["path"].map(files["thumbnail"])
    if (has_box := rows["box_left"].notna()).any():
        thumbnails = thumbnails.mask(has_box, read_box_thumbnails(rows[has_box], cache))
    thumbnails = thumbnails.loc[[len(set(thumbnail)) >= _MIN_DISTINCT_LEVELS for thumbnail in thumbnails]]
    return thumbnails.index, ThumbnailIndex(thumbnails).hashes


def _hash_names(identities: pd.Series, salt: str) -> pd.Series:
    """Hash each name without its case and its qualifiers, which depend on the other sources."""
    return identities.map({name: compute_hash(salt, name.rpartition("/")[2].casefold())[:16] for name in {*identities}})
