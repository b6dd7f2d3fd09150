"""Aggregation of trials into rows. A row is one configuration, repeated over seeds and folds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from scipy.special import stdtrit

from petreid.analysis.trials import Trial
from petreid.config.registry import REFERENCES
from petreid.config.sections import FlatSettings

TIE_DECIMALS = 9
"""Values that are equal to this many decimals are tied, so that summation order never decides a comparison."""

type ValuesBySeed = dict[int | None, float]
"""The value of one column at each seed. The seed of an untrained row is None."""


@dataclass(frozen=True)
class Spread:
    """The mean and sample standard deviation over `n` seeds. An undefined statistic is NaN."""

    mean: float
    std: float
    n: int

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        n = len(values)
        mean = math.fsum(values) / n if n else math.nan
        std = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (n - 1)) if n > 1 else math.nan
        return cls(mean, std, n)

    @property
    def margin(self) -> float:
        """The half-width of the 95% t interval of the mean."""
        return float(stdtrit(self.n - 1, 0.975)) * self.std / math.sqrt(self.n) if self.n > 1 else math.nan


@dataclass(frozen=True, eq=False)
class Row:
    """The trials that have the same settings, except for the seed and the fold."""

    label: str
    settings: FlatSettings
    trials: list[Trial]
    """All of its trials, with any status."""
    detail: str = ""
    """The varied settings, if they are too long for `label`."""
    _values_by_column: dict[str, ValuesBySeed] = field(default_factory=dict, init=False, repr=False)

    @property
    def detail_suffix(self) -> str:
        """The text to append to the first occurrence of `label`."""
        return f" ({self.detail})" if self.detail else ""

    @property
    def untrained(self) -> bool:
        """Whether the row has no seed, and therefore no seed noise."""
        return self.trials[0].seed is None

    @property
    def is_baseline(self) -> bool:
        return self.settings["method"] in REFERENCES

    @property
    def is_refit(self) -> bool:
        return bool(self.settings.get("split.refit"))

    @cached_property
    def requested_runs(self) -> dict[int | None, list[Trial]]:
        """The trials of each seed, one per fold."""
        trials_by_seed: defaultdict[int | None, list[Trial]] = defaultdict(list)
        for trial in sorted(self.trials, key=lambda trial: (trial.seed or 0, trial.fold)):
            trials_by_seed[trial.seed].append(trial)
        return dict(trials_by_seed)

    @cached_property
    def runs(self) -> dict[int | None, list[Trial]]:
        """The trials of each seed whose folds are all done. Only these are aggregated."""
        fold_count = self.settings.get("split.folds", 1) if "split.fold" in self.trials[0].record.settings else 1
        finished = {
            seed: {trial.fold: trial for trial in trials if trial.done} for seed, trials in self.requested_runs.items()
        }
        return {seed: list(by_fold.values()) for seed, by_fold in finished.items() if len(by_fold) == fold_count}

    @property
    def done(self) -> list[Trial]:
        """The trials of `runs`, as one list."""
        return [trial for trials in self.runs.values() for trial in trials]

    @property
    def before_unfreeze(self) -> bool:
        """Whether any seed kept a model from a frozen epoch."""
        return any(trial.record.before_unfreeze for trial in self.done)

    def is_dve_variant(self, base: "Row") -> bool:
        """Return whether the row enables DVE and differs from `base` only in `dve.*` settings."""
        changed_keys = (key for key, value in self.settings.items() if base.settings.get(key) != value)
        return bool(self.settings.get("dve.weight")) and all(key.startswith("dve.") for key in changed_keys)

    def get_values(self, column: str, seeds: Iterable[int | None] | None = None) -> ValuesBySeed:
        """Return the mean of `column` over the folds, at each of `seeds` (default: all) that has a value."""
        if column not in self._values_by_column:
            means = {seed: _average_folds(trials, column) for seed, trials in self.runs.items()}
            self._values_by_column[column] = {seed: mean for seed, mean in means.items() if math.isfinite(mean)}
        values = self._values_by_column[column]
        return dict(values) if seeds is None else {seed: values[seed] for seed in seeds if seed in values}

    def get_mean(self, column: str) -> float:
        return self.get_spread(column).mean

    def get_spread(self, column: str, seeds: Iterable[int | None] | None = None) -> Spread:
        return Spread.from_values(list(self.get_values(column, seeds).values()))


def find_shared_seeds(rows: Sequence[Row]) -> list[int | None]:
    return [seed for seed in rows[0].runs if all(seed in row.runs for row in rows)]


def _average_folds(trials: Sequence[Trial], column: str) -> float:
    """Return the mean of `column`, or NaN if any trial has no value."""
    values = [trial.get_value(column) for trial in trials]
    return sum(math.nan if value is None else value for value in values) / len(values)
