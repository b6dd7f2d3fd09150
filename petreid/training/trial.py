"""Runs one trial on a worker: training, checkpoints, saving the model, scoring, and writing the record."""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import torch

from petreid.data.schema import TEST_SPLITS
from petreid.evaluation.scoring import score_trial
from petreid.evaluation.seen_photos import SEEN_PHOTOS_FILE
from petreid.models.serialization import read_weights, save_model
from petreid.store.file_io import write_bytes
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import Epoch, TrialRecord
from petreid.store.trial_directory import Arrays, TrialDirectory
from petreid.training.context import TrialContext
from petreid.training.job import OUT_OF_MEMORY, Job, ResourceAllocation
from petreid.training.method import Method, TrainableMethod
from petreid.training.resource_limits import describe_hardware, is_out_of_memory, limit_resources
from petreid.training.trainer import make_method, train_method
from petreid.training.trial_data import SCORED_SPLITS, get_split_indices, load_seen_photos

_RECORDED_LIBRARIES = ("petreid", "torch", "timm", "numpy", "pillow")


def run_trial(
    job: Job, resources: ResourceAllocation, on_epoch: Callable[[Epoch], None] = lambda epoch: None
) -> TrialRecord:
    """Run what remains of a trial: all of it, the epochs after its checkpoint, or only the scoring.

    An exception in the trial is recorded, not raised. If another process holds the trial, this waits for its result.
    """
    directory = OutputDirectory.open(job.output_directory).get_trial(job.trial)
    with directory.get_lock():
        record = directory.activate_evaluation(job.record, job.scoring)
        if job.is_satisfied_by(record):
            return record
        if directory.checkpoint_path.exists() and "threads" in record.hardware:  # Rounding depends on the thread count.
            resources = resources.model_copy(update={"threads": int(record.hardware["threads"])})
        try:
            with limit_resources(resources):
                _TrialRunner(job, resources, directory, record, on_epoch).run_stages()
        except Exception as error:
            error_type = OUT_OF_MEMORY if is_out_of_memory(error) else type(error).__name__
            record.status, record.error, record.metrics = "failed", f"{error_type}: {error}", {}
            write_bytes(directory.path / "error.txt", traceback.format_exc().encode())
        directory.write_record(record)
        if record.status != "failed":
            directory.checkpoint_path.unlink(missing_ok=True)
            (directory.path / "error.txt").unlink(missing_ok=True)
        return record


class _TrialRunner:
    """Runs one attempt at a trial, and updates its record in place."""

    def __init__(
        self,
        job: Job,
        resources: ResourceAllocation,
        directory: TrialDirectory,
        record: TrialRecord,
        on_epoch: Callable[[Epoch], None],
    ) -> None:
        self.job, self.directory, self.record, self.on_epoch = job, directory, record, on_epoch
        self.start_time = time.perf_counter()
        is_resumed = directory.checkpoint_path.exists()
        self.previous_seconds = (record.seconds or 0) * is_resumed
        self.previous_peak_gb = (record.peak_memory_gb or 0) * is_resumed
        table = OutputDirectory(job.output_directory).read_split(job.record)
        self.context = TrialContext(job.recipe, table, job.cache, resources)
        self.context.cache_seconds = (record.cache_seconds or 0) * is_resumed

    def run_stages(self) -> None:
        method, record, model_path = make_method(self.context), self.record, self.directory.model_path
        is_trained = record.scoring is not None and record.model_kept and self.directory.has_intact_model(record)
        record.status, record.error, record.metrics = "unfinished", None, {}
        if is_trained:
            self.directory.write_record(record)
            method.restore_state(read_weights(model_path), model_path, tuned=record.before_unfreeze is False)
            self._score_embeddings(self._embed_splits(method))
            return
        for evaluation in record.earlier_evaluations.values():
            evaluation.model_kept = False
        record.hardware, record.scoring, record.model_kept = describe_hardware(self.context.resources), None, True
        record.versions = {name: version(name) for name in _RECORDED_LIBRARIES}
        record.revisions = self.job.record.revisions
        self.directory.write_record(record)
        method.fit_closed_form()
        if isinstance(method, TrainableMethod) and not self._train_model(method):
            record.status = "pruned"
        else:
            method.fit_postprocessing()
            with ThreadPoolExecutor(1) as executor:  # Saving waits for the disk, and embedding for the device.
                saving = executor.submit(self._save_model, method.copy_state_dict())
                embeddings = self._embed_splits(method)
            saving.result()
            self._score_embeddings(embeddings)
        self._record_costs()

    def _train_model(self, method: TrainableMethod) -> bool:
        """Train, and restore the best epoch's weights. Return False if the trial was pruned."""
        checkpoint_path = self.directory.checkpoint_path
        return train_method(method, self.job, self.record, checkpoint_path, self._save_progress, self.on_epoch)

    def _save_progress(self) -> None:
        self._record_costs()
        self.directory.write_record(self.record)

    def _save_model(self, weights: dict[str, torch.Tensor]) -> None:
        (self.directory.model_path / SEEN_PHOTOS_FILE).unlink(missing_ok=True)
        save_model(self.directory.model_path, self.job.recipe, weights)
        self.directory.stamp_model(self.record)

    def _embed_splits(self, method: Method) -> Arrays:
        return {split: method.embed_rows(get_split_indices(self.context.table, split)) for split in SCORED_SPLITS}

    def _score_embeddings(self, embeddings: Arrays) -> None:
        table, record, model_path = self.context.table, self.record, self.directory.model_path
        seen_photos = load_seen_photos(model_path, record, table)
        seen_photos.write_to_directory(model_path)
        seen_photos.raise_on_overlap(table[table["split"].isin(TEST_SPLITS)], "score the model on these test photos")
        scores = score_trial(table, embeddings)
        self.directory.write_evaluation(record, self.job.scoring, {"embeddings": embeddings, "scores": scores.arrays})
        record.metrics, record.status = scores.metrics, "done"

    def _record_costs(self) -> None:
        elapsed_seconds = time.perf_counter() - self.start_time
        self.record.seconds = self.previous_seconds + self.context.inherited_seconds + elapsed_seconds
        self.record.cache_seconds = self.context.cache_seconds
        self.record.peak_memory_gb = max(self.previous_peak_gb, self.context.measure_peak_memory_gb())
