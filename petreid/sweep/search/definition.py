"""The definition of a search: a space of settings, the objectives, and a budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from petreid.config.sections import FlatSettings
from petreid.errors import InputError
from petreid.sweep.options import Options
from petreid.sweep.search.space import Space
from petreid.sweep.search.spec import SearchSpec

if TYPE_CHECKING:
    from pandas import DataFrame

OBJECTIVES = ("val_map", "val_rank1")


@dataclass(frozen=True)
class Search:
    """A hyperparameter search with Optuna's TPE sampler, whose best points are confirmed at several seeds.

    Args:
        name: The search's name in the results.
        space: A `Range` or a list of choices for each setting, by dotted key.
        base: The overrides that all points have in common.
        objectives: The validation metrics to maximize: `val_map`, `val_rank1` or both.
        trials: The number of points to sample for each family, over all runs.
        minutes: No new trial starts once the search has run this long, over all runs.
        families: Fixed overrides, such as ``{"loss": "triplet"}``. Each is searched separately, in round-robin order.
        seeds: The search runs at the first seed, and the finalists at all of them.
        finalists: The number of best points to confirm, in addition to each family's best.

    Raises:
        InputError: If the space is empty or includes `seed`, an objective is unknown, or a budget is not positive.

    Example:
        >>> search = Search("rates", {"train.lr": Range(1e-4, 1e-2, log=True), "neck.relu": [True, False]}, trials=12)
    """

    name: str
    space: Space
    base: FlatSettings = field(default_factory=dict)
    objectives: Sequence[str] = ("val_map",)
    trials: int = 30
    minutes: float = math.inf
    families: Sequence[FlatSettings] = ({},)
    seeds: Sequence[int] = (42, 7, 123)
    finalists: int = 3

    def __post_init__(self) -> None:
        if not self.objectives or not set(self.objectives) <= set(OBJECTIVES):
            raise InputError(
                f"Search.objectives must be val_map, val_rank1 or both, got {list(self.objectives)}. "
                "Test metrics cannot be objectives."
            )
        if not self.trials >= 1:
            raise InputError(f"Search.trials must be at least 1, got {self.trials}.")
        if not self.minutes > 0:
            raise InputError(f"Search.minutes must be above 0, got {self.minutes}.")
        if not self.finalists >= 1:
            raise InputError(f"Search.finalists must be at least 1, got {self.finalists}.")
        if not self.space:
            raise InputError(f"Search.space must have at least one setting, got {self.space}.")
        if "seed" in self.space:
            raise InputError("Search.space cannot include seed, because seeds are replicates. Use Search.seeds.")

    def run(self, **options: Any) -> "DataFrame":
        """Spend the remaining budget, confirm the finalists, and write the winner's settings to a TOML file.

        Args:
            **options: The fields of `Options`, such as `data`, `out`, `preset`, `settings` and `dry_run`.

        Returns:
            The rows of `results.parquet` for the sampled trials, the finalists, the base and the baselines. After a
            dry run, the ids, statuses and settings of the last two.

        Raises:
            InputError: If an option, a setting or the data is invalid, or there are no validation animals.

        Example:
            >>> results = Search("rates", {"train.lr": Range(1e-4, 1e-2, log=True)}).run(data="photos", out="runs")
        """
        from petreid.sweep.search.runner import execute_search  # Imports Optuna, which `--help` must not load.

        run_options = Options(**options)
        spec = SearchSpec(
            name=self.name,
            space=self.space,
            base=self.base,
            families=self.families,
            objectives=self.objectives,
            seeds=run_options.seeds or self.seeds,
            max_points=self.trials,
            max_seconds=60 * self.minutes,
            finalist_count=self.finalists,
            options=run_options,
        )
        return execute_search(spec)
