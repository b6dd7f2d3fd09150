"""Detection of truncated or damaged files in an output directory."""

import hashlib
import json
import os
import zlib
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from petreid.console import print_to_stderr
from petreid.errors import InputError
from petreid.store.file_io import write_bytes
from petreid.store.records import FileStamp

_CHUNK_BYTES = 2**20
_PENDING_CONSEQUENCE = "A trial that needs it is not done until a run of its study recomputes it."


def compute_stamp(path: Path) -> FileStamp:
    status, checksum = path.stat(), 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return FileStamp(size=status.st_size, crc32=checksum, mtime_ns=status.st_mtime_ns)


def is_damaged(path: str | Path, stamp: FileStamp | None = None, *, required: bool = False) -> bool:
    """Return whether a file differs from its `stamp` or, without one, cannot be parsed.

    A missing file counts only if it is `required`. A file with the stamp's size and modification time is not read.
    If only that time differs, as in a copy, it is updated in `stamp`.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (Constructing a Path takes longer than this call.)
    except (FileNotFoundError, NotADirectoryError):
        return required
    if stamp is None:
        return not _is_parsable(path, status.st_size, status.st_mtime_ns)
    if status.st_size != stamp.size:
        return True
    if status.st_mtime_ns != stamp.mtime_ns and _compute_checksum(path, status.st_mtime_ns) != stamp.crc32:
        return True
    stamp.mtime_ns = status.st_mtime_ns
    return False


def restore_marker(path: Path, content: str) -> None:
    """Write `content` to the damaged or missing JSON file that marks a directory, and report why."""
    report_damage(path, "It is written again.")
    write_bytes(path, content.encode())


def describe_damage(path: Path) -> str:
    return f"{path} is {'truncated or damaged' if path.exists() else 'missing'}"


def create_damage_error(path: Path) -> InputError:
    action = "Delete it, and run" if path.exists() else "Run"
    return InputError(f"{describe_damage(path)}. {action} its study again to recompute it.")


def report_damage(path: Path, consequence: str = _PENDING_CONSEQUENCE) -> None:
    """Print that `path` is damaged, once per process and version of the file."""
    _print_once(f"{describe_damage(path)}. {consequence}", path.stat().st_mtime_ns if path.exists() else None)


@cache
def _compute_checksum(path: str | Path, mtime_ns: int) -> int:
    return compute_stamp(Path(path)).crc32


@cache
def _print_once(message: str, mtime_ns: int | None) -> None:
    print_to_stderr(message)


@cache
def _is_parsable(path: str | Path, size: int, mtime_ns: int) -> bool:
    path = Path(path)
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif not hashlib.sha256(path.read_bytes()).hexdigest().startswith(path.stem):  # A split's name is its hash.
            from pyarrow import parquet  # Slow to import.

            parquet.ParquetFile(path, page_checksum_verification=True).read().validate(full=True)
    except (ValueError, OSError, SafetensorError, NotImplementedError):
        return False
    return True
