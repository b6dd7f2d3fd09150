"""Pareto fronts over user-specified objectives.

A study has one front at each seed and one at the seed mean, so a single noisy seed is never compared with a mean.
In every array here, the last axis holds the objectives, signed so that higher is better.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from petreid.analysis.aggregation import TIE_DECIMALS, Row, Spread, ValuesBySeed
from petreid.analysis.bootstrap import RESAMPLE_COUNT, Float64Array, resample_animals, sample_seed_noise
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import (
    MEMORY_COLUMN,
    SPLIT_LABELS,
    TIME_COLUMN,
    format_heading,
    get_column_split,
    is_fraction,
    is_maximized,
    replace_column_split,
)
from petreid.errors import InputError, format_suggestion

DEFAULT_OBJECTIVES = ("rank1", "map")

_COLUMN_ALIASES = {"time": TIME_COLUMN, "seconds": TIME_COLUMN, "memory": MEMORY_COLUMN}
"""Time always excludes the filling of caches, which other trials also use."""
_MAX_RESAMPLED_POINTS = 2_000_000
_MIN_RESAMPLE_COUNT = 200

type Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Objective:
    column: str
    maximize: bool

    @property
    def sign(self) -> int:
        return 1 if self.maximize else -1

    def __str__(self) -> str:
        return format_heading(self.column) if self.maximize else f"low {format_heading(self.column)}"


@dataclass(frozen=True, eq=False)
class Point:
    """A row at one seed, or averaged over several."""

    row: Row
    seeds: list[int | None]

    def get_values(self, column: str) -> ValuesBySeed:
        return self.row.get_values(column, self.seeds)

    def get_spread(self, column: str) -> Spread:
        return self.row.get_spread(column, self.seeds)

    def resample_values(self, column: str) -> Float64Array:
        """Sample the value of `column` under resampled animals and, for a mean over seeds, under seed noise."""
        values = self.get_values(column)
        bootstrap = resample_animals(self.row, values, column)
        samples = (bootstrap.scores if bootstrap else self.get_spread(column).mean) + sample_seed_noise(values)
        return samples.clip(0, 1) if is_fraction(column) else samples


@dataclass(frozen=True, eq=False)
class Front:
    """A set of comparable points, and the Pareto-optimal subset of them."""

    name: str
    """For example, "seed 42" or "seed mean"."""
    objectives: Sequence[Objective]
    points: list[Point]
    incomplete_rows: list[Row]
    """The rows that are excluded because they have no value for an objective."""

    @cached_property
    def columns(self) -> list[str]:
        """The columns to display: the objectives, and then the same scores on the test split."""
        columns = [objective.column for objective in self.objectives]
        return list(dict.fromkeys([*columns, *(replace_column_split(column, "test") for column in columns)]))

    @cached_property
    def values(self) -> Float64Array:
        """The signed objective values, with shape (points, objectives)."""
        values = [
            [objective.sign * point.get_spread(objective.column).mean for objective in self.objectives]
            for point in self.points
        ]
        return np.array(values, float).reshape(len(self.points), len(self.objectives))

    @cached_property
    def on_front(self) -> Mask:
        return np.asarray(find_nondominated(self.values[None])[0]) if self.points else np.zeros(0, bool)

    @cached_property
    def sorted_indices(self) -> list[int]:
        """The optimal points and then the dominated ones, each sorted by the objectives from the last to the first."""
        return list(map(int, np.lexsort((*-self.values.T, ~self.on_front))))

    @property
    def optimal_indices(self) -> list[int]:
        return self.sorted_indices[: self.on_front.sum()]

    @cached_property
    def stability(self) -> Float64Array:
        """For each point, the fraction of resamples in which it is on the front."""
        if not self.points:
            return np.zeros(0)
        resample_count = np.clip(_MAX_RESAMPLED_POINTS // len(self.points), _MIN_RESAMPLE_COUNT, RESAMPLE_COUNT)
        samples = np.empty((len(self.objectives), len(self.points), resample_count))
        for index, point in enumerate(self.points):
            for axis, objective in enumerate(self.objectives):
                samples[axis, index] = objective.sign * point.resample_values(objective.column)[:resample_count]
        return np.asarray(find_nondominated(np.ascontiguousarray(samples.T)).mean(0))

    def list_dominated(self, index: int) -> list[int]:
        """Return the indices of the points that the point at `index` dominates."""
        is_dominated = find_dominated(self.values[index], self.values)
        return [other for other in self.sorted_indices if is_dominated[other]]


def parse_objectives(names: Iterable[str], split: str, studies: Sequence[StudyResults]) -> list[Objective]:
    """Parse comma-separated ``NAME``, ``NAME:max`` or ``NAME:min``. A score without a split prefix uses `split`."""
    if split not in SPLIT_LABELS:
        raise InputError(f"--split must be val or test, got '{split}'.")
    specs = [spec.strip() for name in names for spec in name.split(",") if spec.strip()] or DEFAULT_OBJECTIVES
    columns_by_name = _map_names_to_columns(split, studies)
    objectives: dict[str, Objective] = {}
    for spec in specs:
        name, colon, direction = spec.rpartition(":") if ":" in spec else (spec, "", "")
        if colon and direction not in ("max", "min"):
            raise InputError(f"The direction in --objective '{spec}' must be max or min.")
        column = _resolve_column(name.strip(), columns_by_name, "--objective")
        objective = Objective(column, direction == "max" if colon else is_maximized(column))
        if objectives.setdefault(column, objective) != objective:
            raise InputError(f"--objective '{name}' cannot be both maximized and minimized. Give it one direction.")
    return list(objectives.values())


def parse_columns(names: str | None, studies: Sequence[StudyResults]) -> Sequence[str]:
    """Parse the comma-separated columns of a table. A score without a split prefix uses the test split."""
    columns_by_name = _map_names_to_columns("test", studies)
    return [_resolve_column(name.strip(), columns_by_name, "--columns") for name in names.split(",")] if names else ()


def compute_fronts(study: StudyResults, objectives: Sequence[Objective]) -> list[Front]:
    """Return the front at the seed mean, if any row has several seeds, and then the front at each seed.

    Untrained rows have no seed noise, so every front includes them.
    """
    untrained_points = [Point(row, [None]) for row in study.candidates if row.untrained]
    trained_rows = [row for row in study.candidates if not row.untrained]
    fronts = []
    if mean_points := [Point(row, list(row.runs)) for row in trained_rows if len(row.runs) > 1]:
        fronts.append(_build_front("seed mean", objectives, [*untrained_points, *mean_points]))
    for seed in sorted({seed for row in trained_rows for seed in row.runs if seed is not None}):
        seed_points = [Point(row, [seed]) for row in trained_rows if seed in row.runs]
        fronts.append(_build_front(f"seed {seed}", objectives, [*untrained_points, *seed_points]))
    return fronts or ([_build_front("no training", objectives, untrained_points)] if untrained_points else [])


def select_main_fronts(fronts: Sequence[Front]) -> list[Front]:
    """Greedily select fronts until they cover every row: typically the seed mean, and the seed of a grid."""
    selected: list[Front] = []
    covered_rows: set[Row] = set()
    for front in [*fronts[:1], *sorted(fronts[1:], key=lambda front: -len(front.points))]:
        rows = {point.row for point in front.points}
        if not rows <= covered_rows:
            selected.append(front)
            covered_rows |= rows
    return selected


def find_dominated(point: Float64Array, others: Float64Array) -> Mask:
    """Return the mask of `others` that are no better than `point` in any objective, and worse in at least one."""
    differences = (point - others).round(TIE_DECIMALS)
    return np.asarray((differences >= 0).all(axis=-1) & (differences > 0).any(axis=-1))


def find_nondominated(point_sets: Float64Array) -> Mask:
    """Return the mask of each set's Pareto-optimal points. `point_sets` has shape (sets, points, objectives)."""
    point_sets = point_sets.round(TIE_DECIMALS)
    if point_sets.shape[-1] <= 2:
        return _find_nondominated_2d(point_sets[..., 0], point_sets[..., -1])
    return np.array([_find_nondominated_nd(points) for points in point_sets])


