"""The uncertainty of scores and of their differences, from seed noise and a cluster bootstrap over animals.

All rows use the same random draws for the animals and for each seed, so differences between rows are paired.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from petreid.analysis.aggregation import TIE_DECIMALS, Row, Spread, ValuesBySeed
from petreid.analysis.metrics import get_column_split
from petreid.analysis.trials import Trial
from petreid.hashing import derive_seed

ALPHA = 0.05
"""The family-wise error rate: the probability of any false `better` or `worse` in a family of comparisons."""
RESAMPLE_COUNT = 1000
RESAMPLABLE_COLUMN = re.compile(r"(val|test)_(?:map|rank(\d+))")
"""The scores that are means of stored per-query results. No other score can be resampled."""

type Float64Array = NDArray[np.float64]
type Verdict = Literal["better", "worse", "within noise", "not replicated", "not judged"]


@dataclass(frozen=True)
class BootstrapSamples:
    scores: Float64Array
    """One score per resample of the animals."""
    animal_count: int


@dataclass(frozen=True)
class NoiseSource:
    """One independent source of error in a difference."""

    variance: float
    degrees_of_freedom: int


@dataclass(frozen=True)
class Difference:
    """The score of a row minus the score of its reference."""

    value: float
    seed_count: int
    replicated: bool
    noise_sources: list[NoiseSource] | None
    """None if there is no interval: with one seed, or if the animals cannot be resampled."""

    def compute_margin(self, comparison_count: int = 1) -> float:
        """Return the half-width of an interval that holds for `comparison_count` comparisons at once (Bonferroni).

        Each noise source has a separate t margin, and the margins add in quadrature. Pooling their degrees of
        freedom would give a narrower interval, but too many false positives with three seeds.
        """
        if self.noise_sources is None:
            return math.nan
        level = 1 - ALPHA / (2 * comparison_count)
        return math.hypot(
            *(stdtrit(source.degrees_of_freedom, level) * math.sqrt(source.variance) for source in self.noise_sources)
        )

    def get_verdict(self, comparison_count: int = 1, *, maximize: bool = True) -> Verdict:
        if self.noise_sources is None:
            return "not judged" if self.replicated else "not replicated"
        if round(abs(self.value) - self.compute_margin(comparison_count), TIE_DECIMALS) <= 0:
            return "within noise"
        return "better" if (self.value > 0) == maximize else "worse"


def compute_difference(row: Row, reference: Row, column: str) -> Difference | None:
    """Return `row` minus `reference` in `column`, or None if either has no value."""
    row_values, reference_values = get_paired_values(row, reference, column)
    if not (row_values and reference_values):
        return None
    value = fmean(row_values.values()) - fmean(reference_values.values())
    seeded_values = [values for values in (row_values, reference_values) if None not in values]
    seed_count = min(map(len, seeded_values), default=1)
    if seeded_values and seed_count < 2:
        return Difference(value, seed_count, replicated=False, noise_sources=None)

    if seeded_values and row_values.keys() == reference_values.keys():
        seeded_values = [{seed: row_values[seed] - reference_values[seed] for seed in row_values}]
    spreads = [Spread.from_values(list(values.values())) for values in seeded_values]
    noise_sources = [NoiseSource(spread.std**2 / spread.n, spread.n - 1) for spread in spreads]

    if get_column_split(column):
        row_samples = resample_animals(row, row_values, column)
        reference_samples = resample_animals(reference, reference_values, column)
        if not (row_samples and reference_samples) or row_samples.animal_count < 2:
            return Difference(value, seed_count, replicated=True, noise_sources=None)
        degrees_of_freedom = row_samples.animal_count - 1
        variance = float((row_samples.scores - reference_samples.scores).var()) * (1 + 1 / degrees_of_freedom)
        noise_sources.append(NoiseSource(variance, degrees_of_freedom))
    return Difference(value, seed_count, replicated=True, noise_sources=noise_sources)


def get_paired_values(row: Row, reference: Row, column: str) -> tuple[ValuesBySeed, ValuesBySeed]:
    """Return the values of both rows at their shared seeds, or at all seeds if they share too few to be paired."""
    row_values, reference_values = row.get_values(column), reference.get_values(column)
    shared_seeds = [seed for seed in row_values if seed in reference_values]
    if len(shared_seeds) < min(2, len(row_values), len(reference_values)):
        return row_values, reference_values
    return row.get_values(column, shared_seeds), reference.get_values(column, shared_seeds)


def resample_animals(row: Row, seeds: Iterable[int | None], column: str) -> BootstrapSamples | None:
    """Bootstrap the mean of `column` over `seeds`, drawing animals with replacement, each with all its queries.

    Return None if the column cannot be resampled, or if a trial has no per-query results.
    """
    results = [_resample_trial(trial, column) for seed in seeds for trial in row.runs[seed]]
    trial_samples = [samples for samples in results if samples]
    if len(trial_samples) < len(results):
        return None
    first, *rest = trial_samples
    total = sum((samples.scores for samples in rest), first.scores)
    return BootstrapSamples(total / len(trial_samples), first.animal_count)


def sample_seed_noise(values: ValuesBySeed) -> Float64Array:
    """Sample the error of the mean of `values` from Student's t. Resampling three seeds would understate it."""
    seed_count = len(values)
    if seed_count < 2:
        return np.zeros(RESAMPLE_COUNT)
    deviations = np.array(list(values.values())) - sum(values.values()) / seed_count
    normal = deviations @ np.array([_sample_normal(seed) for seed in values])
    return np.asarray(normal / np.sqrt(seed_count * _sample_chi_square(seed_count - 1)))


def _resample_trial(trial: Trial, column: str) -> BootstrapSamples | None:
    match = RESAMPLABLE_COLUMN.fullmatch(column)
    if not match or f"{match[1]}_animal" not in trial.scores:
        return None
    split, rank = match.groups()
    first_match_ranks = trial.scores[f"{split}_first"]
    has_match = first_match_ranks > 0
    query_scores = first_match_ranks <= int(rank) if rank else trial.scores[f"{split}_ap"]
    labels = trial.scores[f"{split}_animal"][has_match]
    query_counts, score_sums = np.bincount(labels), np.bincount(labels, query_scores[has_match])
    has_queries = query_counts > 0
    animal_count = int(has_queries.sum())
    weights = _sample_animal_weights(animal_count, trial.fold if split == "val" else "test")
    scores = weights @ score_sums[has_queries] / (weights @ query_counts[has_queries].astype(float))
    return BootstrapSamples(scores, animal_count)


@lru_cache(maxsize=16)
def _sample_animal_weights(animal_count: int, population: int | str) -> Float64Array:
    """Return how often each animal is drawn, with shape (resamples, animals).

    `population` is the fold index for validation animals, or "test", because all folds have the same test animals.
    """
    rng = np.random.default_rng(derive_seed("animals", population))
    draws = rng.integers(animal_count, size=(RESAMPLE_COUNT, animal_count))
    draws += animal_count * np.arange(RESAMPLE_COUNT)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)


@lru_cache(maxsize=1024)
def _sample_normal(seed: int | None) -> Float64Array:
    return np.random.default_rng(derive_seed("seed noise", seed)).standard_normal(RESAMPLE_COUNT)


@lru_cache
def _sample_chi_square(degrees_of_freedom: int) -> Float64Array:
    rng = np.random.default_rng(derive_seed("seed spread", degrees_of_freedom))
    return rng.chisquare(degrees_of_freedom, RESAMPLE_COUNT)
