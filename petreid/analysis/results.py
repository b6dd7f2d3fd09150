"""The construction of `results.parquet`, which has one row per trial and test set."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from filelock import FileLock

from petreid.analysis.metrics import RANKING_METRICS, SPLIT_LABELS
from petreid.analysis.trials import Trial, read_trials
from petreid.config.overrides import DEFAULTS
from petreid.store.file_io import write_parquet
from petreid.store.integrity import is_damaged, report_damage
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import StudyRecord

_LEADING_COLUMNS = [
    *("trial", "studies", "status", "seed", "method"),
    *(f"{split}_{metric}" for split in SPLIT_LABELS for metric in RANKING_METRICS),
    *("best_epoch", "seconds", "cache_seconds", "own_seconds", "peak_memory_gb"),
]


def write_results(directory: OutputDirectory) -> pd.DataFrame:
    """Rebuild `results.parquet` from the records in `directory`, and return its content."""
    # The lock includes the read, so that of two concurrent commands, the one that reads last also writes last.
    with FileLock(directory.path / "results.lock"):
        if is_damaged(directory.results_path):
            report_damage(directory.results_path, "It is rebuilt from the records.")
        frame = build_trial_frame(read_trials([directory]), directory.read_studies())
        write_parquet(directory.results_path, frame)
    return frame


def build_trial_frame(trials: Sequence[Trial], studies: Iterable[StudyRecord]) -> pd.DataFrame:
    """Return one row per trial and cohort. A setting is null in the trials where it has no effect."""
    study_names: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for study in studies:
        for trial_id in study.trials:
            study_names[trial_id, study.cohort].add(study.name)
    rows = [
        _flatten_trial(trial, sorted(study_names[trial.record.trial, trial.record.data.cohort])) for trial in trials
    ]
    columns = dict.fromkeys([*_LEADING_COLUMNS, *(key for row in rows for key in row), *DEFAULTS])
    return pd.DataFrame({column: _to_series(column, [row.get(column) for row in rows]) for column in columns})


def _flatten_trial(trial: Trial, study_names: list[str]) -> dict[str, Any]:
    record = trial.record
    return {
        "trial": record.trial,
        "studies": study_names,
        "status": trial.status,
        **({} if trial.damaged_paths else record.metrics),
        "best_epoch": record.best_epoch,
        "epochs": len(record.epochs),
        "before_unfreeze": record.before_unfreeze,
        "seconds": record.seconds,
        "cache_seconds": record.cache_seconds,
        "own_seconds": trial.own_seconds,
        "peak_memory_gb": record.peak_memory_gb,
        "error": trial.error,
        "data": record.data.name,
        "synthetic": record.data.synthetic,
        "cohort": record.data.cohort,
        "skipped": record.data.skipped,
        "recipe": record.recipe,
        **record.settings,
        **{f"hardware.{name}": value for name, value in record.hardware.items()},
    }


def _to_series(column: str, values: list[Any]) -> pd.Series:
    """Give `values` one dtype, as Parquet requires. Mixed values, such as a number and `auto`, become strings."""
    if column == "studies":
        return pd.Series(values, dtype=object)
    types = {type(value) for value in values if value is not None}
    has_nulls = None in values
    if types == {bool}:
        return pd.Series(values, dtype="boolean" if has_nulls else bool)
    if types == {int}:
        return pd.Series(values, dtype="Int64" if has_nulls else "int64")
    if types <= {int, float}:
        return pd.Series(values, dtype=float)
    return pd.Series([value if value is None or isinstance(value, str) else json.dumps(value) for value in values])
