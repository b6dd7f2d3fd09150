"""Snapshots of a gallery before each of its last changes, in `undo/`. The caller holds the gallery's lock."""

import filecmp
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from petreid.errors import InputError
from petreid.evaluation.calibration import CALIBRATION_FILE
from petreid.matching.gallery_store import ENTRIES_FILE, MODEL_DIRECTORY, GalleryEntries
from petreid.store.file_io import write_atomically
from petreid.store.integrity import is_damaged

MAX_SNAPSHOTS = 10
_SNAPSHOT_DIRECTORY = "undo"


@contextmanager
def record_change(directory: Path) -> Iterator[None]:
    """Take a snapshot of the gallery, and keep it if the block changes the gallery."""
    if (directory / ENTRIES_FILE).exists():
        for current_path, snapshot_path in _pair_files(directory, max(_list_snapshots(directory), default=0) + 1):
            _mirror_file(current_path, snapshot_path)
    yield
    for number in _drop_unchanged_snapshots(directory)[:-MAX_SNAPSHOTS]:
        _delete_snapshot(directory, number)


def restore_last_snapshot(directory: Path) -> None:
    """Revert the last change. Its snapshot is consumed, so the next call reverts the change before it."""
    if not (numbers := _drop_unchanged_snapshots(directory)):
        raise InputError(f"The gallery {directory} has no change left to undo.")
    _validate_snapshot(directory, numbers[-1])
    for current_path, snapshot_path in _pair_files(directory, numbers[-1]):
        _mirror_file(snapshot_path, current_path)
    _delete_snapshot(directory, numbers[-1])


def _validate_snapshot(directory: Path, number: int) -> None:
    """Reject a damaged snapshot, which would otherwise replace intact files."""
    (_, calibration_path), (_, entries_path) = _pair_files(directory, number)
    message = "{} is damaged, so nothing was reverted. Delete it to revert {}."
    try:
        GalleryEntries(entries_path)
    except InputError:
        raise InputError(message.format(entries_path, "to the snapshot before it")) from None
    if is_damaged(calibration_path):
        raise InputError(message.format(calibration_path, "without a calibration"))


def _pair_files(directory: Path, number: int) -> list[tuple[Path, Path]]:
    """Return each mutable file with its path in snapshot `number`. The entries come last, and complete a snapshot."""
    paths = [directory / MODEL_DIRECTORY / CALIBRATION_FILE, directory / ENTRIES_FILE]
    return [(path, directory / _SNAPSHOT_DIRECTORY / f"{number:06}.{path.name}") for path in paths]


def _list_snapshots(directory: Path) -> list[int]:
    names = (path.name for path in directory.glob(f"{_SNAPSHOT_DIRECTORY}/*"))
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(rf"(\d{{6}})\.{ENTRIES_FILE}", name)))


def _drop_unchanged_snapshots(directory: Path) -> list[int]:
    """Delete the newest snapshots that equal the gallery, as after a killed run, and return the others' numbers."""
    numbers = _list_snapshots(directory)
    while numbers and all(_are_files_equal(*pair) for pair in _pair_files(directory, numbers[-1])):
        _delete_snapshot(directory, numbers.pop())
    return numbers


def _are_files_equal(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # It is keyed by size and modification time, which a quick rewrite can preserve.
    if first.exists() and second.exists():
        return filecmp.cmp(first, second, shallow=False)
    return first.exists() == second.exists()


def _delete_snapshot(directory: Path, number: int) -> None:
    for _, snapshot_path in reversed(_pair_files(directory, number)):
        snapshot_path.unlink(missing_ok=True)


def _mirror_file(source: Path, destination: Path) -> None:
    """Make `destination` a copy of `source`, or absent if `source` is."""
    if source.exists():
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)
    else:
        destination.unlink(missing_ok=True)
