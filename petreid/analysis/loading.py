"""The loading of output directories, with their trials grouped into studies."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from petreid.analysis.aggregation import Row
from petreid.analysis.labels import find_varied_keys, format_setting_value, make_row_labels, make_unique, shorten_labels
from petreid.analysis.metrics import DEFAULT_COLUMNS
from petreid.analysis.repair import has_pooled_gallery_columns
from petreid.analysis.trials import Trial, read_trials
from petreid.config.overrides import drop_replicate_keys
from petreid.config.registry import REFERENCES
from petreid.errors import InputError, format_suggestion
from petreid.formatting import format_data_name, format_list
from petreid.hashing import compute_hash
from petreid.store.file_io import read_versioned
from petreid.store.integrity import is_damaged
from petreid.store.output_directory import MARKER_FILE, OutputDirectory
from petreid.store.records import DataRecord, StudyRecord

COLLECTION_FILE = "collected.json"

_ORPHAN_STUDY_NAME = "other trials"
_PRESET_KEYS = ("method", "backbone", "image_size", "train.epochs")
"""The settings that best distinguish presets."""


class Collection(BaseModel):
    """The content of `COLLECTION_FILE`, which marks a directory as written by `petreid collect`."""

    format: int = 1
    sources: list[str] = []
    """The output directories that were collected, relative to the directory of this file."""


@dataclass(frozen=True, eq=False)
class StudyResults:
    """The trials of a study that have the same data, split and recipe version, and are therefore comparable."""

    record: StudyRecord
    trials: list[Trial]
    """In the order in which the study requested them."""
    unstarted_count: int = 0
    """The number of requested trials that have no record."""
    qualifier: str = ""
    """The text that distinguishes this study from others with the same study name and data name."""

    @property
    def data(self) -> DataRecord:
        return self.trials[0].record.data

    @property
    def recipe_version(self) -> int:
        return self.trials[0].record.recipe

    @property
    def title(self) -> str:
        data_name = format_data_name(self.data.name, self.data.synthetic)
        return f"{self.record.name} on {data_name}" + (f", {self.qualifier}" if self.qualifier else "")

    @cached_property
    def rows(self) -> list[Row]:
        """The untrained baselines, the base, and then the other rows sorted by the values of their settings."""
        groups: defaultdict[str, list[Trial]] = defaultdict(list)
        for trial in self.trials:
            record = trial.record
            key = json.dumps([drop_replicate_keys(record.settings), record.weights, record.code], sort_keys=True)
            groups[key].append(trial)
        settings = [drop_replicate_keys(trials[0].record.settings) for trials in groups.values()]
        full_labels = make_row_labels(settings, self.record.base, REFERENCES)
        labels = shorten_labels(full_labels, settings)
        rows = [
            Row(label, row_settings, trials, detail="" if label == full_label else full_label)
            for label, full_label, row_settings, trials in zip(
                labels, full_labels, settings, groups.values(), strict=True
            )
        ]
        keys = sorted(find_varied_keys(settings), key=lambda key: key != "method")

        def get_sort_key(row: Row) -> list[object]:
            values = (_to_sortable(row.settings.get(key)) for key in keys)
            return [] if row.is_baseline else [row.settings != self.record.base, *values]

        return sorted(rows, key=get_sort_key)

    @cached_property
    def base(self) -> Row | None:
        """The row that the others are compared with, if it was run."""
        return next((row for row in reversed(self.rows) if row.settings == self.record.base), None)

    @property
    def baselines(self) -> list[Row]:
        return [row for row in self.rows if row.is_baseline]

    @property
    def candidates(self) -> list[Row]:
        """The rows that are eligible for selection. A refit is not, because it trained on the validation animals."""
        return [row for row in self.rows if row.runs and not row.is_refit]

    @cached_property
    def varied_keys(self) -> list[str]:
        """The settings that differ between the rows, excluding the baselines."""
        return find_varied_keys(row.settings for row in self.rows if not row.is_baseline)

    @cached_property
    def columns(self) -> list[str]:
        """The scores for which at least one finished trial has a value."""
        scores = (item for trial in self.trials if trial.done for item in trial.record.metrics.items())
        return list(dict.fromkeys(column for column, value in scores if value is not None))

    @property
    def default_columns(self) -> Sequence[str]:
        """The scores that the summary table shows without `--columns`."""
        return self.record.columns or DEFAULT_COLUMNS

    def is_reference(self, row: Row) -> bool:
        """Return whether `row` is the base or an untrained baseline."""
        return row is self.base or row.is_baseline

    def get_row_name(self, row: Row) -> str:
        return f"{row.label} (base)" if row is self.base else row.label


def load_studies(
    *paths: str | Path, study: str | None = None, together: bool = False, curves: bool = True
) -> list[StudyResults]:
    """Load the results in output directories, grouped by study.

    Trials with different data, splits or recipe versions are never in the same group.

    Args:
        *paths: Output directories, or directories that `petreid collect` wrote.
        study: If given, load only the studies with this name.
        together: Whether to merge all studies with the same data and split. The base is that of the latest.
        curves: Whether to keep the per-epoch records. Loading is faster without them.

    Returns:
        The studies, the latest last.

    Raises:
        InputError: If a path is not an output directory, if `study` is unknown, or if there are no trials.

    Example:
        >>> study = load_studies("runs", study="dve_grid")[-1]
    """
    directories = open_directories(paths)
    trials = read_trials(directories, curves=curves)
    for directory in directories:
        repair_results(directory)
    records = [record for directory in directories for record in directory.read_studies()]
    records = _merge_studies(records, together=False)
    records = [*_group_orphan_trials(trials, records), *records]
    if study is not None:
        names = {record.name for record in records}
        if study not in names:
            raise InputError(f"--study '{study}' is not the name of a study.{format_suggestion(study, names)}")
        records = [record for record in records if record.name == study]
    if together:
        records = _merge_studies(records, together=True)
    studies = [results for record in records for results in build_study_results(record, trials)]
    if not studies:
        raise InputError(f"There are no trials in {format_list(directory.path for directory in directories)} yet.")
    return _disambiguate_titles(studies)


def open_directories(paths: Iterable[str | Path]) -> list[OutputDirectory]:
    """Open each output directory once. A directory that `petreid collect` wrote resolves to its sources."""
    directories = []
    for path in (Path(path).expanduser() for path in paths):
        if (path / COLLECTION_FILE).is_file() and not (path / MARKER_FILE).exists():
            sources = read_versioned(Collection, path / COLLECTION_FILE, Collection().format).sources
            directories += [OutputDirectory.open((path / source).resolve()) for source in sources]
        else:
            directories.append(OutputDirectory.open(path))
    return list(dict.fromkeys(directories))


def repair_results(directory: OutputDirectory) -> None:
    """Rebuild `results.parquet` if it is damaged, or has the scores per source of version 0.1."""
    if (path := directory.results_path).exists():
        from pyarrow import parquet  # Slow to import, as is pandas, which `results` needs.

        if is_damaged(path) or has_pooled_gallery_columns(parquet.read_schema(path).names):
            from petreid.analysis.results import write_results

            with suppress(OSError):  # The directory may be read-only.
                write_results(directory)


def build_study_results(study: StudyRecord, trials: Sequence[Trial]) -> list[StudyResults]:
    """Select the `trials` of `study` and its cohort. Return one result per recipe version, the newest last."""
    trials_by_id = {trial.record.trial: trial for trial in trials if trial.record.data.cohort == study.cohort}
    trials_by_version: defaultdict[int, list[Trial]] = defaultdict(list)
    for trial_id in study.trials:
        if trial := trials_by_id.get(trial_id):
            trials_by_version[trial.record.recipe].append(trial)
    unstarted_count = len(set(study.trials) - {trial.record.trial for trial in trials})
    return [
        StudyResults(study, trials_by_version[version], unstarted_count if version == max(trials_by_version) else 0)
        for version in sorted(trials_by_version)
    ]


def _to_sortable(value: object) -> tuple[int, float | str]:
    """Order setting values: None (the setting has no effect), then numbers, then strings."""
    return (1, value) if isinstance(value, int | float) else (0 if value is None else 2, str(value))


def _merge_studies(records: Iterable[StudyRecord], *, together: bool) -> list[StudyRecord]:
    """Merge the records of one study from several directories or, with `together`, all records of a cohort."""
    groups: defaultdict[str, list[StudyRecord]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.updated):
        groups[record.cohort if together else compute_hash(record.name, record.cohort, record.base)].append(record)
    merged = []
    for group in groups.values():
        latest = group[-1]
        name = " + ".join(dict.fromkeys(record.name for record in group))
        trial_ids = list(dict.fromkeys(trial_id for record in group for trial_id in record.trials))
        search = latest.search if name == latest.name else {}
        merged.append(latest.model_copy(update={"name": name, "trials": trial_ids, "search": search}))
    return sorted(merged, key=lambda record: record.updated)


def _group_orphan_trials(trials: Sequence[Trial], studies: Sequence[StudyRecord]) -> list[StudyRecord]:
    """Create a study without a base for each cohort's trials that no study lists, so that every trial is reported."""
    listed_trials = {(trial_id, study.cohort) for study in studies for trial_id in study.trials}
    ids_by_cohort: defaultdict[str, list[str]] = defaultdict(list)
    for record in (trial.record for trial in trials):
        if (record.trial, record.data.cohort) not in listed_trials:
            ids_by_cohort[record.data.cohort].append(record.trial)
    return [
        StudyRecord(name=_ORPHAN_STUDY_NAME, cohort=cohort, base={}, trials=trial_ids, updated=0)
        for cohort, trial_ids in ids_by_cohort.items()
    ]


def _disambiguate_titles(studies: list[StudyResults]) -> list[StudyResults]:
    studies_by_title: defaultdict[str, list[StudyResults]] = defaultdict(list)
    for study in studies:
        studies_by_title[study.title].append(study)
    qualifiers: dict[StudyResults, str] = {}
    for group in studies_by_title.values():
        qualifiers.update(zip(group, make_unique([_format_qualifier(study, group) for study in group]), strict=True))
    return [replace(study, qualifier=qualifiers[study]) for study in studies]


def _format_qualifier(study: StudyResults, group: list[StudyResults]) -> str:
    """Describe how `study` differs from the other studies in `group`, which have the same title."""
    base = study.record.base
    keys = [key for key in find_varied_keys(other.record.base for other in group) if key in base]
    keys.sort(key=lambda key: key not in _PRESET_KEYS)
    differences = [f"{key}={format_setting_value(base[key])}" for key in keys[:2]]
    if len({other.data.cohort for other in group}) > 1:
        differences.append(f"cohort {study.data.cohort[:6]}")
    if len({other.recipe_version for other in group}) > 1:
        differences.append(f"recipe version {study.recipe_version}")
    return ", ".join(differences)
