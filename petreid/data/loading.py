"""Read sources into one table of readable photos."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from petreid.data.duplicates import drop_duplicate_photos
from petreid.data.file_scan import PHOTO_SUFFIXES, FileTree, inspect_files
from petreid.data.layouts import list_photos
from petreid.data.layouts.directory_tables import has_photo_table
from petreid.data.layouts.filenames import to_singular
from petreid.data.near_duplicates import find_links
from petreid.data.schema import (
    BOX_COLUMNS,
    OPTIONAL_DEFAULTS,
    Diagnostics,
    SkippedFile,
    list_box_columns,
    normalize_boxes,
    select_columns,
)
from petreid.data.source import Source, SourceLike
from petreid.data.synthetic import generate_demo_dataset
from petreid.errors import InputError, format_suggestion
from petreid.formatting import format_count, format_list
from petreid.store.cache import Cache

MAX_UNREADABLE_FRACTION, MAX_UNREADABLE_COUNT = 0.1, 5
"""A source is rejected if its unreadable files exceed both limits."""

_SPLITTING_COLUMNS = ["animal", "is_saved_split", "pixel_digest", "width", "capture_time", "thumbnail"]
_NO_IDENTITY_REASON = "it has no animal label"
_UNKNOWN_IDENTITY_REASON = "its animal is marked as unknown"


@dataclass(frozen=True)
class PhotoSet:
    """The labeled photos of one or more sources, before they are split."""

    table: pd.DataFrame
    """`COLUMNS`, where `split` is the published split or null, and these: `origin` is the name of the `Source` (which
    `source` may subdivide), `animal` is the unqualified identity, `is_saved_split` is from `Listing`, and
    `pixel_digest`, `width`, `capture_time` and `thumbnail` are as in `FileInfo`."""
    sources: dict[str, Source]
    """Keyed by the values of the `origin` column."""
    name: str
    synthetic: bool
    skipped: list[SkippedFile]
    notes: list[str]
    cache: Cache

    @cached_property
    def links(self) -> pd.DataFrame:
        """The pairs of near-duplicate rows, as `find_links` returns them."""
        return find_links(self.table, self.cache)


def read_photos(sources: Sequence[SourceLike], cache: Cache) -> PhotoSet:
    """List, label, validate and deduplicate the photos of `sources`, or of the demo dataset if there are none."""
    parsed_sources = [Source.from_value(source) for source in sources] or [Source(generate_demo_dataset(cache))]
    names = _disambiguate_names([source.name for source in parsed_sources])
    diagnostics = Diagnostics()
    tables = []
    for name, source in zip(names, parsed_sources, strict=True):
        rows = _read_source(source, name, cache, diagnostics)
        if len(names) > 1:
            rows["identity"] = f"{name}/" + rows["identity"]
            rows["source"] = (f"{name}/" + rows["source"]).str.removesuffix("/")
        tables.append(rows.assign(source=rows["source"].replace("", name), origin=name))
    table = drop_duplicate_photos(_concat_tables(tables), diagnostics)
    table = table.sort_values(["digest", *list_box_columns(table), "identity"])
    return PhotoSet(
        table=select_columns(table, ["origin", *_SPLITTING_COLUMNS]),
        sources=dict(zip(names, parsed_sources, strict=True)),
        name=" + ".join(names),
        synthetic=bool(table["is_synthetic"].any()),
        skipped=diagnostics.skipped,
        notes=diagnostics.notes,
        cache=cache,
    )


def read_any_photos(sources: Sequence[str], cache: Cache) -> tuple[pd.DataFrame, list[SkippedFile]]:
    """Return the photos to crop or embed, which need no labels, and the skipped files.

    Each of `sources` is a ``--data`` value, a single photo or a flat directory of photos.
    """
    unlabeled_paths = {source: _list_unlabeled_photos(Path(source).expanduser().resolve()) for source in sources}
    paths = {path for source_paths in unlabeled_paths.values() for path in source_paths}
    tables, diagnostics = [], Diagnostics()
    if labeled_sources := [source for source in unlabeled_paths if not unlabeled_paths[source]]:
        photos = read_photos(labeled_sources, cache)
        tables.append(photos.table.drop(columns=_SPLITTING_COLUMNS))
        for file in photos.skipped:
            if file.reason in (_NO_IDENTITY_REASON, _UNKNOWN_IDENTITY_REASON):
                paths.add(file.path)
            else:
                diagnostics.skipped.append(file)
    if sorted_paths := sorted(paths):
        files = inspect_files(sorted_paths, cache).loc[sorted_paths].reset_index(names="path")
        files = diagnostics.drop_rows(files, files["error"] != "", files["error"])
        tables.append(files[["path", "digest", "color_converted"]].assign(**dict.fromkeys(BOX_COLUMNS, np.nan)))
    table = _concat_tables(tables)
    if table.empty:
        raise InputError("{} cannot be read: {}.".format(*diagnostics.skipped[0]))
    return table, diagnostics.skipped


def _concat_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `tables`. Each column of `OPTIONAL_DEFAULTS` is filled, or dropped if it has only its default."""
    table = pd.concat(tables, ignore_index=True)
    for column in table.columns.intersection(list(OPTIONAL_DEFAULTS)):
        default = OPTIONAL_DEFAULTS[column]
        values = table.pop(column).fillna(default).astype(type(default))
        if values.any():
            table[column] = values
    return table


