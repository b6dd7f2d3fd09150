"""Decides which trial each idle worker runs next, and whether a failed attempt is retried."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from petreid.store.output_directory import OutputDirectory
from petreid.store.records import Epoch, TrialRecord
from petreid.sweep.callbacks import TrialCallback
from petreid.sweep.costs import estimate_trial_flops
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.planner import PlannedTrial
from petreid.sweep.resources import Device, ResourceAllocator
from petreid.sweep.timing import SweepTimer
from petreid.training.job import OUT_OF_MEMORY, ResourceAllocation
from petreid.training.prefix import compute_prefix_key

MAX_CRASH_RETRIES = 3
_FASTER_GPU_FACTOR = 1.5


@dataclass(frozen=True)
class TrialAttempt:
    trial: PlannedTrial
    resources: ResourceAllocation


@dataclass(eq=False)
class Worker:
    """A process that runs one attempt at a time on `device`. The executor owns it, so it outlives a scheduler."""

    device: Device
    is_ready: bool = False
    """False while the process starts or stops."""
    attempt: TrialAttempt | None = None
    idle_gb: float = 0
    """The GPU memory that it holds between attempts, including its context. It has none before its first attempt."""

    @property
    def reserved_gb(self) -> float:
        return self.attempt.resources.gpu_gb + CUDA_CONTEXT_GB if self.attempt else self.idle_gb


def sort_trials(plan: Iterable[PlannedTrial]) -> list[PlannedTrial]:
    """Put the untrained methods first, then the longest trials, so that no long trial runs alone at the end.

    The first trial with each prefix precedes all that can branch from one, which then find it in the cache.
    """
    ordered = sorted(plan, key=lambda trial: (trial.job.recipe.method.trains, -_count_flops(trial)))
    seen_prefixes, leaders, followers = set(), [], []
    for trial in ordered:
        prefix = (compute_prefix_key(trial.job.recipe) or trial.job.trial, trial.job.data_key)
        if prefix in seen_prefixes:
            followers.append(trial)
        else:
            leaders.append(trial)
        seen_prefixes.add(prefix)
    return leaders + followers


class TrialScheduler:
    """A queue of trials. An executor calls `assign_workers` after each event, until `is_finished`.

    If `trials` is an iterator, it is consumed lazily, so a search can choose each trial from the earlier results.
    """

    def __init__(
        self,
        trials: Iterable[PlannedTrial],
        directory: OutputDirectory,
        allocator: ResourceAllocator,
        callback: TrialCallback,
        timer: SweepTimer,
    ) -> None:
        self._directory, self._allocator, self._callback, self._timer = directory, allocator, callback, timer
        self._queue = list(trials) if isinstance(trials, Sequence) else []
        self._future_trials = iter(() if isinstance(trials, Sequence) else trials)
        self._crash_counts: Counter[str] = Counter()
        self._has_reported_wait = False
        self._running_count = 0
        self._remaining_flops = sum(map(_count_flops, allocator.planned_trials))

    def is_finished(self) -> bool:
        return not self._running_count and not self._fill_queue()

    def assign_workers(self, workers: Sequence[Worker]) -> tuple[list[Worker], list[Worker]]:
        """Return the workers that were given an `attempt`, and the idle ones to restart, to free their GPU memory."""
        started = []
        while any(map(_is_idle, workers)) and self._fill_queue() and (worker := self._start_attempt(workers)):
            started.append(worker)
        gpus = [device for device in self._allocator.devices if device.gpu]
        return started, [worker for device in gpus for worker in self._find_obstructing_workers(device, workers)]

    def report_epoch(self, attempt: TrialAttempt, epoch: Epoch) -> None:
        self._callback.on_epoch_end(attempt.trial, epoch)

    def finish_attempt(self, worker: Worker, *, seconds: float = 0, worker_error: str | None = None) -> None:
        """End the trial, or queue a retry that resumes from its checkpoint. `worker_error` says why a worker died."""
        attempt = self._take_attempt(worker)
        trial, job = attempt.trial, attempt.trial.job
        self._timer.record_attempt(seconds)
        record = self._directory.get_trial(job.trial).read_record() or job.record
        is_out_of_memory = record.status == "failed" and (record.error or "").startswith(OUT_OF_MEMORY)
        if worker_error and not job.is_satisfied_by(record):
            self._crash_counts[job.trial] += 1
            if self._crash_counts[job.trial] <= MAX_CRASH_RETRIES:
                self._enqueue_retry(trial, "lost its worker")
            else:
                self._fail_trial(trial, worker_error)
        elif is_out_of_memory and self._allocator.correct_estimate(trial, attempt.resources):
            self._enqueue_retry(trial, "ran out of GPU memory")
        else:
            self._end_trial(trial, record)

    def disable_device(self, worker: Worker, reason: str) -> None:
        """Continue without the device of `worker`, and queue its attempt again.

        Raises:
            InputError: With `reason`, if no other device can run a trial.
        """
        device = worker.device
        if worker.attempt:
            self._queue.insert(0, self._take_attempt(worker).trial)
        if not device.is_disabled:
            self._allocator.disable_device(device, reason)
            self._callback.on_device_notice(
                f"Continuing without {device.gpu.name if device.gpu else 'a node'}: {reason}"
            )

    def _fill_queue(self) -> bool:
        """Return whether a trial is queued. One that no device can run, such as a point of a search, fails."""
        while True:
            if not self._queue and (trial := next(self._future_trials, None)):
                self._queue.append(trial)
            if not self._queue:
                return False
            trial = self._queue[0]
            if any(self._allocator.allocate_resources(trial, device) for device in self._allocator.active_devices):
                return True
            self._fail_trial(self._queue.pop(0), self._allocator.describe_oversized_trial(trial))

    def _start_attempt(self, workers: Sequence[Worker]) -> Worker | None:
        """Give the first trial that fits to an idle worker of the least busy device, and return that worker."""
        busy_counts = Counter(worker.device for worker in workers if worker.attempt)
        for device in sorted(self._allocator.active_devices, key=busy_counts.__getitem__):
            idle_workers = [worker for worker in workers if worker.device is device and _is_idle(worker)]
            if not idle_workers or busy_counts[device] >= device.packing.worker_count:
                continue
            worker = max(idle_workers, key=lambda worker: worker.idle_gb)  # One that has a context is warm.
            with _lock_reservation(device):
                available_gb = device.reservation.available_gb if device.reservation else device.budget_gb
                others_gb = _sum_reserved_gb(device, workers) - worker.reserved_gb
                free_gb = min(device.budget_gb, available_gb) - others_gb - CUDA_CONTEXT_GB
                for index, trial in self._iter_candidates(device):
                    if resources := self._allocator.allocate_resources(trial, device, free_gb):
                        worker.attempt = TrialAttempt(self._queue.pop(index), resources)
                        self._running_count += 1
                        if device.reservation:
                            device.reservation.update_claim(_sum_reserved_gb(device, workers))
                        self._callback.on_trial_start(trial, resources)
                        return worker
        return None

    def _iter_candidates(self, device: Device) -> Iterator[tuple[int, PlannedTrial]]:
        """Enumerate the queue, without the trials that would outlast all the remaining work on much faster GPUs."""
        flop_rate = device.gpu.flop_rate if device.gpu else math.inf
        faster_rates = {
            other: other.gpu.flop_rate
            for other in self._allocator.active_devices
            if other.gpu and other.gpu.flop_rate > _FASTER_GPU_FACTOR * flop_rate
        }
        for index, trial in enumerate(self._queue):
            faster_rate = sum(rate for gpu, rate in faster_rates.items() if self._allocator.select_variant(trial, gpu))
            if not faster_rate or _count_flops(trial) / flop_rate <= self._remaining_flops / faster_rate:
                yield index, trial

    def _find_obstructing_workers(self, device: Device, workers: Sequence[Worker]) -> list[Worker]:
        """Update the claim on the GPU `device`. Return the idle workers whose memory a waiting trial needs."""
        device_workers = [worker for worker in workers if worker.device is device]
        reserved_gb, requested_gb = _sum_reserved_gb(device, workers), 0.0
        is_idle = not any(worker.attempt for worker in device_workers)
        holders = sorted((worker for worker in device_workers if worker.is_ready and worker.idle_gb), key=_get_idle_gb)
        obstructing = []
        if is_idle and any(map(_is_idle, device_workers)) and device.packing.worker_count:
            variants = (self._allocator.select_variant(trial, device) for _, trial in self._iter_candidates(device))
            if variant := next(filter(None, variants), None):
                others_gb = sum(map(_get_idle_gb, holders[:-1]))
                if variant.memory_gb + CUDA_CONTEXT_GB + others_gb > device.budget_gb + 1e-9:
                    obstructing, others_gb = holders[:-1], 0
                requested_gb = max(reserved_gb, variant.memory_gb + CUDA_CONTEXT_GB + others_gb)
        if device.reservation:
            with device.reservation.lock():
                device.reservation.update_claim(reserved_gb, requested_gb)
                if is_idle and device.reservation.blocks_earlier_request:
                    obstructing = holders
                if requested_gb > max(0, device.reservation.available_gb) + 1e-9 and not self._has_reported_wait:
                    self._has_reported_wait = True
                    self._callback.on_device_notice("Another petreid command is using the GPU: the trials take turns.")
        return obstructing

    def _take_attempt(self, worker: Worker) -> TrialAttempt:
        attempt, worker.attempt = worker.attempt, None
        assert attempt is not None
        self._running_count -= 1
        return attempt

    def _enqueue_retry(self, trial: PlannedTrial, reason: str) -> None:
        self._callback.on_trial_retry(trial, reason)
        self._queue.insert(0, trial)

    def _end_trial(self, trial: PlannedTrial, record: TrialRecord) -> None:
        self._remaining_flops -= _count_flops(trial)
        self._callback.on_trial_end(trial, record)

    def _fail_trial(self, trial: PlannedTrial, error: str) -> None:
        trial_directory = self._directory.get_trial(trial.job.trial)
        record = trial_directory.read_record() or trial.job.record
        record = record.model_copy(update={"status": "failed", "error": error, "metrics": {}})
        trial_directory.write_record(record)
        self._end_trial(trial, record)


def _count_flops(trial: PlannedTrial) -> float:
    return sum(estimate_trial_flops(trial))


def _is_idle(worker: Worker) -> bool:
    return worker.is_ready and not worker.attempt and not worker.device.is_disabled


def _get_idle_gb(worker: Worker) -> float:
    return worker.idle_gb


def _sum_reserved_gb(device: Device, workers: Sequence[Worker]) -> float:
    return sum(worker.reserved_gb for worker in workers if worker.device is device)


def _lock_reservation(device: Device) -> AbstractContextManager[None]:
    return device.reservation.lock() if device.reservation else nullcontext()
