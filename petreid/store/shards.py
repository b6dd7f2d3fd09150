"""A key-value cache of fixed-shape array rows, in immutable shard files that many processes read and write."""

import os
import random
import uuid
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from petreid.store.cache import Cache
from petreid.store.file_io import write_atomically

ComputeRows = Callable[[list[int]], NDArray[Any]]
"""Computes the rows for the given indices into a sequence of keys."""

_INDEX_DTYPE = np.dtype([("key", "V16"), ("crc", "<u4")])
_MIN_SHARD_ROWS = 64
_MAX_SHARD_BYTES = 256e6
_TARGET_SHARD_COUNT = 16
"""The approximate number of shards into which one `store_missing` call divides many rows."""
_HEADER_BYTES = 256
"""The size of the NumPy headers of a shard and of its index file."""
_MAX_WRITERS = 64


class ShardStore:
    """One stage of the cache. A row that is missing, corrupt or beyond the cache's size limit is recomputed."""

    def __init__(self, cache: Cache, stage: str, key: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._cache, self._directory = cache, cache.get_path(stage, key)
        self._shape, self._dtype = shape, np.dtype(dtype)
        self._locations: dict[bytes, tuple[Path, int, int]] = {}
        """The shard path, row index and CRC-32 of each key."""
        self._index_names: set[str] = set()
        self._verified_keys: set[bytes] = set()

    def store_missing(self, keys: Sequence[bytes], compute: ComputeRows) -> None:
        """Compute and store the missing rows, until the cache is full.

        Concurrent writers process the chunks in different random orders and skip finished rows, so none blocks.
        """
        if not self._locations.keys() >= set(keys):
            self._scan_shards()  # Otherwise chunks would have gaps, and fixed-size batches would be mostly padding.
        missing = list({key: index for index, key in enumerate(keys) if key not in self._locations}.values())
        row_bytes = self._dtype.itemsize * int(np.prod(self._shape))
        target_size = _MIN_SHARD_ROWS * max(1, len(missing) // (_MIN_SHARD_ROWS * _TARGET_SHARD_COUNT))
        chunk_size = max(1, min(target_size, int(_MAX_SHARD_BYTES // row_bytes)))
        chunks = [missing[start : start + chunk_size] for start in range(0, len(missing), chunk_size)]
        random.SystemRandom().shuffle(chunks)
        budget_bytes = 0.0  # Measuring the cache is slow, so each measurement grants a fraction of the free space.
        for chunk in chunks:
            self._scan_shards()
            if pending := [index for index in chunk if keys[index] not in self._locations]:
                shard_bytes = len(pending) * (row_bytes + _INDEX_DTYPE.itemsize) + _HEADER_BYTES
                if shard_bytes > budget_bytes:
                    if shard_bytes > (free_bytes := self._cache.get_free_bytes()):
                        return
                    budget_bytes = free_bytes / _MAX_WRITERS
                budget_bytes -= shard_bytes
                self._write_shard([keys[index] for index in pending], compute(pending))

    def fetch_rows(self, keys: Sequence[bytes], compute: ComputeRows) -> NDArray[Any]:
        """Return the rows of `keys`. Missing rows are computed, but not stored."""
        rows = np.empty((len(keys), *self._shape), self._dtype)
        if missing := [index for index, key in enumerate(keys) if not self._read_row(key, rows[index])]:
            rows[missing] = compute(missing)
        return rows

    def _read_row(self, key: bytes, out: NDArray[Any]) -> bool:
        """Copy the row of `key` into `out`, and return whether that succeeded. Delete its shard if it is corrupt."""
        if key not in self._locations:
            return False
        path, row_index, crc = self._locations[key]
        try:
            out[...] = _map_shard(path)[row_index]
            if key in self._verified_keys or zlib.crc32(out.data) == crc:
                self._verified_keys.add(key)
                return True
        except (OSError, ValueError, EOFError, IndexError):
            pass
        self._delete_shard(path)
        return False

    def _write_shard(self, keys: list[bytes], rows: NDArray[Any]) -> None:
        rows = np.ascontiguousarray(rows, self._dtype)
        index = np.array([(key, zlib.crc32(row)) for key, row in zip(keys, rows, strict=True)], _INDEX_DTYPE)
        path = self._directory / f"{uuid.uuid4().hex}.rows"
        # Readers discover a shard by its index file, so that is written last.
        for target, array in ((path, rows), (path.with_suffix(".index"), index)):
            with write_atomically(target, durable=False) as temp_path, temp_path.open("wb") as file:
                np.save(file, array)
        self._load_index(path)

    def _scan_shards(self) -> None:
        """Load the index of each shard that has appeared since the last scan."""
        for name in os.listdir(self._directory) if self._directory.is_dir() else ():  # noqa: PTH208
            if name.endswith(".index") and name not in self._index_names:
                self._load_index((self._directory / name).with_suffix(".rows"))

    def _load_index(self, path: Path) -> None:
        self._index_names.add(f"{path.stem}.index")
        try:
            index = np.load(path.with_suffix(".index"))
        except (OSError, ValueError, EOFError):
            self._delete_shard(path)
            return
        for row_index, (key, crc) in enumerate(index.tolist()):
            self._locations.setdefault(key, (path, row_index, crc))

    def _delete_shard(self, path: Path) -> None:
        self._locations = {key: location for key, location in self._locations.items() if location[0] != path}
        self._verified_keys &= self._locations.keys()
        path.with_suffix(".index").unlink(missing_ok=True)
        path.unlink(missing_ok=True)


@lru_cache(maxsize=96)  # Each memory map keeps a file descriptor open, and macOS allows 256.
def _map_shard(path: Path) -> NDArray[Any]:
    return np.asarray(np.load(path, mmap_mode="r"))
