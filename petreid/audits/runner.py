"""Selects the trials of an output directory to audit, and evaluates those that have no stored results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import pandas as pd

from petreid.analysis.aggregation import Row
from petreid.analysis.loading import StudyResults, load_studies
from petreid.analysis.trials import Trial
from petreid.audits.context import AuditContext
from petreid.errors import InputError, format_suggestion
from petreid.evaluation.scoring import Metrics
from petreid.store.audit_results import AuditName, match_evaluations, read_audit, update_audit
from petreid.store.cache import Cache
from petreid.store.integrity import create_damage_error


class Auditor(Protocol):
    name: AuditName
    detail: str
    """What the results depend on, apart from the trial. Stored results with another `detail` are recomputed."""

    def evaluate_trial(self, context: AuditContext) -> dict[str, Metrics]:
        """Return the trial's metrics by condition, with `REFERENCE` first."""


def select_rows(path: Path, study_name: str | None, trial_id: str | None) -> tuple[StudyResults, list[Row]]:
    """Return the named study, or else the latest that matches, and its rows that have finished trials.

    `trial_id` selects only the row that contains that trial, with all its seeds.
    """
    studies = load_studies(path, study=study_name)
    for study in reversed(studies):
        for trial in study.trials:  # Skipping one would audit other seeds, or another study, than the user expects.
            if trial.damaged_paths and trial_id in (None, trial.record.trial):
                raise create_damage_error(trial.damaged_paths[0])
        rows = [row for row in study.rows if any(trial_id in (None, trial.record.trial) for trial in row.done)]
        if rows:
            return study, rows
    finished_ids = [trial.record.trial for study in studies for row in study.rows for trial in row.done]
    if trial_id and finished_ids:
        raise InputError(f"{path} has no finished trial '{trial_id}'.{format_suggestion(trial_id, finished_ids)}")
    raise InputError(f"{path} has no finished trial to audit.")


def run_audit(
    auditor: Auditor, trials: Sequence[Trial], cache: Cache, on_progress: Callable[[str], None] = lambda message: None
) -> pd.DataFrame:
    """Evaluate the trials that have no stored results, storing after each. Return the results of all `trials`."""
    audited_ids = set(_read_results(auditor, trials)["trial"])
    pending = [trial for trial in trials if trial.record.trial not in audited_ids]
    for number, trial in enumerate(pending, 1):
        record = trial.record
        on_progress(f"Auditing trial {record.trial} ({number} of {len(pending)})")
        metrics_by_condition = auditor.evaluate_trial(AuditContext(trial, cache))
        results = pd.DataFrame(list(metrics_by_condition.values())).assign(
            trial=record.trial,
            scoring=record.scoring,
            cohort=record.data.cohort,
            method=record.settings["method"],
            seed=trial.seed,
            crop=record.settings["crop"],
            condition=list(metrics_by_condition),
            detail=auditor.detail,
        )
        update_audit(trial.directory, auditor.name, results)
    return _read_results(auditor, trials)


def _read_results(auditor: Auditor, trials: Sequence[Trial]) -> pd.DataFrame:
    """Return the stored results of `trials` that match `auditor.detail`, from each trial's output directory."""
    frames = []
    for directory in dict.fromkeys(trial.directory for trial in trials):
        results = read_audit(directory, auditor.name)
        records = [trial.record for trial in trials if trial.directory == directory]
        frames.append(results[(results["detail"] == auditor.detail) & match_evaluations(results, records)])
    return pd.concat(frames)
