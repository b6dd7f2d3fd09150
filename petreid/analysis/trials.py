"""Read-only access to the trials in output directories."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from petreid.analysis.repair import iter_evaluations
from petreid.store.integrity import describe_damage
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import Status, TrialRecord
from petreid.store.trial_directory import Arrays

_STATUS_PRECEDENCE = {"unfinished": 0, "failed": 1, "pruned": 2, "done": 3}


@dataclass(frozen=True, eq=False)
class Trial:
    """A trial's record on one test set, and the output directory that it was read from."""

    record: TrialRecord
    directory: OutputDirectory
    other_directories: tuple[OutputDirectory, ...] = ()
    """The other output directories that contain a copy of the trial."""
    damaged_paths: tuple[Path, ...] = ()

    @property
    def directories(self) -> tuple[OutputDirectory, ...]:
        return (self.directory, *self.other_directories)

    @property
    def model(self) -> Path:
        """The directory to pass to `petreid.load_model`."""
        return self.directory.get_trial(self.record.trial).model_path

    @property
    def seed(self) -> int | None:
        """The seed, or None if the method does not train."""
        return self.record.settings.get("seed")

    @property
    def fold(self) -> int:
        return int(self.record.settings.get("split.fold", 0))

    @property
    def status(self) -> Status:
        """The record's status, except that a trial with a damaged file is unfinished."""
        return "unfinished" if self.damaged_paths else self.record.status

    @property
    def error(self) -> str | None:
        return describe_damage(self.damaged_paths[0]) if self.damaged_paths else self.record.error

    @property
    def done(self) -> bool:
        return self.status == "done"

    @property
    def is_incomplete(self) -> bool:
        """Whether the trial is neither done nor pruned."""
        return self.status in ("failed", "unfinished")

    @property
    def own_seconds(self) -> float | None:
        """The duration without the time spent filling caches, which depends on the order of the trials."""
        return None if self.record.seconds is None else self.record.seconds - (self.record.cache_seconds or 0)

    @cached_property
    def scores(self) -> Arrays:
        """The per-query results, and the points of the ROC curve."""
        return self.read_arrays("scores")

    def get_value(self, column: str) -> float | None:
        """Return the value of a numeric column of `results.parquet`: a score, a cost or a setting."""
        if column in self.record.metrics:
            return self.record.metrics[column]
        measurements = {
            "own_seconds": self.own_seconds,
            "peak_memory_gb": self.record.peak_memory_gb,
            "best_epoch": self.record.best_epoch,
        }
        value = measurements.get(column, self.record.settings.get(column))
        return value if isinstance(value, int | float) else None

    def read_arrays(self, name: str) -> Arrays:
        """Read the arrays of "scores" or "embeddings". The result is empty if the file does not exist."""
        try:
            return self.directory.get_trial(self.record.trial).read_arrays(name, self.record)
        except FileNotFoundError:
            return {}


def read_trials(directories: Iterable[OutputDirectory], *, curves: bool = True) -> list[Trial]:
    """Read each trial on each of its cohorts. Of several copies with the same cohort, keep that with most progress."""
    trials: dict[tuple[str, str], Trial] = {}
    for directory in directories:
        for record in directory.iter_records():
            for trial in load_evaluations(directory, record):
                if not curves:  # Keeping the epochs of thousands of trials in memory is slow.
                    trial.record.epochs = []
                key = (record.trial, trial.record.data.cohort)
                if (previous := trials.get(key)) is None:
                    trials[key] = trial
                elif _get_progress(previous) >= _get_progress(trial):
                    trials[key] = replace(previous, other_directories=(*previous.other_directories, directory))
                else:
                    trials[key] = replace(trial, other_directories=previous.directories)
    return list(trials.values())


def load_evaluations(directory: OutputDirectory, record: TrialRecord) -> list[Trial]:
    """Return the trial of a stored `record` on each of its cohorts, the latest last, with its files checked."""
    evaluations = iter_evaluations(directory, record)
    return [Trial(evaluation, directory, damaged_paths=tuple(paths)) for evaluation, paths in evaluations]


def _get_progress(trial: Trial) -> tuple[int, int]:
    return _STATUS_PRECEDENCE[trial.status], len(trial.record.epochs)
