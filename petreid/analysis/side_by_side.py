"""The scores of the same models on several test sets, side by side."""

from collections import defaultdict
from collections.abc import Sequence

from petreid.analysis.aggregation import Row
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import format_heading, format_spread
from petreid.analysis.population import format_population, get_population
from petreid.analysis.trials import Trial
from petreid.formatting import SYNTHETIC_NOTE
from petreid.rendering.tables import Table

_COLUMNS = ("test_map", "test_rank1")


def build_test_set_tables(studies: Sequence[StudyResults], other_trials: Sequence[Trial] = ()) -> list[Table]:
    """Return a table for each study whose trials were also scored on another test set, in `studies` or `other_trials`.

    A study gets none if a later study's table has all its trials.
    """
    trials_by_cohort: defaultdict[str, dict[str, Trial]] = defaultdict(dict)
    for trial in (*other_trials, *(trial for study in studies for trial in study.trials)):
        if trial.done:
            trials_by_cohort[trial.record.data.cohort][trial.record.trial] = trial
    tables: list[Table] = []
    shown_ids: set[str] = set()
    for study in reversed(studies):
        trial_ids = [trial.record.trial for trial in study.trials if trial.done]
        test_sets = [
            StudyResults(study.record, shared_trials)
            for trials in trials_by_cohort.values()
            if (shared_trials := [trials[trial_id] for trial_id in trial_ids if trial_id in trials])
        ]
        if len(test_sets) > 1 and not shown_ids.issuperset(trial_ids):
            shown_ids.update(trial_ids)
            tables.insert(0, _build_table(study, test_sets))
    return tables


def _build_table(study: StudyResults, test_sets: list[StudyResults]) -> Table:
    """Return one line per row and test set, so that the table fits a terminal with any number of test sets."""
    names = _name_test_sets(test_sets)
    rows_by_trial = [{trial.record.trial: row for row in other.rows for trial in row.done} for other in test_sets]
    cells = []
    for row in study.rows:
        for name, rows in zip(names, rows_by_trial, strict=True):
            if scored := next((rows[trial.record.trial] for trial in row.done if trial.record.trial in rows), None):
                cells.append([study.get_row_name(row), name, *_format_scores(study, scored)])
    notes = [
        f"{name}: {format_population(population)}"
        for name, other in zip(names, test_sets, strict=True)
        if (population := get_population(other, "test"))
    ]
    notes += [SYNTHETIC_NOTE] * any(other.data.synthetic for other in test_sets)
    header = ["setting", "test set", "n", *map(format_heading, _COLUMNS)]
    return Table(f"{study.record.name}: the same models on {len(names)} test sets", header, cells, notes, (0, 1))


def _format_scores(study: StudyResults, row: Row) -> list[str]:
    interval = study.record.spread == "interval"
    return [
        str(len(row.runs)),
        *(format_spread(row.get_spread(column), column, interval=interval) for column in _COLUMNS),
    ]


def _name_test_sets(test_sets: list[StudyResults]) -> list[str]:
    """Name each by the sources that not all have, and by its cohort if that is ambiguous."""
    sources = [study.data.name.split(" + ") for study in test_sets]
    shared_sources = set(sources[0]).intersection(*sources)
    names = [" + ".join([name for name in names if name not in shared_sources] or names) for names in sources]
    pairs = zip(names, test_sets, strict=True)
    return [f"{name}, cohort {study.data.cohort[:6]}" if names.count(name) > 1 else name for name, study in pairs]
