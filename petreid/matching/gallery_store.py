"""Reads and writes a gallery directory.

`gallery.json` marks the directory, and `model/` is a copy of its model. `photos.arrow` has one row per photo and
source, with its embedding. Its first record batch, which searches read, has each photo of an animal once. A second one
has the rows that other sources repeat. That file is replaced atomically, and memory-mapped for reading.
"""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from petreid.data.schema import ANGLE_COLUMN, BOX_COLUMNS
from petreid.errors import InputError
from petreid.evaluation.similarity import Floats, Ints
from petreid.store.file_io import read_versioned, write_atomically, write_bytes
from petreid.store.integrity import is_damaged, restore_marker

if TYPE_CHECKING:
    from pandas import DataFrame, Series

FORMAT = 1
MARKER_FILE = "gallery.json"
MODEL_DIRECTORY = "model"
ENTRIES_FILE = "photos.arrow"
TEXT_COLUMNS = ["identity", "name", "source", "origin", "origin_inode", "species", "path", "digest"]
"""`name` is an animal's label in its source, and `identity` its label in the gallery. `origin` is the source's path,
and `origin_inode` identifies the source after a rename."""
_GEOMETRY_COLUMNS = [*BOX_COLUMNS, ANGLE_COLUMN]
ENTRY_COLUMNS = [*TEXT_COLUMNS, *_GEOMETRY_COLUMNS]
"""Version 0.1 wrote neither `origin_inode` nor the box's angle."""
PHOTO_KEY_COLUMNS = ["digest", *_GEOMETRY_COLUMNS]
"""Rows that are equal in these columns have the same embedding."""

_MODEL_METADATA_KEY = b"model"
_IMPOSTOR_METADATA_KEY = b"rivals"
_PROBE_COUNT = 256
"""The maximum number of photos whose impostor score is stored."""
_PROBE_CHUNK_COUNT = 8


class GalleryEntries:
    """The searchable rows of `photos.arrow`. The rows of one animal are contiguous."""

    def __init__(self, path: Path) -> None:
        try:
            self._reader = pa.ipc.open_file(pa.memory_map(str(path)))
            self._rows = self._reader.get_batch(0)
            metadata = self._rows.schema.metadata
            self.model_key: str = metadata[_MODEL_METADATA_KEY].decode()
            """The key of the model that computed the embeddings."""
            self.impostor_scores: Floats = np.array(metadata[_IMPOSTOR_METADATA_KEY].split(), float)
            """For a sample of the photos, the highest similarity to a photo of a different animal."""
            column = self._rows["embedding"]
            self.embeddings: Floats = _to_numpy_view(column.flatten(), np.float32).reshape(-1, column.type.list_size)
        except (ValueError, KeyError, TypeError, OSError):
            raise InputError(
                f"{path} is damaged. Restore its previous version with `petreid index --undo`, or delete it and index "
                "the photos again."
            ) from None

    def __len__(self) -> int:
        return len(self.embeddings)

    @cached_property
    def offsets(self) -> Ints:
        """Animal `i` has the rows ``offsets[i]:offsets[i + 1]``."""
        return np.concatenate([[0], _to_numpy_view(pc.run_end_encode(self._rows["identity"]).run_ends, np.int32)])

    @cached_property
    def species(self) -> list[str | None]:
        return list(self._rows["species"].unique().to_pylist())

    def get_row(self, index: int) -> dict[str, Any]:
        return {name: self._rows[name][index].as_py() for name in ("identity", "path", *BOX_COLUMNS)}

    def to_frame(self) -> DataFrame:
        """Return the rows of all sources. The searchable ones come first, in the order of `embeddings`."""
        table = self._reader.read_all().drop_columns("embedding").to_pandas()
        return table.reindex(columns=ENTRY_COLUMNS).fillna({ANGLE_COLUMN: 0})


def open_gallery_directory(path: str | Path) -> Path:
    """Return the absolute path of an existing gallery, after checking its format."""
    directory = Path(path).expanduser().resolve()
    if is_damaged(directory / MARKER_FILE, required=True) and _has_entries(directory):
        restore_marker(directory / MARKER_FILE, _Marker().model_dump_json())
    if not (directory / MARKER_FILE).is_file():
        raise InputError(f"There is no gallery in {path}, or it is empty. Build one with `petreid index`.")
    read_versioned(_Marker, directory / MARKER_FILE, FORMAT)
    return directory


