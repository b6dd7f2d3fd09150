"""Runs a plan's detectors once, before the workers would compete to run them, and within the GPU's budget."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pandas as pd

from petreid.console import print_message
from petreid.cropping.cropper import Cropper
from petreid.errors import InputError
from petreid.sweep.executors.base import POLL_SECONDS, build_worker_environment
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.planner import PlannedTrial
from petreid.sweep.resources import Device, ResourceAllocator
from petreid.training.job import Job, ResourceAllocation

_MIN_DETECTOR_GB = 4.5
"""The memory to wait for if another command uses the GPU. SAM ViT-B, the largest default model, fits in it."""

type _Inputs = list[tuple[Job, pd.DataFrame]]


def prepare_detections(trials: Sequence[PlannedTrial], allocator: ResourceAllocator, *, in_process: bool) -> None:
    """Fill the detection cache. Unless the trials run `in_process`, a GPU is used from a temporary process."""
    distinct = {(trial.job.recipe.framing, trial.job.record.data.cohort): trial for trial in trials}.values()
    inputs = [(trial.job, trial.table) for trial in distinct if trial.job.recipe.settings.crop != "none"]
    if not inputs or not allocator.has_gpus:
        _run_detectors(inputs)
        return
    device = max(allocator.devices, key=lambda device: (bool(device.packing.worker_count), device.budget_gb))
    with _reserve_memory(device) as memory_gb:
        resources = allocator.allocate_gpu(device, memory_gb - CUDA_CONTEXT_GB)
        if in_process:
            _run_detectors_on_gpu(inputs, resources)
            return
        from joblib.externals.loky import ProcessPoolExecutor

        pool = ProcessPoolExecutor(max_workers=1, env=build_worker_environment(device))
        try:
            pool.submit(_run_detectors_on_gpu, inputs, resources).result()
        finally:
            pool.shutdown(kill_workers=True)


@contextmanager
def _reserve_memory(device: Device) -> Iterator[float]:
    """Reserve all the available memory of `device`, waiting for `_MIN_DETECTOR_GB` of it."""
    reservation, min_gb, has_waited = device.reservation, min(device.budget_gb, _MIN_DETECTOR_GB), False
    assert reservation is not None
    try:
        while True:
            with reservation.lock():
                if (memory_gb := min(device.budget_gb, reservation.available_gb)) >= min_gb:
                    reservation.update_claim(memory_gb)
                    break
                reservation.update_claim(0, min_gb)
            if not has_waited:
                print_message("  Another petreid command is using the GPU: the detector waits for its turn.")
            has_waited = True
            time.sleep(POLL_SECONDS)
        yield memory_gb
    finally:
        reservation.release_claim()


def _run_detectors(inputs: _Inputs) -> None:
    for job, table in inputs:
        Cropper.from_recipe(job.recipe, job.cache).prepare_detections(table)


def _run_detectors_on_gpu(inputs: _Inputs, resources: ResourceAllocation) -> None:
    from petreid.training.resource_limits import is_out_of_memory, limit_resources

    try:
        with limit_resources(resources):
            _run_detectors(inputs)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"The detector does not fit in {resources.gpu_gb + CUDA_CONTEXT_GB:.1f} GB of GPU memory. Raise "
            "--gpu-memory, or choose a smaller detector.model or detector.segmenter."
        ) from None
