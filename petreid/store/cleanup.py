"""Finds the disposable files that petreid wrote, in directories that may also contain a user's files.

A path qualifies only if petreid generates its name. Symbolic links are neither followed nor returned.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from petreid.store.cache import Cache, measure_disk_usage
from petreid.store.locks import UUID_PATTERN

_PARTIAL_PATTERN = rf"\.{UUID_PATTERN}\.partial"
_TRIAL_PATTERN = r"trials/[0-9a-f]{12}"
_CACHE_PATTERNS = [
    r"[^/]+/[0-9a-f]{32}(\.parquet|\.safetensors|\.lock)?",  # An entry of any stage, named by `compute_hash`.
    r"demo-\d+/demo/(train|test)/synthetic-\d+/\d+\.jpg",
    r"yolo/[^/]+\.pt",
    rf".+/{_PARTIAL_PATTERN}",
]


def find_cache_entries(cache: Cache) -> list[Path]:
    return list(_iter_matches(cache.directory, "|".join(_CACHE_PATTERNS)))


def find_partial_files(directory: Path) -> list[Path]:
    """Return the temporary paths under `directory` of the atomic writes that were killed."""
    return list(_iter_matches(directory, rf"(.+/)?{_PARTIAL_PATTERN}"))


def find_stale_files(output_path: Path) -> dict[str, list[Path]]:
    """Return the paths of an output directory that can be deleted without losing a result, by description.

    The result is valid only while no command is running in `output_path`.
    """
    checkpoints = _iter_matches(output_path, rf"{_TRIAL_PATTERN}/checkpoint\.safetensors", "trials")
    partial_files = _iter_matches(output_path, rf"{_TRIAL_PATTERN}/(.+/)?{_PARTIAL_PATTERN}", "trials")
    command_paths = _iter_matches(output_path, rf"running/{UUID_PATTERN}(\.lock)?", "running")
    paths_by_description = {
        "checkpoints, without which unfinished trials restart": [
            path for path in checkpoints if path.with_name("record.json").is_file()
        ],
        "partially written files": list(partial_files),
        "temporary files of commands that were killed": list(filter(_is_lock_or_tune_storage, command_paths)),
    }
    return {description: paths for description, paths in paths_by_description.items() if paths}


def find_model_files(model_directory: Path) -> list[Path]:
    """Return the files that a trial saved in its `model_directory`."""
    return list(_iter_matches(model_directory.parent, r"model/(model\.json|weights\.safetensors|seen_photos\.json)"))


def measure_total_size(paths: Iterable[Path]) -> int:
    return sum(measure_disk_usage(path) if path.is_dir() else path.stat().st_size for path in paths)


def remove_paths(paths: Iterable[Path], root: Path) -> None:
    """Delete `paths`, and the directories below `root` that this leaves empty."""
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        with suppress(OSError):  # The first directory that is not empty ends the loop.
            for parent in path.relative_to(root).parents[:-1]:
                (root / parent).rmdir()


def _iter_matches(root: Path, pattern: str, subdirectory: str = "") -> Iterator[Path]:
    """Yield the outermost paths in `subdirectory` of `root` whose POSIX path relative to `root` matches `pattern`."""
    directory = root / subdirectory
    if not os.access(directory, os.R_OK) or not directory.is_dir() or (subdirectory and directory.is_symlink()):
        return
    for path in sorted(directory.iterdir()):
        relative_path = path.relative_to(root).as_posix()
        if not re.fullmatch(pattern, relative_path):
            yield from _iter_matches(root, pattern, relative_path)
        elif not path.is_symlink():
            yield path


def _is_lock_or_tune_storage(path: Path) -> bool:
    """Other programs also name directories by UUID, so a directory must contain only Tune's experiment."""
    if path.suffix == ".lock":
        return path.is_file()
    return path.is_dir() and {child.name for child in path.iterdir()} <= {"tune"}