def create_gallery_directory(path: str | Path) -> Path:
    """Open the gallery at `path`, creating it first if the directory is missing or empty."""
    directory = Path(path).expanduser()
    if not (directory / MARKER_FILE).exists() and not _has_entries(directory):
        if directory.is_file() or any(directory.glob("[!.]*")):
            raise InputError(f"{path} contains other files. Pass a new or empty directory as --gallery.")
        write_bytes(directory / MARKER_FILE, _Marker().model_dump_json().encode())
    return open_gallery_directory(path)


def read_entries(directory: Path) -> GalleryEntries | None:
    """Return the gallery's entries, or None if none were ever written."""
    path = directory / ENTRIES_FILE
    return GalleryEntries(path) if path.exists() else None


def find_repeated_rows(table: DataFrame) -> Series:
    """Return a mask of the rows whose animal and photo an earlier row, of another source, already has."""
    return table.duplicated(["identity", *PHOTO_KEY_COLUMNS])


def write_entries(directory: Path, table: DataFrame, embeddings: Floats, model_key: str) -> None:
    """Replace the gallery's entries. `table` must be sorted by identity."""
    table = table.reindex(columns=ENTRY_COLUMNS)
    is_repeated = find_repeated_rows(table).to_numpy()
    columns = {name: pa.array(table[name].astype(object), pa.string(), from_pandas=True) for name in TEXT_COLUMNS}
    columns |= {name: pa.array(table[name].to_numpy(float), from_pandas=True) for name in _GEOMETRY_COLUMNS}
    metadata = {
        _MODEL_METADATA_KEY: model_key,
        _IMPOSTOR_METADATA_KEY: " ".join(f"{score:.6f}" for score in _sample_impostor_scores(table, embeddings)),
    }
    rows = pa.record_batch(columns | {"embedding": to_embedding_column(embeddings)}, metadata=metadata)
    with (
        write_atomically(directory / ENTRIES_FILE) as temporary_path,
        pa.ipc.new_file(str(temporary_path), rows.schema) as writer,
    ):
        for batch in [rows.filter(~is_repeated), rows.filter(is_repeated)] if is_repeated.any() else [rows]:
            writer.write_batch(batch)


def validate_model_key(actual_key: str, expected_key: str, model_path: str | Path, gallery_path: str | Path) -> None:
    """Reject any model but the gallery's: embeddings of two models are not comparable, even at the same dimension."""
    if actual_key != expected_key:
        raise InputError(
            f"{model_path} is not the model that the gallery {gallery_path} was built with. "
            "To use it, index the photos into a new gallery."
        )


def to_embedding_column(embeddings: Floats) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(embeddings.reshape(-1), embeddings.shape[1])


class _Marker(BaseModel):
    format: int = FORMAT


def _has_entries(directory: Path) -> bool:
    """Return whether petreid wrote entries to `directory`, which shows a gallery without an intact marker."""
    return (directory / ENTRIES_FILE).is_file() and (directory / MODEL_DIRECTORY / "model.json").is_file()


def _sample_impostor_scores(table: DataFrame, embeddings: Floats) -> list[float]:
    """Return, for a fixed random sample of rows, the highest similarity to a different photo of a different animal."""
    animal_ids, photo_ids = table["identity"].factorize()[0], table["digest"].factorize()[0]
    probes = np.random.default_rng(0).permutation(np.flatnonzero(~find_repeated_rows(table)))[:_PROBE_COUNT]
    return [
        scores[(animal_ids != animal_ids[probe]) & (photo_ids != photo_ids[probe])].max(initial=-1)
        for chunk in np.array_split(probes, _PROBE_CHUNK_COUNT)
        for probe, scores in zip(chunk, embeddings[chunk] @ embeddings.T, strict=True)
    ]


def _to_numpy_view(array: pa.Array, dtype: type[np.generic]) -> Any:
    """Return a view of the data buffer. `Array.to_numpy` would import pandas, which takes longer than a search."""
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))
