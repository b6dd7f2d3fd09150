"""The result of a study as prose."""

import math

from petreid.analysis.aggregation import Row
from petreid.analysis.comparison import Comparison, compare_rows
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import format_metric_name, format_spread
from petreid.analysis.pareto import DEFAULT_OBJECTIVES, parse_objectives
from petreid.analysis.selection import explain_missing_winner, rank_rows
from petreid.analysis.significance import run_dominance_tests
from petreid.formatting import SYNTHETIC_NOTE, format_count, format_list


def conclusion(study: StudyResults, metric: str = "map") -> list[str]:
    """Describe the result of a study in a few paragraphs.

    Args:
        study: A study from `load_studies`.
        metric: The score that selects and compares rows: ``"map"``, ``"rank1"``, ``"rank5"`` or ``"rank10"``.

    Returns:
        Paragraphs that name the best row on validation, compare it on test, and state the limitations. With too few
        validation animals, they name no row.

    Example:
        >>> for paragraph in conclusion(load_studies("runs")[-1]):
        ...     print(paragraph)
    """
    comparisons = [comparison for family in compare_rows(study, metric).values() for comparison in family]
    ranked_rows = rank_rows(study.rows, metric)
    if not ranked_rows:
        return ["No finished trial has a validation score, so nothing can be chosen.", *_list_limitations(study, [])]
    if refusal := explain_missing_winner(study):
        return [refusal, *_list_limitations(study, [])]
    roles = _assign_roles(ranked_rows) if len(ranked_rows) > 1 else {ranked_rows[0]: "The only setting"}
    paragraphs = [
        " ".join([_describe_scores(study, row, role, metric), *_describe_comparisons(study, row, comparisons)])
        for row, role in roles.items()
    ]
    best_score = ranked_rows[0].get_mean(f"val_{metric}")
    if tied_rows := [row for row in ranked_rows[1:] if math.isclose(row.get_mean(f"val_{metric}"), best_score)]:
        names = format_list(map(study.get_row_name, tied_rows))
        paragraphs[0] += f" It ties with {names}, so validation cannot choose between them."
    dominance_tests = run_dominance_tests(study, parse_objectives(DEFAULT_OBJECTIVES, "val", [study]))
    paragraphs += [str(test) for test in dominance_tests if test.is_dve_test]
    return paragraphs + _list_limitations(study, list(roles))


def _assign_roles(ranked_rows: list[Row]) -> dict[Row, str]:
    """Return the rows that get a paragraph, each with the first role for which it is the best."""
    trained_rows = [row for row in ranked_rows if not row.untrained]
    rows_by_role = {
        "Best on validation": ranked_rows,
        "The best trained setting": trained_rows,
        "The best with several seeds": [row for row in trained_rows if len(row.runs) > 1],
    }
    roles: dict[Row, str] = {}
    for role, rows in rows_by_role.items():
        if rows:
            roles.setdefault(rows[0], role)
    return roles


def _describe_scores(study: StudyResults, row: Row, role: str, metric: str) -> str:
    val, test = (format_spread(row.get_spread(column), column) for column in (f"val_{metric}", f"test_{metric}"))
    replication = "untrained" if row.untrained else format_count(len(row.runs), "seed")
    return (
        f"{role} is {study.get_row_name(row)}{row.detail_suffix}, "
        f"with {format_metric_name(metric)} {val} on validation and {test} on test ({replication})."
    )


def _describe_comparisons(study: StudyResults, row: Row, all_comparisons: list[Comparison]) -> list[str]:
    comparisons = [comparison for comparison in all_comparisons if comparison.row is row]
    if not comparisons:
        return []
    sentences = [f"On test it is {format_list(_describe_difference(study, comparison) for comparison in comparisons)}."]
    if any(comparison.verdict == "not replicated" for comparison in comparisons):
        sentences.append("With one seed, seed noise may explain a gap.")
    if comparisons[0].reference is study.base:
        query_difference = comparisons[0].rank1_queries
        sentences.append(
            f"At Rank-1 it gets {abs(query_difference):.1f} {'fewer' if query_difference < 0 else 'more'} of "
            f"{row.get_mean('test_queries'):,.0f} queries right than the base."
        )
    return sentences


def _describe_difference(study: StudyResults, comparison: Comparison) -> str:
    reference = "the base" if comparison.reference is study.base else comparison.reference.label
    direction = "below" if comparison.difference < 0 else "above"
    verdict: str = comparison.verdict
    if verdict == "within noise":
        verdict += f": {comparison.interval}"
    elif verdict in ("better", "worse"):
        verdict += ", beyond noise"
    return f"{abs(100 * comparison.difference):.1f} points {direction} {reference} ({verdict})"


def _list_limitations(study: StudyResults, described_rows: list[Row]) -> list[str]:
    """Return one paragraph, or an empty list if there is no limitation."""
    sentences = []
    if frozen_names := [study.get_row_name(row) for row in described_rows if row.before_unfreeze]:
        sentences.append(
            f"{format_list(frozen_names)} kept a model from before the unfreeze, which says nothing about fine-tuning."
        )
    if missing_count := study.unstarted_count + sum(trial.is_incomplete for trial in study.trials):
        sentences.append(f"This leaves out {format_count(missing_count, 'failed or unfinished trial')}.")
    if study.data.synthetic:
        sentences.append(SYNTHETIC_NOTE)
    return [" ".join(sentences)] if sentences else []
