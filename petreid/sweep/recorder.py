"""The driver's access to the output directory: find the pending trials, register a study, and write the results."""

import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import pandas as pd

from petreid.analysis.results import write_results
from petreid.config.hardware import GB
from petreid.config.overrides import drop_replicate_keys
from petreid.data.reservations import save_reservations
from petreid.errors import InputError
from petreid.store.file_io import write_bytes
from petreid.store.integrity import report_damage
from petreid.store.locks import is_lock_held, lock_directory
from petreid.store.output_directory import MARKER_FILE, OutputDirectory
from petreid.store.records import StudyRecord, TrialRecord
from petreid.sweep.costs import estimate_output_bytes
from petreid.sweep.options import find_nearest_existing_path
from petreid.sweep.planner import PlannedTrial


class StudyRecorder(ExitStack):
    """Writes nothing until `directory` is first used. From then on, `results.parquet` is up to date on any exit."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._has_written_results = False
        self._cohorts: set[str] = set()
        self._split_names: set[str] = set()
        if (path / MARKER_FILE).exists():
            OutputDirectory.open(path)  # Rejects an unsupported format before any work.

    @cached_property
    def directory(self) -> OutputDirectory:
        """The output directory, created if necessary, and locked until exit."""
        directory = OutputDirectory.create(self._path)
        self.enter_context(lock_directory(directory.path))
        self.callback(lambda: self._has_written_results or write_results(directory))
        return directory

    def read_record(self, trial: PlannedTrial) -> TrialRecord | None:
        """Return the trial's evaluation on its planned test set if there is one, and otherwise its latest record.

        An evaluation with a damaged or missing file is reported, and returned as unfinished.
        """
        files = OutputDirectory(self._path).get_trial(trial.job.trial)
        stored = files.read_record()
        if stored is None or (record := stored.find_evaluation(trial.job.scoring)) is None:
            return stored
        if damaged_paths := files.find_damaged_files(record, required=True):
            for path in damaged_paths:
                report_damage(path)
            record.status, record.metrics = "unfinished", {}
        return record

    def find_damaged_trials(self, finished: Iterable[PlannedTrial]) -> list[PlannedTrial]:
        """Return those of the trials that were once `finished` whose record or files are no longer intact."""
        return [trial for trial in finished if not (record := self.read_record(trial)) or record.status == "unfinished"]

    def find_pending_trials(self, plan: Iterable[PlannedTrial]) -> list[PlannedTrial]:
        return [trial for trial in plan if not trial.job.is_satisfied_by(self.read_record(trial))]

    def count_saved_models(self, plan: Iterable[PlannedTrial]) -> int:
        records = map(self.read_record, plan)
        return sum(record is not None and record.status == "done" and record.model_kept for record in records)

    def build_status_table(self, plan: Sequence[PlannedTrial]) -> pd.DataFrame:
        """Return one row per trial, with its id, status and settings."""
        pending_ids = {trial.job.trial for trial in self.find_pending_trials(plan)}
        return pd.DataFrame(
            {"trial": trial.job.trial, "status": "unfinished" if trial.job.trial in pending_ids else "done"}
            | trial.job.record.settings
            for trial in plan
        )

    def check_disk_space(self, pending: Sequence[PlannedTrial]) -> None:
        required_bytes = estimate_output_bytes(pending, concurrency=1)
        free_bytes = shutil.disk_usage(find_nearest_existing_path(self._path)).free
        if required_bytes > free_bytes:
            raise InputError(
                f"The trials need {required_bytes / GB:.1f} GB, but --out {self._path} has {free_bytes / GB:.1f} GB "
                "free. Free some disk space, or choose another --out."
            )

    def register_study(
        self, name: str, plan: Sequence[PlannedTrial], base: PlannedTrial, **fields: object
    ) -> StudyRecord:
        """Record the study and its trials, so that every table lists the pending ones too.

        `fields` are optional fields of `StudyRecord`. The result includes the trials of the study's earlier runs.
        """
        for trial in plan:
            self._register_trial(trial)
        required_fields = {
            "name": name,
            "cohort": base.job.record.data.cohort,
            "base": drop_replicate_keys(base.job.record.settings),
            "trials": [trial.job.trial for trial in plan],
            "updated": time.time(),
        }
        return self.directory.add_study(StudyRecord.model_validate(required_fields | fields))

    def record_timings(self, study: StudyRecord, timings: Mapping[str, float]) -> StudyRecord:
        """Store the duration in seconds of each phase of this run of `study`, and return the updated record."""
        return self.directory.add_study(study.model_copy(update={"timings": dict(timings)}))

    def collect_results(self, trial_ids: Sequence[str]) -> pd.DataFrame:
        """Write `results.parquet`, and return one row for each of `trial_ids`: on this run's test set if possible."""
        results = write_results(self.directory)
        self._has_written_results = True
        rows = results[results["trial"].isin(trial_ids)]
        rows = rows.sort_values("cohort", key=lambda cohorts: cohorts.isin(self._cohorts), kind="stable")
        return rows.drop_duplicates("trial", keep="last").sort_index().reset_index(drop=True)

    def _register_trial(self, trial: PlannedTrial) -> None:
        job = trial.job
        self._cohorts.add(job.record.data.cohort)
        if job.record.data.split not in self._split_names:
            self._write_split(trial)
        trial_directory = self.directory.get_trial(job.trial)
        if not is_lock_held(trial_directory.get_lock()):  # Otherwise another command is running this trial.
            with trial_directory.get_lock():
                trial_directory.activate_evaluation(job.record, job.scoring)

    def _write_split(self, trial: PlannedTrial) -> None:
        path = self.directory.get_split_path(trial.job.record.data.split)
        if not path.exists() or path.read_bytes() != trial.split.parquet:
            if path.exists():
                report_damage(path)
            write_bytes(path, trial.split.parquet)
        save_reservations(trial.table)
        self._split_names.add(path.stem)