def _find_nondominated_2d(x: Float64Array, y: Float64Array) -> Mask:
    """Scan by descending x. A point is optimal if its y is a new maximum, or if it duplicates such a point."""
    order = np.lexsort((-y, -x))
    x, y = np.take_along_axis(x, order, 1), np.take_along_axis(y, order, 1)
    is_new_max, is_distinct = np.ones_like(x, bool), np.ones_like(x, bool)
    is_new_max[:, 1:] = y[:, 1:] > np.maximum.accumulate(y, axis=1)[:, :-1]
    is_distinct[:, 1:] = (x[:, 1:] != x[:, :-1]) | (y[:, 1:] != y[:, :-1])
    first_duplicate = np.maximum.accumulate(is_distinct * np.arange(x.shape[1]), axis=1)
    on_front = np.empty_like(is_new_max)
    np.put_along_axis(on_front, order, np.take_along_axis(is_new_max, first_duplicate, 1), 1)
    return on_front


def _find_nondominated_nd(points: Float64Array) -> Mask:
    """Repeatedly mark the point with the largest standardized sum as optimal, and drop all that it weakly dominates."""
    on_front = np.zeros(len(points), bool)
    remaining = np.argsort(-((points - points.mean(0)) / (points.std(0) + 1e-9)).sum(1))
    values = np.ascontiguousarray(points[remaining].T)
    while len(remaining):
        best = values[:, :1]
        on_front[remaining[(values == best).all(0)]] = True
        keep = (values > best).any(0)
        remaining, values = remaining[keep], values[:, keep]
    return on_front


def _build_front(name: str, objectives: Sequence[Objective], points: Iterable[Point]) -> Front:
    complete_points, incomplete_rows = [], []
    for point in points:
        if all(len(point.get_values(objective.column)) == len(point.seeds) for objective in objectives):
            complete_points.append(point)
        else:
            incomplete_rows.append(point.row)
    return Front(name, objectives, complete_points, incomplete_rows)


def _map_names_to_columns(default_split: str, studies: Sequence[StudyResults]) -> dict[str, str]:
    """Return the column of `results.parquet` for each name that a user may give."""
    records = [row.trials[0].record for study in studies for row in study.rows]
    scores = {f"{split}_{metric}" for split in SPLIT_LABELS for metric in DEFAULT_OBJECTIVES}
    scores.update(*(study.columns for study in studies), *(record.metrics for record in records))
    settings = {key: value for record in records for key, value in record.settings.items()}
    numeric_keys = [key for key, value in settings.items() if isinstance(value, int | float)]
    full_names = {column: column for column in [*scores, *numeric_keys, TIME_COLUMN, MEMORY_COLUMN, "best_epoch"]}
    short_names = {column.partition("_")[2]: column for column in scores if get_column_split(column) == default_split}
    return full_names | _COLUMN_ALIASES | short_names


def _resolve_column(name: str, columns_by_name: dict[str, str], option: str) -> str:
    column = columns_by_name.get(name) or columns_by_name.get(name.lower().replace("-", ""))
    if column is None:
        suggestion = format_suggestion(name, sorted(columns_by_name))
        raise InputError(f"{option} '{name}' is not a numeric column of any trial.{suggestion}")
    return column
