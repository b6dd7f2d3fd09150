"""Formats audit results as tables of mean ± standard deviation over seeds."""

from collections.abc import Sequence
from statistics import fmean

import pandas as pd

from petreid.analysis.aggregation import Row, Spread
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import MISSING, format_heading, format_signed, format_spread, format_value
from petreid.analysis.population import list_population_notes
from petreid.formatting import SYNTHETIC_NOTE, format_count
from petreid.rendering.tables import Table
from petreid.store.audit_results import REFERENCE

METRIC_COLUMNS = ("test_map", "test_rank1")
NOISE_THRESHOLD_STDS = 2
"""A change of at most this many standard deviations of the reference score gets `NOISE_MARKER`."""
NOISE_MARKER = "~"
_PAIR_METRICS = ("auc", "eer", "tar_1e2", "tar_1e3")
VERIFICATION_COLUMNS = {
    "all pairs": [f"test_{name}" for name in _PAIR_METRICS],
    "balanced pairs": [f"test_balanced_{name}" for name in _PAIR_METRICS],
    "searches": ["test_rank1", "test_found_1e1", "test_found_1e2"],
}
VERIFICATION_NOTES = [
    "TAR@1e-2: the fraction of genuine pairs accepted when 1 in 100 impostor pairs of the same species is accepted.",
    "found@1e-2: the fraction of animals found when 1 in 100 searches for an absent animal gives a false match.",
    f"{MISSING} There are too few impostors to measure so low a rate.",
]


class AuditTables:
    """Builds the tables of one study from the `results` of `run_audit`."""

    def __init__(self, study: StudyResults, results: pd.DataFrame) -> None:
        self._study = study
        self._conditions: list[str] = results["condition"].unique().tolist()
        self._results = results.set_index(["trial", "condition"])

    def build_drop_tables(self, rows: Sequence[Row]) -> list[Table]:
        """Build one table per row: its scores by condition, with each change compared with its seed noise."""
        header = ["queries", *(name for column in METRIC_COLUMNS for name in (format_heading(column), "change"))]
        tables = []
        for row in rows:
            cells = [
                [condition, *(cell for column in METRIC_COLUMNS for cell in self._format_drop(row, condition, column))]
                for condition in self._conditions
            ]
            title = f"{self._study.title}: {self._study.get_row_name(row)}"
            tables.append(Table(title, header, cells, [_format_noise_note(row)]))
        return self._append_legend(tables, rows[0])

    def build_matrix_tables(self, rows: Sequence[Row], title_suffix: str) -> list[Table]:
        """Build one table per metric: the score of every row under every condition."""
        tables = []
        for column in METRIC_COLUMNS:
            cells = []
            for row in rows:
                scores = [self._format_score(row, condition, column) for condition in self._conditions]
                cells.append(_build_row_cells(self._study, row, scores))
            title = f"{self._study.title}: {format_heading(column)} {title_suffix}"
            tables.append(Table(title, ["setting", "n", *self._conditions], cells))
        return self._append_legend(tables, rows[0])

    def _get_seed_scores(self, row: Row, condition: str, column: str) -> list[float]:
        """Return one score per seed, averaged over its folds."""
        scores = self._results[column]
        return [fmean(scores[trial.record.trial, condition] for trial in folds) for folds in row.runs.values()]

    def _format_score(self, row: Row, condition: str, column: str) -> str:
        return format_spread(Spread.from_values(self._get_seed_scores(row, condition, column)), column)

    def _format_drop(self, row: Row, condition: str, column: str) -> tuple[str, str]:
        """Return the score, and its difference from the reference condition, paired by seed."""
        score_text = self._format_score(row, condition, column)
        if condition == REFERENCE:
            return score_text, ""
        reference_scores = self._get_seed_scores(row, REFERENCE, column)
        pairs = zip(self._get_seed_scores(row, condition, column), reference_scores, strict=True)
        change = Spread.from_values([score - reference_score for score, reference_score in pairs])
        is_noise = abs(change.mean) <= NOISE_THRESHOLD_STDS * Spread.from_values(reference_scores).std
        std_text = f" ± {format_value(change.std, column)}" if change.n > 1 else ""
        return score_text, f"{NOISE_MARKER if is_noise else ''}{format_signed(100 * change.mean)}{std_text}"

    def _append_legend(self, tables: list[Table], row: Row) -> list[Table]:
        query_count = int(self._results["test_queries"][row.done[0].record.trial, REFERENCE])
        resolution_note = (
            f"Of {format_count(query_count, 'query', 'queries')}, each is {100 / query_count:.2g} points of Rank-1."
        )
        _add_population_notes(self._study, tables)
        tables[-1].notes.extend([resolution_note, *_build_legend(self._study)])
        return tables


def build_verification_tables(study: StudyResults, rows: Sequence[Row]) -> list[Table]:
    """Build the tables of the verification audit. It evaluates nothing: its metrics are in the trials' records."""
    tables = []
    for protocol, columns in VERIFICATION_COLUMNS.items():
        header = ["setting", "n", *(format_heading(column.replace("balanced_", "")) for column in columns)]
        cells = [
            _build_row_cells(study, row, [format_spread(row.get_spread(column), column) for column in columns])
            for row in rows
        ]
        tables.append(Table(f"{study.title}: verification on {protocol}", header, cells))
    _add_population_notes(study, tables)
    tables[-1].notes.extend([*VERIFICATION_NOTES, *_build_legend(study)])
    return tables


def _add_population_notes(study: StudyResults, tables: list[Table]) -> None:
    for table in tables:
        table.notes.extend(list_population_notes(study, "test"))


def _build_row_cells(study: StudyResults, row: Row, scores: list[str]) -> list[str]:
    return [study.get_row_name(row), str(len(row.runs)), *scores]


def _build_legend(study: StudyResults) -> list[str]:
    synthetic_notes = [SYNTHETIC_NOTE] if study.data.synthetic else []
    return ["In percent: mean ± sample standard deviation over seeds.", *synthetic_notes]


def _format_noise_note(row: Row) -> str:
    if row.untrained:
        return "An untrained baseline has no seed noise."
    if len(row.runs) == 1:
        return "The seed noise is unknown with one seed. Run more with --seeds."
    return (
        f"{NOISE_MARKER} Within the noise of {len(row.runs)} seeds: "
        f"at most {NOISE_THRESHOLD_STDS} standard deviations of the {REFERENCE} score."
    )
