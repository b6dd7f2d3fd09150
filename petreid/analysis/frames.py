"""Results as pandas data frames, for notebooks and for export. Scores are fractions, not percentages."""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

import pandas as pd

from petreid.analysis.aggregation import Row
from petreid.analysis.comparison import Comparison, compare_rows
from petreid.analysis.loading import StudyResults
from petreid.analysis.pareto import DEFAULT_OBJECTIVES, compute_fronts, parse_objectives
from petreid.analysis.population import get_population_columns
from petreid.analysis.trials import Trial
from petreid.store.audit_results import COLUMNS, AuditName, read_audit

_EPOCH_COLUMNS = ["trial", "cohort", "epoch", "frozen", "lr", "val_map", "val_rank1", "seconds"]


def summary(study: StudyResults, columns: Sequence[str] = (), metric: str = "map") -> pd.DataFrame:
    """Aggregate the trials of a study over seeds and folds.

    Args:
        study: A study from `load_studies`.
        columns: The columns of ``results.parquet`` to aggregate. The default is those of the study's summary table.
        metric: The score of the comparisons: ``"map"``, ``"rank1"``, ``"rank5"`` or ``"rank10"``.

    Returns:
        One row per configuration, with its varied settings, ``COLUMN_mean`` and ``COLUMN_std`` for each column, and
        its test comparisons in ``vs_base_*`` and ``vs_BASELINE_*``. Like `comparisons` and `fronts`, it ends in each
        split's ``animals``, ``chance_map`` and ``chance_rank1``.

    Raises:
        InputError: If `metric` is invalid.

    Example:
        >>> frames.summary(study, ["test_map"])[["setting", "test_map_mean", "vs_base_verdict"]]
    """
    columns = columns or study.default_columns
    source_columns = [column for column in study.columns if "/" in column and column.partition("/")[0] in columns]
    records = {row: _get_identifiers(study, row) | _count_trials(row) for row in study.rows}
    for row, record in records.items():
        record |= {key: row.settings[key] for key in study.varied_keys if key in row.settings}
        for column in [*columns, *source_columns]:
            spread = row.get_spread(column)
            record |= {f"{column}_mean": spread.mean, f"{column}_std": spread.std}
            if study.record.spread == "interval":
                record[f"{column}_margin"] = spread.margin
    for reference, family in compare_rows(study, metric).items():
        name = "base" if reference is study.base else reference.label
        for comparison in family:
            records[comparison.row] |= {f"vs_{name}_{key}": value for key, value in _get_outcome(comparison).items()}
    return pd.DataFrame(records.values()).assign(**get_population_columns(study))


def comparisons(study: StudyResults, metric: str = "map") -> pd.DataFrame:
    """Compare each configuration with the base and with each untrained baseline, on the test split.

    Args:
        study: A study from `load_studies`.
        metric: The score to compare: ``"map"``, ``"rank1"``, ``"rank5"`` or ``"rank10"``.

    Returns:
        One row per ``setting`` and ``reference``, with the ``difference``, its interval from ``low`` to ``high``, and
        the ``verdict``.

    Raises:
        InputError: If `metric` is invalid.

    Example:
        >>> frames.comparisons(study).query("verdict == 'better'")
    """
    return pd.DataFrame(
        _get_identifiers(study, comparison.row) | {"reference": reference.label} | _get_outcome(comparison)
        for reference, family in compare_rows(study, metric).items()
        for comparison in family
    ).assign(**get_population_columns(study))


def fronts(study: StudyResults, objectives: Iterable[str] = DEFAULT_OBJECTIVES, split: str = "val") -> pd.DataFrame:
    """Compute the Pareto fronts of a study, at the seed mean and at each seed.

    Args:
        study: A study from `load_studies`.
        objectives: Scores, ``time``, ``memory`` or numeric settings, each as ``NAME``, ``NAME:max`` or ``NAME:min``.
        split: The split of a score that names none: ``"val"`` or ``"test"``.

    Returns:
        One row per ``front`` and ``setting``, with the objectives and ``on_front``. ``stays`` is the fraction of
        resamples in which the point is on the front, and ``dominated_by`` lists the front's points that dominate it.

    Raises:
        InputError: If an objective or `split` is invalid.

    Example:
        >>> frames.fronts(study, ["map", "time"]).query("on_front")
    """
    records = []
    for front in compute_fronts(study, parse_objectives(objectives, split, [study])):
        dominated = {front.points[index].row.label: set(front.list_dominated(index)) for index in front.optimal_indices}
        for index in front.sorted_indices:
            point = front.points[index]
            records.append(
                _get_identifiers(study, point.row)
                | {"front": front.name, "n": len(point.seeds)}
                | {column: point.get_spread(column).mean for column in front.columns}
                | {"on_front": front.on_front[index], "stays": front.stability[index]}
                | {"dominated_by": [label for label, indices in dominated.items() if index in indices]}
            )
    return pd.DataFrame(records).assign(**get_population_columns(study))


def epochs(trials: Iterable[Trial]) -> pd.DataFrame:
    """Return one row per epoch of each trial, with a column for each loss term."""
    records = [
        {"trial": trial.record.trial, "cohort": trial.record.data.cohort}
        | epoch.model_dump(exclude={"losses"})
        | {f"loss.{term}": value for term, value in epoch.losses.items()}
        for trial in trials
        for epoch in trial.record.epochs
    ]
    return pd.DataFrame(records) if records else pd.DataFrame(columns=_EPOCH_COLUMNS)


def audits(trials: Sequence[Trial]) -> pd.DataFrame:
    """Return one row per audit, evaluation and condition, from any directory that has a copy of the trial."""
    trial_keys = {(trial.record.trial, trial.record.scoring) for trial in trials}
    records = {}
    for directory in dict.fromkeys(directory for trial in trials for directory in trial.directories):
        for audit in get_args(AuditName):
            for record in read_audit(directory, audit).to_dict("records"):
                if (record["trial"], record["scoring"]) in trial_keys:
                    records[audit, record["trial"], record["scoring"], record["condition"]] = {"audit": audit} | record
    return pd.DataFrame(records.values(), columns=["audit", *COLUMNS]).astype({"seed": "Int64"})


def _get_identifiers(study: StudyResults, row: Row) -> dict[str, Any]:
    return {
        "study": study.record.name,
        "data": study.data.name,
        "synthetic": study.data.synthetic,
        "cohort": study.data.cohort,
        "recipe": study.recipe_version,
        "setting": row.label,
        "base": row is study.base,
        "before_unfreeze": row.before_unfreeze,
    }


def _count_trials(row: Row) -> dict[str, Any]:
    statuses = [trial.status for trial in row.trials]
    return {
        "n": len(row.runs),
        "seeds": " ".join(str(seed) for seed in row.runs if seed is not None),
        **{status: statuses.count(status) for status in ("failed", "unfinished", "pruned")},
    }


def _get_outcome(comparison: Comparison) -> dict[str, Any]:
    return {key: value for key, value in vars(comparison).items() if key not in ("row", "reference")}
