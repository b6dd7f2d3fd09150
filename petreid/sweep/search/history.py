"""One family's sampled points and their scores, stored as an ordinary Optuna study."""

import sqlite3
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from petreid.config.sections import FlatSettings
from petreid.errors import InputError
from petreid.hashing import derive_seed
from petreid.sweep.search.space import Range, Space, has_integer_bounds

_MIN_DISTINCT_SCORES_FOR_IMPORTANCE = 5


class SearchHistory:
    """Loads or creates the Optuna study `name`. In a dry run, a new study is kept in memory."""

    def __init__(
        self, database_path: Path, name: str, space: Space, objectives: Sequence[str], seed: int, *, dry_run: bool
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._objectives, self._seed = list(objectives), seed
        self._distributions = {key: _to_distribution(values) for key, values in space.items()}
        if database_path.exists() and not _is_intact_database(database_path):
            raise InputError(
                f"{database_path} is truncated or damaged. Restore it, or delete it to start the search again. "
                "Finished trials are reused wherever the same points are sampled."
            )
        storage = f"sqlite:///{quote(database_path.as_posix(), safe='/:')}"
        is_persistent = not dry_run or (database_path.exists() and name in optuna.get_all_study_names(storage))
        self._study = optuna.create_study(
            storage=storage if is_persistent else None,
            study_name=name,
            directions=["maximize"] * len(objectives),
            load_if_exists=True,
        )

    @property
    def elapsed_seconds(self) -> float:
        return float(self._study.user_attrs.get("seconds", 0))

    @elapsed_seconds.setter
    def elapsed_seconds(self, value: float) -> None:
        self._study.set_user_attr("seconds", value)

    def count_points(self) -> int:
        """Return the budget spent. A point whose sampling was interrupted does not count."""
        return sum(map(self._is_fully_sampled, self._get_points()))

    def list_interrupted_points(self) -> list[tuple[int, FlatSettings]]:
        """Return the number and the parameters of each point that has no outcome yet."""
        running = self._get_points(TrialState.RUNNING)
        return [(point.number, point.params) for point in running if self._is_fully_sampled(point)]

    def list_scored_points(self) -> list[tuple[FlatSettings, list[float]]]:
        """Return the parameters and the objective values of each completed point."""
        return [(point.params, point.values) for point in self._get_points(TrialState.COMPLETE)]

    def sample_point(self) -> tuple[int, FlatSettings]:
        """Return a new point's number and parameters. Each has its seed, so resuming continues the sequence."""
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            seed = derive_seed(self._seed, self.count_points()) % 2**32
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        point = self._study.ask(self._distributions)
        return point.number, point.params

    def record_scores(self, number: int, scores: list[float]) -> None:
        self._study.tell(number, scores)

    def record_unscored(self, number: int, *, pruned: bool) -> None:
        """Record a point as pruned, or else as failed."""
        self._study.tell(number, state=TrialState.PRUNED if pruned else TrialState.FAIL)

    def compute_importances(self) -> dict[str, dict[str, float]]:
        """Return each setting's importance, by objective. An objective with too few distinct scores has none."""
        return {objective: self._evaluate_importance(index) for index, objective in enumerate(self._objectives)}

    def _evaluate_importance(self, objective_index: int) -> dict[str, float]:
        distinct_scores = {scores[objective_index] for _, scores in self.list_scored_points()}
        if len(distinct_scores) < _MIN_DISTINCT_SCORES_FOR_IMPORTANCE:
            return {}
        with warnings.catch_warnings(action="ignore"):  # The evaluator warns that it minimizes `target`.
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
            return optuna.importance.get_param_importances(
                self._study, evaluator=evaluator, target=lambda point: -point.values[objective_index]
            )

    def _get_points(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def _is_fully_sampled(self, point: FrozenTrial) -> bool:
        return point.params.keys() == self._distributions.keys()


def _is_intact_database(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as connection:
            return bool(connection.execute("PRAGMA quick_check").fetchone() == ("ok",))
    except sqlite3.OperationalError:  # It is locked or inaccessible, which Optuna waits for or reports.
        return True
    except sqlite3.DatabaseError:
        return False


def _to_distribution(values: Range | Sequence[object]) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(values)  # type: ignore[arg-type]
    if has_integer_bounds(values):
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)
