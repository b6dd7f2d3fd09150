"""The comparison of each row with the study's base and untrained baselines, on the test split."""

import math
from dataclasses import dataclass

import numpy as np

from petreid.analysis.aggregation import Row
from petreid.analysis.bootstrap import ALPHA, Verdict, compute_difference
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import MISSING, RANKING_METRICS, format_metric_name, format_signed
from petreid.analysis.population import list_population_notes
from petreid.analysis.summary import format_row_name, list_frozen_notes
from petreid.errors import InputError
from petreid.formatting import format_count
from petreid.rendering.tables import Table


@dataclass(frozen=True)
class Comparison:
    """A row against a reference. The fields after `reference` are also the columns of `frames.comparisons`."""

    row: Row
    reference: Row
    column: str
    seeds: int
    difference: float
    low: float
    high: float
    verdict: Verdict
    rank1_queries: float
    """The number of additional test queries that are correct at Rank-1, averaged over the seeds."""

    @property
    def interval(self) -> str:
        """The bounds in points. A bound that rounds to zero keeps its sign, because the verdict depends on it."""
        return MISSING if math.isnan(self.low) else f"{100 * self.low:+.1f} to {100 * self.high:+.1f}"


def compare_rows(study: StudyResults, metric: str = "map") -> dict[Row, list[Comparison]]:
    """Return the comparisons with each reference, the base first. Each list is one family for Bonferroni."""
    if metric not in RANKING_METRICS:
        raise InputError(f"--metric must be one of {', '.join(RANKING_METRICS)}, got '{metric}'.")
    references = list(dict.fromkeys([*study.baselines, *filter(None, [study.base])]))
    families = {}
    for index, reference in reversed(list(enumerate(references))):
        rows = [row for row in study.rows if row not in references[: index + 1]]
        if family := _compare_with_reference(rows, reference, f"test_{metric}"):
            families[reference] = family
    return families


def build_comparison_tables(study: StudyResults, metric: str = "map") -> list[Table]:
    """Return one table per reference. Only the first has a legend."""
    header = ["setting", "n", f"{format_metric_name(metric)} gap", "interval", "verdict", "Rank-1 queries"]
    tables: list[Table] = []
    for reference, family in compare_rows(study, metric).items():
        title = f"{study.title}: against {study.get_row_name(reference)}, on test"
        cells = [_format_cells(study, comparison) for comparison in family]
        notes = list_population_notes(study, "test") + ([] if tables else _list_notes(study, reference))
        tables.append(Table(title, header, cells, notes, text_columns=(0, 4)))
    return tables


def _compare_with_reference(rows: list[Row], reference: Row, column: str) -> list[Comparison]:
    differences = {row: difference for row in rows if (difference := compute_difference(row, reference, column))}
    comparison_count = sum(difference.replicated for difference in differences.values())
    query_count = reference.get_mean("test_queries")
    family = []
    for row, difference in differences.items():
        margin = difference.compute_margin(comparison_count)
        low, high = np.clip([difference.value - margin, difference.value + margin], -1, 1).tolist()
        rank1_difference = compute_difference(row, reference, "test_rank1")
        family.append(
            Comparison(
                row=row,
                reference=reference,
                column=column,
                seeds=difference.seed_count,
                difference=difference.value,
                low=low,
                high=high,
                verdict=difference.get_verdict(comparison_count),
                rank1_queries=rank1_difference.value * query_count if rank1_difference else math.nan,
            )
        )
    return family


def _format_cells(study: StudyResults, comparison: Comparison) -> list[str]:
    return [
        format_row_name(study, comparison.row),
        str(comparison.seeds),
        format_signed(100 * comparison.difference),
        comparison.interval,
        comparison.verdict,
        format_signed(comparison.rank1_queries),
    ]


def _list_notes(study: StudyResults, reference: Row) -> list[str]:
    notes = [
        "Gaps are in points, at the n seeds that both rows ran. An interval covers seed noise and the sampling noise "
        f"of the test animals, and a table's intervals all hold at once with {1 - ALPHA:.0%} confidence."
    ]
    if (query_count := reference.get_mean("test_queries")) > 0:
        queries = format_count(round(query_count), "test query", "test queries")
        notes.append(f"Of {queries}, each is {100 / query_count:.2g} points of Rank-1.")
    return notes + list_frozen_notes(study.rows)
