"""Chooses how trials share one GPU: the number of workers, and how far each trial trades time for memory.

Processes time-slice a GPU, so a second trial gains only by running while the first waits for its host. Recomputing
activations makes room for it, but adds GPU time. Each candidate packing is simulated, and the fastest is chosen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

CUDA_CONTEXT_GB = 0.75
"""The GPU memory that CUDA uses in each process, outside torch's allocator, as measured on an H100."""
MAX_HEADROOM = 1.5
"""The largest factor by which a trial's memory limit exceeds its estimate. The rest is left for other commands."""
_TIME_SLICING_EFFICIENCY = 0.97
_MIN_GAIN = 1.03
"""The speedup that justifies a further worker, or more recomputation."""
_RESTART_SECONDS = 20
"""The cost of a trial that needs the memory of the other workers' contexts, so that they must restart."""
_MAX_SIMULATED_TRIALS = 64


class Variant(NamedTuple):
    """The cost of a trial at one value of `ResourceAllocation.recompute`."""

    recompute: float
    memory_gb: float
    gpu_seconds: float
    host_seconds: float
    """The time in which the trial, running alone, leaves the GPU idle."""


@dataclass(frozen=True)
class Packing:
    budget_gb: float = 0
    worker_count: int = 0
    target_gb: float = math.inf
    """A trial recomputes as little as brings it within this memory."""
    headroom: float = MAX_HEADROOM
    """The factor on each trial's estimate that leaves the same trials running at once."""
    seconds: float = 0
    """The simulated duration of all trials."""
    concurrency: tuple[int, int] = (0, 0)
    """The least and greatest number of trials that run at once, until the last trial has started."""

    @property
    def shared_gb(self) -> float:
        """The memory that the trials divide while every worker has a context."""
        return self.budget_gb - self.worker_count * CUDA_CONTEXT_GB

    def select_variant(self, variants: Sequence[Variant]) -> Variant | None:
        """Return the fastest of `variants`, in order of `recompute`, within the strictest limit that any meets."""
        limits_gb = (min(self.target_gb, self.shared_gb), self.shared_gb, self.budget_gb - CUDA_CONTEXT_GB)
        return next((variant for limit_gb in limits_gb for variant in variants if variant.memory_gb <= limit_gb), None)


def choose_packing(trials: Sequence[Sequence[Variant]], budget_gb: float, max_worker_count: int) -> Packing:
    """Return the packing with the highest throughput. `trials` are in queue order, and each fits alone."""
    best = simulate_packing(trials, Packing(budget_gb, 1))
    min_memory_gb = min(variants[-1].memory_gb for variants in trials)
    min_fastest_gb = min(variants[0].memory_gb for variants in trials)
    for worker_count in range(2, min(max_worker_count, len(trials)) + 1):
        shared_gb = Packing(budget_gb, worker_count).shared_gb
        if shared_gb < worker_count * min_memory_gb:
            break
        # Equal shares, or what a large trial may use beside the smallest one.
        targets_gb = {shared_gb / count for count in range(1, worker_count + 1)} | {shared_gb - min_fastest_gb}
        for target_gb in sorted(targets_gb, reverse=True):
            candidate = simulate_packing(trials, Packing(budget_gb, worker_count, target_gb))
            if candidate.seconds * _MIN_GAIN < best.seconds:
                best = candidate
    return best


def simulate_packing(trials: Sequence[Sequence[Variant]], packing: Packing) -> Packing:
    """Fill in the results of `packing`. As in the scheduler, an idle worker takes the first queued trial that fits."""
    sample = trials[:: math.ceil(len(trials) / _MAX_SIMULATED_TRIALS)]
    queue = [_limit_variant(variant, packing) for variant in map(packing.select_variant, sample) if variant]
    running: list[tuple[Variant, float]] = []  # Each with the seconds that it would still take alone.
    seconds, peak_gb, concurrencies = 0.0, 0.0, set()
    while queue or running:
        has_queued_trials = bool(queue)
        for variant in list(queue):
            used_gb = variant.memory_gb + sum(other.memory_gb for other, _ in running)
            if len(running) < packing.worker_count and used_gb <= packing.shared_gb:
                queue.remove(variant)
                running.append((variant, variant.gpu_seconds + variant.host_seconds))
                peak_gb = max(peak_gb, used_gb)
        if has_queued_trials:
            concurrencies.add(len(running))
        solo_seconds = min(remaining for _, remaining in running)
        seconds += solo_seconds / _estimate_speed([variant for variant, _ in running])
        running = [(variant, remaining - solo_seconds) for variant, remaining in running if remaining > solo_seconds]
    return replace(
        packing,
        headroom=min(MAX_HEADROOM, packing.shared_gb / peak_gb) if packing.worker_count > 1 else MAX_HEADROOM,
        seconds=seconds * len(trials) / len(sample),
        concurrency=(min(concurrencies), max(concurrencies)),
    )


def _limit_variant(variant: Variant, packing: Packing) -> Variant:
    if variant.memory_gb <= packing.shared_gb:
        return variant
    return variant._replace(memory_gb=packing.shared_gb, host_seconds=variant.host_seconds + _RESTART_SECONDS)


def _estimate_speed(running: Sequence[Variant]) -> float:
    """Return each trial's speed relative to running alone. The GPU is idle only while all wait for their hosts."""
    duty_cycles = [variant.gpu_seconds / (variant.gpu_seconds + variant.host_seconds) for variant in running]
    if len(running) == 1 or not any(duty_cycles):
        return 1
    utilization = 1 - math.prod(1 - duty_cycle for duty_cycle in duty_cycles)
    return _TIME_SLICING_EFFICIENCY * utilization / sum(duty_cycles)
