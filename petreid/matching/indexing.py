"""Builds a gallery, and synchronizes it with its sources."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from filelock import FileLock

from petreid.data.loading import read_photos
from petreid.data.schema import SkippedFile
from petreid.data.source import Source, SourceLike
from petreid.errors import InputError
from petreid.evaluation.similarity import Floats, Ints
from petreid.export.bundle import Bundle
from petreid.matching.embedding import embed_rows
from petreid.matching.gallery_history import record_change, restore_last_snapshot
from petreid.matching.gallery_store import (
    ENTRIES_FILE,
    MODEL_DIRECTORY,
    GalleryEntries,
    create_gallery_directory,
    find_repeated_rows,
    open_gallery_directory,
    read_entries,
    validate_model_key,
    write_entries,
)
from petreid.matching.synchronization import (
    build_source_rows,
    find_row_indices,
    list_label_conflicts,
    merge_sources,
    remove_rows,
)
from petreid.models.inference import Model, load_model
from petreid.store.cache import Cache
from petreid.store.cleanup import find_partial_files, remove_paths


@dataclass(frozen=True)
class IndexSummary:
    """The size of a gallery after `index_photos` or `undo_index`, and what changed."""

    photos: int
    animals: int
    added: int
    """The number of new photos. `index_photos` embedded only these."""
    removed: int
    sources: dict[str, int]
    """The number of photos from each directory or table, including those indexed earlier. Sources may overlap."""
    skipped: list[SkippedFile]
    notes: list[str]


def index_photos(
    photos: SourceLike | Iterable[SourceLike],
    gallery: str | Path,
    *,
    model: str | Path | None = None,
    remove: str | Path | Iterable[str | Path] = (),
    int8: bool = False,
    cache: str | Path | None = None,
) -> IndexSummary:
    """Create or update a gallery. Only new photos are embedded.

    Photos that are no longer in one of the given sources are removed. Photos from other sources are always kept.
    `undo_index` reverts the change.

    Args:
        photos: A directory, table file, data frame or `Source`, or an iterable of them.
        gallery: The gallery's directory. It is created if needed.
        model: The directory of an exported model, of a trial, or of a sweep, whose best trial is used. A new gallery
            copies it, or by default the pretrained backbone, and rejects any other model from then on.
        remove: The identities of animals, or the paths of photos, directories or tables, to remove from the gallery.
        int8: Whether to quantize the model, which is then faster on an x86 CPU. A new gallery keeps it quantized.
        cache: The cache directory to use instead of the default one.

    Returns:
        The gallery's size, the numbers of photos added and removed, and the files that were skipped.

    Raises:
        InputError: If a source cannot be read or another drive is at its path, `gallery` contains other files, `model`
            is not the gallery's model, or an item of `remove` matches nothing.

    Example:
        >>> summary = petreid.index_photos("shelter", "gallery", model="model")
        >>> print(summary.added, summary.removed)
    """
    shared_cache = Cache.from_directory(cache)
    source_values = [photos] if isinstance(photos, str | os.PathLike | pd.DataFrame | Source) else list(photos)
    photo_sets = [(source, read_photos([source], shared_cache)) for source in map(Source.from_value, source_values)]
    bundle = None if model is None else Bundle.from_path(model, shared_cache)
    directory = create_gallery_directory(gallery) if photo_sets else open_gallery_directory(gallery)
    model_directory = directory / MODEL_DIRECTORY
    with _lock_gallery(directory):
        entries = read_entries(directory)
        if entries is None and not photo_sets:
            raise InputError(f"The gallery {gallery} is empty. Pass the photos to add to it.")
        if bundle is None:
            has_model = model_directory.exists()
            bundle = Bundle.from_path(directory, shared_cache) if has_model else Bundle.from_pretrained(shared_cache)
        if int8:
            bundle.model.quantize()
        if entries is not None or model_directory.exists():  # That copy of a model may be the only one: keep it.
            expected_key = load_model(directory, cache=shared_cache).key if entries is None else entries.model_key
            if bundle.model.key != expected_key:
                bundle = _keep_stored_decoding(bundle, model_directory)
            model_name = f"{model or model_directory}{' in int8' * int8}"
            validate_model_key(bundle.model.key, expected_key, model_name, gallery)

        old_table = build_source_rows(*photo_sets[0])[:0] if entries is None else entries.to_frame()
        table, merge_notes = merge_sources(old_table, photo_sets)
        table = remove_rows(table, [remove] if isinstance(remove, str | Path) else remove)
        embeddings = _update_embeddings(table, find_row_indices(old_table, table).to_numpy(), entries, bundle.model)
        with record_change(directory):
            if model_directory.exists() and (model is None or _has_intact_copy(model_directory, bundle.model)):
                bundle.write_metadata(model_directory)  # It may add a calibration.
            else:
                bundle.save_to_directory(model_directory)
            write_entries(directory, table, embeddings, bundle.model.key)
    skipped = [file for _, photo_set in photo_sets for file in photo_set.skipped]
    notes = [note for _, photo_set in photo_sets for note in photo_set.notes]
    return _summarize_change(old_table, table, skipped, notes + merge_notes + list_label_conflicts(table))


def undo_index(gallery: str | Path) -> IndexSummary:
    """Revert the last change that `index_photos` made to a gallery. Repeat it to revert up to ten changes.

    It needs neither the photos nor the cache.

    Args:
        gallery: The gallery's directory.

    Returns:
        The gallery's size, and the numbers of photos that were restored and removed.

    Raises:
        InputError: If `gallery` is not a gallery, or has no change left to undo.

    Example:
        >>> summary = petreid.index_photos([], "gallery", remove="Rex")
        >>> petreid.undo_index("gallery").added == summary.removed
        True
    """
    directory = open_gallery_directory(gallery)
    with _lock_gallery(directory):
        old_table = None
        with suppress(InputError):  # A damaged file can be reverted too.
            old_table = GalleryEntries(directory / ENTRIES_FILE).to_frame()
        restore_last_snapshot(directory)
        table = GalleryEntries(directory / ENTRIES_FILE).to_frame()
    return _summarize_change(table[:0] if old_table is None else old_table, table, [], [])


@contextmanager
def _lock_gallery(directory: Path) -> Iterator[None]:
    """Wait for any other writer, and delete the temporary files of a killed one."""
    with FileLock(directory / "lock"):
        remove_paths(find_partial_files(directory), directory)
        yield


def _has_intact_copy(model_directory: Path, model: Model) -> bool:
    try:
        return load_model(model_directory, cache=model.cache).key == model.key
    except InputError:
        return False


def _keep_stored_decoding(bundle: Bundle, model_directory: Path) -> Bundle:
    """Return `bundle` with the gallery's model if the two differ only in decoding, so that it can add a calibration."""
    if not model_directory.exists():
        return bundle
    stored_model = load_model(model_directory, cache=bundle.model.cache)
    variant = copy(stored_model)
    variant.recipe = stored_model.recipe.model_copy(update={"color_profiles": bundle.model.recipe.color_profiles})
    return replace(bundle, model=stored_model) if variant.key == bundle.model.key else bundle


def _summarize_change(
    old_table: pd.DataFrame, table: pd.DataFrame, skipped: list[SkippedFile], notes: list[str]
) -> IndexSummary:
    old_photos, photos = old_table[~find_repeated_rows(old_table)], table[~find_repeated_rows(table)]
    return IndexSummary(
        photos=len(photos),
        animals=photos["identity"].nunique(),
        added=int((find_row_indices(old_photos, photos) < 0).sum()),
        removed=int((find_row_indices(photos, old_photos) < 0).sum()),
        sources=table["origin"].value_counts().sort_index().to_dict(),
        skipped=skipped,
        notes=notes,
    )


def _update_embeddings(table: pd.DataFrame, old_indices: Ints, entries: GalleryEntries | None, model: Model) -> Floats:
    """Return the embeddings of `table`. `old_indices` has each row's index in `entries`, or -1 for a new photo."""
    if not entries:
        if table.empty:
            raise InputError("No photo remains to add to the gallery.")
        return embed_rows(model, table)
    embeddings: Floats = entries.embeddings[old_indices]
    if (is_new := old_indices < 0).any():
        embeddings[is_new] = embed_rows(model, table[is_new])
    return embeddings
