"""The test of whether any configuration dominates the base beyond noise, which is the paper's question."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from petreid.analysis.aggregation import Row, find_shared_seeds
from petreid.analysis.bootstrap import compute_difference, get_paired_values
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import SPLIT_LABELS, get_column_split, replace_column_split
from petreid.analysis.pareto import Objective, find_dominated, find_nondominated
from petreid.formatting import format_count, format_list

_DVE_KIND = "DVE setting"


@dataclass(frozen=True)
class DominanceTest:
    """The result for one family of candidate rows. `str` formats it as a question and its answer.

    A candidate is confirmed if it dominates the base on `split` and again on the test split, over several seeds, and
    is significantly better in at least one objective.
    """

    kind: str
    """The noun for a candidate: "DVE setting", "other setting" or "setting"."""
    split: str
    """The split of the objectives, or "" if none of them is a score."""
    candidates: list[Row]
    dominating: list[Row]
    """The candidates that dominate the base at the seeds that they share with it."""
    replicated: list[Row]
    confirmed: list[Row]
    null_probability: float
    """The probability that at least one candidate dominates the base, if none has a true effect."""

    @property
    def is_dve_test(self) -> bool:
        return self.kind == _DVE_KIND

    def __str__(self) -> str:
        question = f"Does any {self.kind} dominate the base, beyond noise?"
        if self.is_dve_test and all(trial.record.before_unfreeze for row in self.candidates for trial in row.done):
            return f"{question} These trials cannot tell: each kept a model from before the unfreeze."
        return f"{question} {self._format_answer()}{self._format_frozen_note()}"

    def _format_answer(self) -> str:
        if self.confirmed:
            return f"Yes: {format_list(row.label for row in self.confirmed)}. The lead holds on test, beyond noise."
        prefix = f"Of {len(self.candidates):,} tried,"
        split_suffix = f" on {SPLIT_LABELS[self.split]}" if self.split else ""
        dominating_count = len(self.dominating)
        if not dominating_count:
            return f"No. {prefix} none dominates it{split_suffix}."
        single_seed_count = len(set(self.dominating) - set(self.replicated))
        if single_seed_count == dominating_count:
            reason = "on one seed only"
        elif not single_seed_count:
            reason = "the test shows no lead beyond noise"
        else:
            reason = f"{single_seed_count:,} on one seed only, and for the rest the test shows no lead beyond noise"
        verb = "dominates" if dominating_count == 1 else "dominate"
        return (
            f"{'No' if self.replicated else 'One seed cannot tell'}. "
            f"{prefix} {dominating_count:,} {verb} it{split_suffix}, but {reason}. "
            f"With no true effect, at least one would do so about {self.null_probability:.0%} of the time."
        )

    def _format_frozen_note(self) -> str:
        frozen_count = sum(row.before_unfreeze for row in self.candidates)
        if not (frozen_count and self.is_dve_test):
            return ""
        settings = format_count(frozen_count, "setting")
        return f" {settings} kept a model from before the unfreeze, which says nothing about DVE."


def run_dominance_tests(study: StudyResults, objectives: Sequence[Objective]) -> list[DominanceTest]:
    """Run one test for the rows that differ from the base only in DVE, and one for the other non-baseline rows."""
    rows = [row for row in study.candidates if all(row.get_values(objective.column) for objective in objectives)]
    base = study.base
    if base is None or base not in rows:
        return []
    dve_rows: list[Row] = []
    other_rows: list[Row] = []
    for row in rows:
        if not study.is_reference(row):
            (dve_rows if row.is_dve_variant(base) else other_rows).append(row)
    families = {_DVE_KIND: dve_rows, "other setting" if dve_rows else "setting": other_rows}
    return [_run_dominance_test(kind, family, base, objectives) for kind, family in families.items() if family]


def _run_dominance_test(kind: str, candidates: list[Row], base: Row, objectives: Sequence[Objective]) -> DominanceTest:
    test_objectives = [
        Objective(replace_column_split(objective.column, "test"), objective.maximize) for objective in objectives
    ]
    dominating = [row for row in candidates if _is_dominant(row, base, objectives)]
    replicated = [row for row in candidates if _has_known_seed_noise(row) and _has_known_seed_noise(base)]
    # Seed noise is correlated between the splits, so the correction also counts candidates that failed on validation.
    comparison_count = len(replicated) * len(objectives)
    confirmed = [
        row
        for row in dominating
        if _has_known_seed_noise(row)
        and _is_dominant(row, base, test_objectives)
        and any(_is_significantly_better(row, base, objective, comparison_count) for objective in test_objectives)
    ]
    split = max((get_column_split(objective.column) or "" for objective in objectives), key=["", "val", "test"].index)
    null_probability = _estimate_null_probability([base, *candidates], objectives)
    return DominanceTest(kind, split, candidates, dominating, replicated, confirmed, null_probability)


def _has_known_seed_noise(row: Row) -> bool:
    return row.untrained or len(row.runs) > 1


def _is_dominant(row: Row, base: Row, objectives: Sequence[Objective]) -> bool:
    differences = []
    for objective in objectives:
        row_values, base_values = get_paired_values(row, base, objective.column)
        if not (row_values and base_values):
            return False
        differences.append(objective.sign * (fmean(row_values.values()) - fmean(base_values.values())))
    return bool(find_dominated(np.array(differences), np.zeros(len(differences))))


def _is_significantly_better(row: Row, base: Row, objective: Objective, comparison_count: int) -> bool:
    difference = compute_difference(row, base, objective.column)
    return difference is not None and difference.get_verdict(comparison_count, maximize=objective.maximize) == "better"


def _estimate_null_probability(rows: list[Row], objectives: Sequence[Objective]) -> float:
    """Return the fraction of `rows` that are dominated. Without a true effect, the base is exchangeable with any."""
    shared_seeds = find_shared_seeds(rows)

    def compute_mean(row: Row, column: str) -> float:
        return fmean((row.get_values(column, shared_seeds) or row.get_values(column)).values())

    values = [[objective.sign * compute_mean(row, objective.column) for objective in objectives] for row in rows]
    return float(1 - find_nondominated(np.array([values])).mean())
