"""The merging of output directories into data frames and Parquet files."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from petreid.analysis import frames
from petreid.analysis.loading import COLLECTION_FILE, Collection, open_directories, repair_results
from petreid.analysis.results import build_trial_frame
from petreid.analysis.trials import read_trials
from petreid.errors import InputError
from petreid.store.file_io import write_bytes, write_parquet
from petreid.store.output_directory import MARKER_FILE, OutputDirectory


def collect(*paths: str | Path) -> dict[str, pd.DataFrame]:
    """Merge the records of output directories into data frames, without writing a file.

    Args:
        *paths: Output directories, in which sweeps may still be running.

    Returns:
        The data frames ``results`` (one row per trial and test set), ``epochs`` (one per epoch) and ``audits`` (one
        per audit, trial, test set and condition). A trial that is in several directories appears once.

    Raises:
        InputError: If a path is not an output directory.

    Example:
        >>> epochs = collect("laptop/runs", "lab/runs")["epochs"]
    """
    return _build_frames(open_directories(paths))


def write_collection(paths: Sequence[str | Path], out: Path) -> dict[Path, pd.DataFrame]:
    """Write the frames of `collect` to the directory `out`, which the analysis commands then accept for `paths`."""
    directories, out = open_directories(paths), out.expanduser().resolve()
    in_place = [directory.path for directory in directories] == [out]
    if not in_place and (out / MARKER_FILE).exists():
        raise InputError(
            f"--out {out} is the output directory of a sweep, whose results.parquet holds only that sweep's trials. "
            "Choose a new directory."
        )
    for directory in directories:
        repair_results(directory)
    frames_by_path = {out / f"{name}.parquet": frame for name, frame in _build_frames(directories).items()}
    if not in_place:
        existing_paths = [path for path in frames_by_path if path.exists()]
        if existing_paths and not (out / COLLECTION_FILE).exists():
            raise InputError(
                f"--out {out} contains {existing_paths[0].name}, which collect did not write and would overwrite. "
                "Choose a new directory."
            )
        sources = [os.path.relpath(directory.path, out) for directory in directories]
        write_bytes(out / COLLECTION_FILE, Collection(sources=sources).model_dump_json(indent=1).encode())
    for path, frame in frames_by_path.items():
        write_parquet(path, frame)
    return frames_by_path


def _build_frames(directories: Sequence[OutputDirectory]) -> dict[str, pd.DataFrame]:
    trials = read_trials(directories)
    studies = [study for directory in directories for study in directory.read_studies()]
    return {
        "results": build_trial_frame(trials, studies),
        "epochs": frames.epochs(trials),
        "audits": frames.audits(trials),
    }
