"""The ask-and-tell loop of a search: turns Optuna's points into trials with pruning thresholds, and scores them."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, median

import numpy as np

from petreid.analysis.pareto import find_dominated
from petreid.config.recipe import Recipe
from petreid.config.sections import FlatSettings
from petreid.errors import InputError
from petreid.store.cleanup import find_model_files, remove_paths
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import TrialRecord
from petreid.sweep.callbacks import TrialCallback
from petreid.sweep.planner import PlannedTrial, Planner
from petreid.sweep.recorder import StudyRecorder
from petreid.sweep.search.history import SearchHistory
from petreid.sweep.search.spec import SearchSpec

_MIN_PEERS_FOR_PRUNING = 4
_GRACE_FRACTION = 0.1
"""The fraction of its unfrozen epochs, at least one, that a trial runs before it can be pruned."""
_KEPT_MODEL_COUNT = 5


@dataclass(eq=False)
class Family:
    """Fixed overrides, and the history of the points sampled with them."""

    fixed: FlatSettings
    history: SearchHistory


@dataclass(eq=False)
class Point:
    """One choice of settings, with its trials: one per fold and seed."""

    family: Family
    overrides: FlatSettings
    trials: list[PlannedTrial]
    scores: list[float] = field(default_factory=list)
    """The mean of each objective over `trials`."""


class Searcher(TrialCallback):
    """Supplies the scheduler with trials through `iter_trials`, and receives their results as its callback."""

    def __init__(
        self, spec: SearchSpec, families: list[Family], base: PlannedTrial, planner: Planner, recorder: StudyRecorder
    ) -> None:
        self._spec, self._families, self._base = spec, families, base
        self._planner, self._recorder = planner, recorder
        self._start_time = time.monotonic() - families[0].history.elapsed_seconds
        self._pending_points: list[tuple[int, Point]] = []
        """The points that have no outcome yet, each with its number in its family's history."""
        self._scored_points: dict[str, Point] = {}
        """By the id of the point's first trial."""
        self.ended_records: dict[str, TrialRecord] = {}
        """By id, the trials of this run's points that have ended, including those finished in an earlier run."""
        for family in families:
            for params, scores in family.history.list_scored_points():
                point = replace(self._plan_point(family, params), scores=scores)
                self._scored_points[point.trials[0].job.trial] = point

    def count_remaining_points(self) -> int:
        histories = [family.history for family in self._families]
        interrupted_count = sum(len(history.list_interrupted_points()) for history in histories)
        unsampled_count = sum(max(0, self._spec.max_points - history.count_points()) for history in histories)
        return interrupted_count + (unsampled_count if self._has_time_left() else 0)

    def iter_trials(self, callback: TrialCallback) -> Iterator[PlannedTrial]:
        """Yield the interrupted trials, then new ones from each family in turn. Skipped points go to `callback`."""
        for family, number, params in self._iter_points():
            try:
                point = self._plan_point(family, params)
            except InputError as error:  # Each value was validated separately, but this combination is invalid.
                callback.on_point_skip(str(error))
                family.history.record_unscored(number, pruned=False)
            else:
                yield from self._start_point(number, point)

    def on_trial_end(self, trial: PlannedTrial, record: TrialRecord) -> None:
        self.ended_records[record.trial] = record
        self.save_elapsed_time()
        self._record_finished_points()
        finalists = self.select_finalists()
        worst = rank_points(list(self._scored_points.values()))[_KEPT_MODEL_COUNT:]
        trial_ids = [trial.job.trial for point in worst if point not in finalists for trial in point.trials]
        _delete_models(self._recorder.directory, trial_ids, self._spec.name)

    def save_elapsed_time(self) -> None:
        """Store the elapsed time in the first family's history, so that the time budget applies over all runs."""
        self._families[0].history.elapsed_seconds = time.monotonic() - self._start_time

    def list_scored_trials(self) -> list[PlannedTrial]:
        return [trial for point in self._scored_points.values() for trial in point.trials]

    def select_finalists(self) -> list[Point]:
        """Return the best `finalist_count` points, and the best point of each family."""
        ranked = rank_points(list(self._scored_points.values()))
        family_bests = {point.family: point for point in reversed(ranked)}.values()
        return [point for rank, point in enumerate(ranked) if rank < self._spec.finalist_count or point in family_bests]

    def _has_time_left(self) -> bool:
        return time.monotonic() - self._start_time < self._spec.max_seconds

    def _iter_points(self) -> Iterator[tuple[Family, int, FlatSettings]]:
        for family in self._families:
            for number, params in family.history.list_interrupted_points():
                yield family, number, params
        while self._has_time_left():
            family = min(self._families, key=lambda family: family.history.count_points())
            if family.history.count_points() >= self._spec.max_points:
                return
            yield family, *family.history.sample_point()

    def _plan_point(self, family: Family, params: FlatSettings) -> Point:
        overrides = family.fixed | params
        return Point(family, overrides, self._planner.plan_trials(self._spec.build_settings([overrides])))

    def _start_point(self, number: int, point: Point) -> Iterator[PlannedTrial]:
        """Yield the point's trials, except those that have a stored result or that another point is running."""
        self._recorder.register_study(self._spec.name, point.trials, self._base)
        running_ids = {trial.job.trial for _, other in self._pending_points for trial in other.trials}
        self._pending_points.append((number, point))
        for trial in point.trials:
            job, stored = trial.job, self._recorder.read_record(trial)
            if stored and (stored.status == "pruned" or (stored.status == "done" and stored.scoring == job.scoring)):
                self.ended_records[job.trial] = stored
            elif job.trial not in self.ended_records.keys() | running_ids:
                thresholds = compute_pruning_thresholds(self._read_peer_records(point.family, trial), job.recipe)
                yield replace(trial, job=job.model_copy(update={"prune_below": thresholds}))
        self._record_finished_points()

    def _read_peer_records(self, family: Family, trial: PlannedTrial) -> list[TrialRecord]:
        """Return the records of the family's scored trials that have the same validation animals as `trial`."""
        peers = [peer for point in self._scored_points.values() if point.family is family for peer in point.trials]
        return [record for peer in peers if peer.split is trial.split and (record := self._recorder.read_record(peer))]

    def _record_finished_points(self) -> None:
        """Tell Optuna the outcome of each point whose trials have all ended. A failure takes priority over pruning."""
        for number, point in list(self._pending_points):
            if not all(trial.job.trial in self.ended_records for trial in point.trials):
                continue
            self._pending_points.remove((number, point))
            records = [self.ended_records[trial.job.trial] for trial in point.trials]
            if statuses := {record.status for record in records} - {"done"}:
                point.family.history.record_unscored(number, pruned="pruned" in statuses and "failed" not in statuses)
            else:
                point.scores = compute_mean_scores(records, self._spec.objectives)
                point.family.history.record_scores(number, point.scores)
                self._scored_points[records[0].trial] = point


