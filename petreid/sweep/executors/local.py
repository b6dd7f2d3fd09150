"""The executors for this machine: sequentially in this process, or concurrently on a private Ray."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from petreid.config.hardware import Machine, detect_hardware
from petreid.sweep.executors import ray_compat
from petreid.sweep.executors.base import POLL_SECONDS, Executor, get_allocator_environment
from petreid.sweep.executors.messages import TuneOptions
from petreid.sweep.executors.pool import WorkerPoolExecutor, compute_ray_fraction, list_worker_modules
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.resources import Device
from petreid.sweep.scheduler import TrialScheduler, Worker

_WORKER_CPU_FRACTION = 0.001
"""A private Ray's CPU count is only the number of processes that it prestarts. The allocator divides the real CPUs."""


class InProcessExecutor(Executor):
    description = "without Ray"
    is_sequential = True

    def __init__(self) -> None:
        super().__init__()
        machine = _detect_and_configure_hardware()
        has_slices = any(gpu.uuid.startswith("MIG-") for gpu in machine.gpus)
        self.machines = [replace(machine, gpus=machine.gpus[:1]) if has_slices else machine]  # CUDA sees one slice.
        self._workers: dict[Device, Worker] = {}

    def start_workers(self, worker_counts: Mapping[Device, int], cpus_per_worker: int) -> None:
        for device in worker_counts:
            self._workers.setdefault(device, Worker(device, is_ready=True))

    def run_trials(self, scheduler: TrialScheduler) -> None:
        from petreid.training.resource_limits import release_gpu_memory, require_gpu
        from petreid.training.trial import run_trial

        while not scheduler.is_finished():
            started, obstructing = scheduler.assign_workers(list(self._workers.values()))
            for worker in obstructing:  # This process cannot free its context, but must not block the other command.
                worker.idle_gb = 0
            for worker in started:
                attempt = worker.attempt
                assert attempt is not None
                if attempt.resources.gpu:
                    require_gpu(attempt.resources)
                    worker.idle_gb = CUDA_CONTEXT_GB
                start_time = time.perf_counter()
                record = run_trial(attempt.trial.job, attempt.resources, partial(scheduler.report_epoch, attempt))
                if attempt.resources.gpu and record.status == "failed":  # Its traceback held its tensors until now.
                    release_gpu_memory(attempt.resources)
                scheduler.finish_attempt(worker, seconds=time.perf_counter() - start_time)
            if not started:
                time.sleep(POLL_SECONDS)


class LocalRayExecutor(WorkerPoolExecutor):
    """Runs trials concurrently on a private Ray, which starts with the first worker."""

    description = "on a private Ray"

    def __init__(self) -> None:
        super().__init__()
        self.machines = [_detect_and_configure_hardware()]

    def _build_tune_options(self, temp_directory: str) -> TuneOptions:
        gpu_uuids = [gpu.uuid for gpu in self.machines[0].gpus]
        # With several GPUs, a worker must select its own before any import that could initialize CUDA.
        modules = ["torch"] if len(gpu_uuids) > 1 else list_worker_modules(next(iter(self._worker_counts)))
        return TuneOptions(
            temp_directory=temp_directory,
            trainable=self.trainable,
            address=None,
            prestarted_count=sum(self._worker_counts.values()),
            gpu_uuids=gpu_uuids,
            preloaded_modules=[self.trainable.partition(":")[0], *modules],
        )

    def _get_worker_placement(self, device: Device) -> tuple[dict[str, float], str | None]:
        gpu_fraction = compute_ray_fraction(1, device.max_worker_count) if device.gpu else 0
        return {"CPU": _WORKER_CPU_FRACTION, "GPU": gpu_fraction}, None


@contextmanager
def start_local_ray(machine: Machine) -> Iterator[None]:
    """Connect this process to a new private Ray with the resources of `machine`."""
    with (
        ray_compat.create_short_temp_directory() as temp_directory,
        ray_compat.start_private_ray(temp_directory, machine.cpus, len(machine.gpus)),
    ):
        yield


def _detect_and_configure_hardware() -> Machine:
    """Detect the hardware, and configure the CUDA allocator of this process and its children."""
    machine = detect_hardware()
    if any(gpu.is_nvidia for gpu in machine.gpus):
        os.environ.update(get_allocator_environment())
    return machine
