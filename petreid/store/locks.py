"""File locks that mark a directory as in use. A lock is released when its process exits, even if it is killed."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

UUID_PATTERN = "[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}"
"""Matches `uuid.uuid4().hex`."""


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Mark `directory` as in use during the block. The lock is not exclusive: any number of commands may hold one."""
    path = directory / "running" / f"{uuid.uuid4().hex}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def is_lock_held(lock: BaseFileLock) -> bool:
    try:
        with lock.acquire(blocking=False):
            return False
    except Timeout:
        return True


def is_directory_locked(directory: Path) -> bool:
    """Return whether a command holds `directory`. Acquiring a lock truncates its file, so other names are skipped."""
    paths = (path for path in directory.glob("running/*.lock") if re.fullmatch(UUID_PATTERN, path.stem))
    return any(is_lock_held(FileLock(path)) for path in paths if path.is_file() and not path.is_symlink())