def rank_points(points: Sequence[Point]) -> list[Point]:
    """Sort best first: by the number of points that dominate each one, then by the sum of its objectives."""
    if not points:
        return []
    scores = np.array([point.scores for point in points])
    dominator_counts = find_dominated(scores, scores[:, None]).sum(1)
    return [points[index] for index in np.lexsort((-scores.sum(1), dominator_counts))]


def compute_mean_scores(records: Sequence[TrialRecord], objectives: Sequence[str]) -> list[float]:
    return [mean(record.metrics[name] or 0 for record in records) for name in objectives]


def compute_pruning_thresholds(peers: Sequence[TrialRecord], recipe: Recipe) -> dict[int, float]:
    """Return the median stopping rule: by epoch, the median of the peers' best validation scores up to that epoch.

    Frozen epochs have no threshold: settings such as DVE's have no effect yet, so pruning would rank noise.
    """
    metric = recipe.settings.train.select
    curves = [[epoch.get_score(metric) or 0 for epoch in peer.epochs] for peer in peers if peer.epochs]
    if len(curves) < _MIN_PEERS_FOR_PRUNING:
        return {}
    first_epoch = recipe.frozen_epochs + max(1, round(_GRACE_FRACTION * (recipe.epochs - recipe.frozen_epochs)))
    return {epoch: median(max(curve[:epoch]) for curve in curves) for epoch in range(first_epoch, recipe.epochs)}


def _delete_models(directory: OutputDirectory, trial_ids: Iterable[str], study_name: str) -> None:
    """Delete these trials' weights, unless another study includes them. Their scores and embeddings remain."""
    protected_ids = {trial for study in directory.read_studies() if study.name != study_name for trial in study.trials}
    for trial_directory in map(directory.get_trial, set(trial_ids) - protected_ids):
        if trial_directory.model_path.exists():
            with trial_directory.get_lock():
                if record := trial_directory.read_record():
                    trial_directory.write_record(record.model_copy(update={"model_kept": False}))
                remove_paths(find_model_files(trial_directory.model_path), trial_directory.path)