def _disambiguate_names(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]


def _read_source(source: Source, name: str, cache: Cache, diagnostics: Diagnostics) -> pd.DataFrame:
    listing = list_photos(source)
    diagnostics.notes += [f"{name}: {note}" for note in listing.notes]
    diagnostics.skipped += listing.skipped
    rows = _apply_species_option(listing.rows, source.options.species, name)
    rows = diagnostics.drop_rows(rows, rows["identity"] == "", _NO_IDENTITY_REASON)
    rows = diagnostics.drop_rows(rows, rows["animal"].str.lower() == "unknown", _UNKNOWN_IDENTITY_REASON)
    if rows.empty:
        raise InputError(f"No photo in {name} has an animal label.")

    labeled_times = rows.pop("capture_time") if "capture_time" in rows else pd.Series(np.nan, rows.index)
    rows = rows.join(inspect_files(rows["path"].unique().tolist(), cache), on="path")
    rows["capture_time"] = labeled_times.fillna(rows["capture_time"])
    _validate_unreadable_count(rows.drop_duplicates("path"), name)
    rows = diagnostics.drop_rows(rows, rows["error"] != "", rows["error"])
    has_day_labels = (rows["day"] != "").any()
    return normalize_boxes(rows).assign(day=rows["day" if has_day_labels else "capture_day"])


def _apply_species_option(rows: pd.DataFrame, requested: str | None, source_name: str) -> pd.DataFrame:
    """Keep the rows of the `requested` species. If the source has no species labels, assign it to every row."""
    species = rows["species"].str.lower()
    if requested is None:
        return rows.assign(species=species)
    requested = to_singular(requested.lower())
    if (species == "").all():
        return rows.assign(species=requested)
    if not (species == requested).any():
        raise InputError(f"{source_name} has no species '{requested}'.{format_suggestion(requested, species.unique())}")
    return rows[species == requested].assign(species=requested)


def _validate_unreadable_count(files: pd.DataFrame, source_name: str) -> None:
    unreadable = files[files["error"] != ""]
    max_count = max(MAX_UNREADABLE_COUNT, MAX_UNREADABLE_FRACTION * len(files))
    if len(unreadable) == len(files) or len(unreadable) > max_count:
        raise InputError(
            f"{len(unreadable):,} of the {format_count(len(files), 'photo')} of {source_name} cannot be read, which is "
            f"too many to skip: {format_list(unreadable['path'] + ' (' + unreadable['error'] + ')')}. "
            "Copy or download them again, or correct their paths."
        )


def _list_unlabeled_photos(path: Path) -> list[str]:
    """Return the photos at `path` if it is one photo or a flat directory without a table. Otherwise return []."""
    if not path.is_dir():
        return [str(path)] if path.suffix.lower() in PHOTO_SUFFIXES else []
    tree = FileTree.from_directory(path)
    return tree.list_photo_paths(()) if list(tree.photos) == [()] and not has_photo_table(tree) else []
