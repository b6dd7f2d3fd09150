"""The summary table of a study: mean ± standard deviation over seeds, with notes on what the means exclude."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.console import RenderableType

from petreid.analysis.aggregation import Row
from petreid.analysis.loading import StudyResults, build_study_results
from petreid.analysis.metrics import SPLIT_LABELS, format_heading, format_spread
from petreid.analysis.population import list_population_notes
from petreid.analysis.selection import explain_missing_winner
from petreid.analysis.side_by_side import build_test_set_tables
from petreid.analysis.trials import Trial, load_evaluations
from petreid.console import to_plain_text
from petreid.formatting import SYNTHETIC_NOTE, format_count, format_list
from petreid.rendering.tables import Table, join_paragraphs
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import StudyRecord

_FROZEN_MARK = "*"
_MAX_MISSING_TRIAL_NOTES = 8
_MAX_ERROR_LENGTH = 200


def render_summary(directory: OutputDirectory, study: StudyRecord) -> RenderableType:
    """Return the tables of `study` for the terminal. Only the records of its trials are read."""
    records = filter(None, (directory.get_trial(trial_id).read_record() for trial_id in study.trials))
    trials = [trial for record in records for trial in load_evaluations(directory, record)]
    versions = build_study_results(study, trials)
    if not versions:
        return to_plain_text(f"{study.name} has no results yet.")
    tables = [*build_summary_tables(versions[-1]), *build_test_set_tables(versions[-1:], trials)]
    return join_paragraphs([*tables, *filter(None, [explain_missing_winner(versions[-1])])])


def build_summary_tables(study: StudyResults, columns: Sequence[str] = ()) -> list[Table]:
    """Return the main table and, if several sources were pooled, one table per source."""
    columns = columns or study.default_columns
    notes = [*_list_legend_notes(study), *list_population_notes(study)]
    notes += [*list_missing_trial_notes(study), *list_data_notes(study)]
    tables = [_build_table(study, study.title, columns, notes)]
    for source in dict.fromkeys(column.partition("/")[2] for column in study.columns if "/" in column):
        if source_columns := [f"{column}/{source}" for column in columns if f"{column}/{source}" in study.columns]:
            source_notes = [
                "Its queries are ranked against its own gallery.",
                *list_population_notes(study, source=source),
            ]
            tables.append(_build_table(study, f"{study.title}: {source} alone", source_columns, source_notes))
    return tables


def format_row_name(study: StudyResults, row: Row) -> str:
    """Return the name of `row`, with the mark that `list_frozen_notes` explains if it applies."""
    return study.get_row_name(row) + (_FROZEN_MARK if row.before_unfreeze else "")


def list_frozen_notes(rows: Sequence[Row]) -> list[str]:
    note = f"{_FROZEN_MARK} A model from before the unfreeze was kept. It says nothing about fine-tuning or DVE."
    return [note] if any(row.before_unfreeze for row in rows) else []


def list_data_notes(study: StudyResults) -> list[str]:
    """Return notes on queries without a match, skipped files and synthetic data."""
    notes = []
    for split, label in SPLIT_LABELS.items():
        if unmatched_count := max((trial.get_value(f"{split}_unmatched") or 0 for trial in study.trials), default=0):
            queries = format_count(int(unmatched_count), f"{label} query", f"{label} queries")
            notes.append(f"{queries} had no match, and no score.")
    if study.data.skipped:
        files = format_count(study.data.skipped, "file")
        notes.append(f"{files} skipped as unusable; `petreid data` says which and why.")
    if study.data.synthetic:
        notes.append(SYNTHETIC_NOTE)
    return notes


def list_missing_trial_notes(study: StudyResults) -> list[str]:
    """Return notes on the trials that the means exclude. Pruned trials are only counted, as a search has many."""
    groups: defaultdict[tuple[str, Row, str], list[Trial]] = defaultdict(list)
    for row in study.rows:
        for trial in row.trials:
            if trial.is_incomplete:
                error = (trial.error or "").strip().rpartition("\n")[2]
                error = error if trial.damaged_paths else error[:_MAX_ERROR_LENGTH]
                groups[trial.status, row, error].append(trial)
    keys = sorted(groups, key=lambda key: key[0])
    notes = [_describe_missing_trials(*key, groups[key]) for key in keys[:_MAX_MISSING_TRIAL_NOTES]]
    omitted_counts = Counter(trial.status for key in keys[_MAX_MISSING_TRIAL_NOTES:] for trial in groups[key])
    for status, count in omitted_counts.items():
        notes.append(f"{format_count(count, f'more {status} trial')}: see results.parquet.")
    if pruned_count := sum(trial.status == "pruned" for trial in study.trials):
        notes.append(f"Pruned, and in no mean: {format_count(pruned_count, 'trial')}.")
    if study.unstarted_count:
        notes.append(f"Missing: {format_count(study.unstarted_count, 'planned trial')} with no record.")
    return notes


def _describe_missing_trials(status: str, row: Row, error: str, trials: list[Trial]) -> str:
    """Return a note such as "Failed: vit, seeds 7 and 42 (out of memory)"."""
    clauses = [row.label]
    for key, noun in (("seed", "seed"), ("split.fold", "fold")):
        if values := sorted({trial.record.settings[key] for trial in trials if key in trial.record.settings}):
            clauses.append(f"{noun}{'s' * (len(values) > 1)} {format_list(values)}")
    return f"{status.capitalize()}: {', '.join(clauses)}" + (f" ({error})" if error else "")


def _build_table(study: StudyResults, title: str, columns: Sequence[str], notes: list[str]) -> Table:
    interval = study.record.spread == "interval"
    header = ["setting", "n", *(format_heading(column.partition("/")[0]) for column in columns)]
    cells = [
        [
            format_row_name(study, row) + row.detail_suffix,
            _format_seed_count(row),
            *(format_spread(row.get_spread(column), column, interval=interval) for column in columns),
        ]
        for row in study.rows
        if not all(trial.status == "pruned" for trial in row.trials)
    ]
    return Table(title, header, cells, notes)


def _format_seed_count(row: Row) -> str:
    done_count, requested_count = len(row.runs), len(row.requested_runs)
    return str(done_count) if done_count == requested_count else f"{done_count}/{requested_count}"


def _list_legend_notes(study: StudyResults) -> list[str]:
    spread = "its 95% t interval" if study.record.spread == "interval" else "sample standard deviation"
    notes = [f"Scores in percent: mean ± {spread} over n seeds."]
    if any("split.fold" in trial.record.settings for trial in study.trials):
        notes.append("A seed's score is its mean over the folds, and counts once they are all done.")
    notes += list_frozen_notes(study.rows)
    if any(row.is_refit for row in study.rows):
        notes.append("A refit trains on the validation animals too, so it enters no selection.")
    return notes
