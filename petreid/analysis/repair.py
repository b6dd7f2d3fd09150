"""The check of a trial's files as it is loaded, and the recomputation of what needs no model.

That is a damaged `scores` file, and the metrics that version 0.1 did not store or defined differently.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from petreid.evaluation.scoring import Metrics, compute_chance_metrics, compute_source_metrics, score_trial
from petreid.store.integrity import is_damaged, report_damage
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import TrialRecord


def iter_evaluations(directory: OutputDirectory, stored: TrialRecord) -> Iterator[tuple[TrialRecord, list[Path]]]:
    """Yield each evaluation of a trial with current metrics, and its damaged files, which are also reported."""
    for evaluation in stored.list_evaluations():
        record, damaged_paths = evaluation, []
        if record.status == "done":
            mtimes = [stamp.mtime_ns for stamp in record.stamps.values()]
            damaged_paths = directory.find_damaged_files(record)
            has_updated_stamps = mtimes != [stamp.mtime_ns for stamp in record.stamps.values()]
            if damaged_paths or has_updated_stamps or has_pooled_gallery_columns(record.metrics):
                with suppress(OSError):  # The trial may be running, or the directory read-only.
                    record = _repair_evaluation(directory, record)
                damaged_paths = directory.find_damaged_files(record)
            record.metrics = upgrade_metrics(directory, record)
        for path in damaged_paths:
            report_damage(path)
        yield record, damaged_paths


def has_pooled_gallery_columns(columns: Iterable[str]) -> bool:
    """Return whether `columns` has scores per source from version 0.1, which ranked against the pooled gallery."""
    names = " ".join(columns)
    return "/" in names and "_animals/" not in names


def upgrade_metrics(directory: OutputDirectory, record: TrialRecord) -> Metrics:
    """Return the metrics of a finished evaluation as this version defines them, without any that it cannot compute."""
    if "test_animals" in record.metrics and not has_pooled_gallery_columns(record.metrics):
        return record.metrics
    metrics = {name: value for name, value in record.metrics.items() if "/" not in name}
    if not is_damaged(split_path := directory.get_split_path(record.data.split), required=True):
        metrics |= _read_chance_metrics(split_path)
    if has_pooled_gallery_columns(record.metrics) and _can_rescore(directory, record):
        embeddings = directory.get_trial(record.trial).read_arrays("embeddings", record)
        metrics |= compute_source_metrics(directory.read_split(record), embeddings)
    return metrics


def _repair_evaluation(directory: OutputDirectory, record: TrialRecord) -> TrialRecord:
    """Store the recomputed scores and the updated stamps of an evaluation, and return its new record."""
    files = directory.get_trial(record.trial)
    with files.get_lock().acquire(blocking=False):
        stored = files.read_record()
        if stored is None or (repaired := stored.find_evaluation(record.scoring)) is None:
            return record
        original = stored.model_copy(deep=True)
        damaged_paths = files.find_damaged_files(repaired)
        if _can_rescore(directory, repaired):
            if (scores_path := files.get_arrays_path("scores", repaired)) in damaged_paths:
                report_damage(scores_path, "It is recomputed from the embeddings.")
                scores = score_trial(directory.read_split(repaired), files.read_arrays("embeddings", repaired))
                files.write_arrays("scores", scores.arrays, repaired)
            repaired.metrics.update(upgrade_metrics(directory, repaired))
        if stored != original:
            files.write_record(stored)
    return repaired


def _can_rescore(directory: OutputDirectory, record: TrialRecord) -> bool:
    files = directory.get_trial(record.trial)
    damaged_paths = files.find_damaged_files(record, required=True)
    has_split = not is_damaged(directory.get_split_path(record.data.split), required=True)
    return has_split and files.get_arrays_path("embeddings", record) not in damaged_paths


@lru_cache(maxsize=64)
def _read_chance_metrics(split_path: Path) -> Metrics:
    import pandas as pd  # Slow to import, and only the records of version 0.1 need it.

    return compute_chance_metrics(pd.read_parquet(split_path))
