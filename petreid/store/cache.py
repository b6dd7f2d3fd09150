"""The cache directory: intermediate data that trials share. It is local to a node, and can always be deleted."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from petreid.config.sections import CacheSettings
from petreid.store.file_io import write_bytes

DEFAULT_MAX_GB = CacheSettings().max_gb


def measure_disk_usage(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`, which other processes may be modifying."""
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            try:
                total += Path(parent, name).lstat().st_size
            except FileNotFoundError:
                continue
    return total


@dataclass(frozen=True)
class Cache:
    """The location and size limit of a cache."""

    root: Path
    max_gb: float = DEFAULT_MAX_GB

    @classmethod
    def from_directory(cls, directory: str | Path | None = None, max_gb: float = DEFAULT_MAX_GB) -> Self:
        """Return the cache in `directory`, or else in ``$PETREID_CACHE``, or else in the user's cache directory."""
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "petreid")
        return cls(Path(directory or os.environ.get("PETREID_CACHE") or default).expanduser().resolve(), max_gb)

    @property
    def directory(self) -> Path:
        """The subdirectory for all cached files, so that measuring and cleaning never touch other files in `root`."""
        return self.root / "petreid-cache"

    def get_path(self, *segments: str) -> Path:
        """Return the path of an entry, as ``STAGE/HASH``. `cleanup.find_cache_entries` must recognize its name."""
        return self.directory.joinpath(*segments)

    def get_free_bytes(self) -> float:
        """Return the number of bytes that can be added within `max_gb`."""
        return self.max_gb * 1e9 - measure_disk_usage(self.directory)

    def store_file(self, path: Path, content: bytes) -> None:
        """Write `content` to `path`, which comes from `get_path`, unless that would exceed `max_gb`."""
        if len(content) <= self.get_free_bytes():
            write_bytes(path, content, durable=False)
