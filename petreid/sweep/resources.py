"""Decides how many workers each device gets, and sizes each trial's threads and GPU memory."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from petreid.config.hardware import Gpu, Machine
from petreid.config.recipe import Recipe
from petreid.config.settings import Precision
from petreid.errors import InputError
from petreid.sweep import costs
from petreid.sweep.executors.ray_compat import is_omp_num_threads_from_ray
from petreid.sweep.options import Options
from petreid.sweep.packing import CUDA_CONTEXT_GB, Packing, Variant, choose_packing, simulate_packing
from petreid.sweep.planner import PlannedTrial
from petreid.sweep.reservations import GpuReservation
from petreid.training.job import ResourceAllocation
from petreid.training.memory import estimate_gpu_memory_gb, estimate_slowdown

_PEAK_SAFETY_FACTOR = 1.05
_OUT_OF_MEMORY_GROWTH = 1.4
"""After an out-of-memory error, a trial's peak is assumed to exceed its limit by this factor."""
_WORKER_HOST_MEMORY_GB = 4.0
_USABLE_MEMORY_FRACTION = 0.85
_MAX_GPU_TRIAL_THREADS = 8
_MAX_WORKERS_PER_GPU = 8


@dataclass(eq=False)
class Device:
    """One GPU, or the CPUs of a machine that has none."""

    machine: Machine
    machine_index: int
    max_worker_count: int
    gpu_index: int = 0
    budget_gb: float = 0
    """The GPU memory that this command may use, including the workers' contexts."""
    reservation: GpuReservation | None = None
    """``None`` on a cluster, where Ray's accounting separates the commands."""
    packing: Packing = field(default_factory=Packing)
    is_disabled: bool = False

    @property
    def gpu(self) -> Gpu | None:
        return self.machine.gpus[self.gpu_index] if self.machine.gpus else None


class ResourceAllocator:
    """Plans each device on its own. With `is_sequential`, trials run one at a time in this process."""

    def __init__(self, machines: Sequence[Machine], options: Options, *, is_sequential: bool = False) -> None:
        self._machines, self._options, self._is_sequential = machines, options, is_sequential
        self._cpu_count = min(machine.cpus for machine in machines)
        self._host_memory_gb = _USABLE_MEMORY_FRACTION * min(machine.memory_gb for machine in machines)
        self._requested_threads = options.threads or min(_read_omp_thread_count(), self._cpu_count)
        self._default_threads = self._min_cpus = self._cpu_count
        self._variants: dict[tuple[str, Device], list[Variant]] = {}
        self._corrections: dict[float, float] = {}
        """By estimate, the factor that out-of-memory errors have shown it to need."""
        self.planned_trials: Sequence[PlannedTrial] = []
        """The argument of the last `plan_devices`."""
        self.has_gpus = bool(machines[0].gpus)
        if self._requested_threads > (max_cpus := max(machine.cpus for machine in machines)):
            raise InputError(f"--threads is {self._requested_threads}, but no machine has more than {max_cpus} CPUs.")
        if options.gpus_per_trial and not self.has_gpus:
            raise InputError(f"--gpus-per-trial {options.gpus_per_trial} needs a GPU, and there is none. Omit it.")
        devices = [
            self._create_device(machine_index, gpu_index)
            for machine_index, machine in enumerate(machines)
            for gpu_index in range(len(machine.gpus) or 1)
        ]
        self.devices = sorted(
            devices, key=lambda device: (-device.gpu.flop_rate if device.gpu else 0, -device.budget_gb)
        )
        """The fastest first."""

    @property
    def active_devices(self) -> list[Device]:
        return [device for device in self.devices if device.packing.worker_count]

    @property
    def cpus_per_worker(self) -> int:
        """The CPUs that a worker reserves. More than its threads are how host memory limits the concurrency."""
        if self.has_gpus:
            return self._requested_threads or 1
        return max(self._requested_threads or self._default_threads, self._min_cpus)

    def divide_cpus(self, plan: Sequence[PlannedTrial], trial_count: int) -> None:
        """Set the threads of CPU trials. Many single-threaded trials are fastest, as far as host memory allows.

        Pass the whole study, including finished trials, so that a resumed study has the same threads and results.
        """
        memory_concurrency = max(1, int(self._host_memory_gb // max(map(costs.estimate_host_memory_gb, plan))))
        trials_per_machine = 1 if self._is_sequential else math.ceil(trial_count / len(self._machines))
        self._min_cpus = self._cpu_count // (memory_concurrency + 1) + 1
        self._default_threads = max(self._cpu_count // trials_per_machine, self._min_cpus)

    def guess_worker_counts(self, trial_count: int) -> dict[Device, int]:
        """Return the workers to start before the photos are read, for about `trial_count` trials."""
        limits = {
            device: min(2, device.max_worker_count) if device.gpu else self._count_max_workers(device.machine)
            for device in self.devices
        }
        return _distribute_workers(limits, trial_count)

    def plan_devices(self, trials: Sequence[PlannedTrial]) -> dict[str, ResourceAllocation]:
        """Set each device's packing for `trials`, in queue order. Return their expected allocations, by trial id.

        Raises:
            InputError: If a trial fits on no GPU.
        """
        self.planned_trials, devices = trials, [device for device in self.devices if not device.is_disabled]
        if not self.has_gpus:
            limits = {device: device.machine.cpus // self.cpus_per_worker for device in devices}
            for device, count in _distribute_workers(limits, 1 if self._is_sequential else len(trials)).items():
                device.packing = Packing(worker_count=count, concurrency=(count, count))
            return {trial.job.trial: self._allocate_cpus(trial) for trial in trials}
        allocations = {}
        for device, assigned_trials in self._divide_trials(trials, devices).items():
            device.packing = self._pack_device(device, assigned_trials)
            for trial in assigned_trials:
                if resources := self.allocate_resources(trial, device):
                    allocations[trial.job.trial] = resources
        return allocations

    def disable_device(self, device: Device, reason: str) -> None:
        """Plan the other devices again without `device`. Raise `InputError` with `reason` if they can run nothing."""
        device.is_disabled, device.packing = True, Packing(device.budget_gb)
        devices = [device for device in self.devices if not device.is_disabled]
        trials = [
            trial
            for trial in self.planned_trials
            if any(not device.gpu or self._find_solo_variant(trial, device) for device in devices)
        ]
        if not trials:
            raise InputError(reason)
        self.plan_devices(trials)

    def allocate_resources(
        self, trial: PlannedTrial, device: Device, free_gb: float = math.inf
    ) -> ResourceAllocation | None:
        """Return the trial's allocation, or ``None`` if it cannot run on `device` with an allocator of `free_gb`."""
        if not device.gpu:
            return self._allocate_cpus(trial)
        variant = self.select_variant(trial, device)
        if not variant or variant.memory_gb > free_gb + 1e-9:
            return None
        packing = device.packing
        limit_gb = packing.target_gb if self._options.gpus_per_trial else variant.memory_gb * packing.headroom
        gpu_gb = min(max(variant.memory_gb, limit_gb), free_gb, device.budget_gb - CUDA_CONTEXT_GB)
        return self.allocate_gpu(device, gpu_gb, variant.recompute)

    def allocate_gpu(self, device: Device, gpu_gb: float, recompute: float = 0) -> ResourceAllocation:
        worker_count = sum(other.packing.worker_count for other in self.devices if other.machine is device.machine)
        default_threads = min(_MAX_GPU_TRIAL_THREADS, max(1, device.machine.cpus // max(1, worker_count)))
        return ResourceAllocation(
            threads=self._requested_threads or default_threads,
            gpu=(gpu_gb + CUDA_CONTEXT_GB) / device.budget_gb,
            gpu_gb=gpu_gb,
            gpu_type=device.machine.gpus[device.gpu_index].device_type,
            gpu_index=device.gpu_index * self._is_sequential,  # A Ray worker sees only its own GPU.
            recompute=recompute,
        )

    def select_variant(self, trial: PlannedTrial, device: Device) -> Variant | None:
        """Return how `trial` runs under the packing of the GPU `device`, or ``None`` if it cannot run there."""
        variants = self._list_variants(trial, device)
        if not variants or not (correction := self._corrections.get(_estimate_peak_gb(trial, 0))):
            return device.packing.select_variant(variants)
        corrected = [variant._replace(memory_gb=variant.memory_gb * correction) for variant in variants]
        last_resort = variants[-1]._replace(memory_gb=self._get_max_trial_gb(trial))  # All of the largest GPU.
        return device.packing.select_variant(corrected) or device.packing.select_variant([last_resort])

    def correct_estimate(self, trial: PlannedTrial, resources: ResourceAllocation) -> bool:
        """Record that `trial`, and so any of its size, ran out of memory. Return whether a retry can get more."""
        has_max_recompute = resources.recompute >= _list_recompute_fractions(trial.job.recipe)[-1]
        if not resources.gpu or (has_max_recompute and resources.gpu_gb >= self._get_max_trial_gb(trial) - 1e-6):
            return False
        key = _estimate_peak_gb(trial, 0)
        correction = _OUT_OF_MEMORY_GROWTH * resources.gpu_gb / _estimate_peak_gb(trial, resources.recompute)
        self._corrections[key] = max(correction, self._corrections.get(key, 1))
        return True

    def describe_oversized_trial(self, trial: PlannedTrial) -> str:
        settings = trial.job.recipe.settings
        budget_gb = max(device.budget_gb for device in self.devices if not device.is_disabled)
        return (
            f"{settings.backbone} at image_size={settings.image_size} with batches of "
            f"{settings.batch.p * settings.batch.k} does not fit in "
            f"{budget_gb * (self._options.gpus_per_trial or 1):.1f} GB of GPU memory. Close other programs that use "
            "the GPU, raise --gpu-memory or --gpus-per-trial, or lower image_size, batch.p or batch.k."
        )

    def _create_device(self, machine_index: int, gpu_index: int) -> Device:
        machine, options = self._machines[machine_index], self._options
        if not machine.gpus:
            return Device(machine, machine_index, machine.cpus)
        gpu = machine.gpus[gpu_index]
        reservation = None if options.cluster_address else GpuReservation(gpu)
        capacity_gb = reservation.capacity_gb if reservation else gpu.free_gb
        max_worker_count = min(_MAX_WORKERS_PER_GPU, self._count_max_workers(machine) // len(machine.gpus))
        if options.gpus_per_trial:
            max_worker_count = min(int(1 / options.gpus_per_trial + 1e-9), machine.cpus // len(machine.gpus))
        max_worker_count = 1 if self._is_sequential else max(1, max_worker_count)
        budget_gb = min(capacity_gb, options.gpu_memory or math.inf)
        return Device(machine, machine_index, max_worker_count, gpu_index, budget_gb, reservation)

    def _count_max_workers(self, machine: Machine) -> int:
        memory_limit = int(_USABLE_MEMORY_FRACTION * machine.memory_gb // _WORKER_HOST_MEMORY_GB)
        return max(1, min(memory_limit, machine.cpus // (self._requested_threads or 1)))

    def _allocate_cpus(self, trial: PlannedTrial) -> ResourceAllocation:
        exceeds_memory = costs.estimate_host_memory_gb(trial) > self._host_memory_gb
        return ResourceAllocation(
            threads=self._requested_threads or self._default_threads,
            recompute=_list_recompute_fractions(trial.job.recipe)[-1] * exceeds_memory,
        )

    def _divide_trials(self, trials: Sequence[PlannedTrial], gpus: list[Device]) -> dict[Device, list[PlannedTrial]]:
        """Predict which GPU runs each trial: the one that would finish it first."""
        assignments: dict[Device, list[PlannedTrial]] = {device: [] for device in gpus}
        end_seconds = dict.fromkeys(gpus, 0.0)
        if self._is_sequential:  # A process keeps a context on every GPU that it has used, so it uses one.
            gpus = [max(gpus, key=lambda device: sum(bool(self._find_solo_variant(trial, device)) for trial in trials))]
        for trial in trials:
            candidates = {
                device: end_seconds[device] + variant.gpu_seconds + variant.host_seconds
                for device in gpus
                if (variant := self._find_solo_variant(trial, device))
            }
            if not candidates:
                raise InputError(self.describe_oversized_trial(trial))
            device = min(candidates, key=candidates.__getitem__)
            assignments[device].append(trial)
            end_seconds[device] = candidates[device]
        return assignments

    def _find_solo_variant(self, trial: PlannedTrial, device: Device) -> Variant | None:
        solo_packing = Packing(device.budget_gb * (self._options.gpus_per_trial or 1), worker_count=1)
        return solo_packing.select_variant(self._list_variants(trial, device))

    def _pack_device(self, device: Device, trials: Sequence[PlannedTrial]) -> Packing:
        if not (variants := [self._list_variants(trial, device) for trial in trials]):
            return Packing(device.budget_gb)
        if not (fraction := self._options.gpus_per_trial):
            return choose_packing(variants, device.budget_gb, device.max_worker_count)
        worker_count = min(device.max_worker_count, len(trials))
        return simulate_packing(
            variants, Packing(device.budget_gb, worker_count, device.budget_gb * fraction - CUDA_CONTEXT_GB)
        )

    def _list_variants(self, trial: PlannedTrial, device: Device) -> list[Variant]:
        """Return the trial's costs on the GPU `device`, in order of `recompute`. Empty if it lacks the precision."""
        key, recipe, gpu = (trial.job.trial, device), trial.job.recipe, device.machine.gpus[device.gpu_index]
        if recipe.settings.precision == "bf16" and not gpu.bf16 and any(d.gpu and d.gpu.bf16 for d in self.devices):
            return []
        if key not in self._variants:
            gpu_seconds, host_seconds = costs.estimate_gpu_trial_seconds(trial, gpu)
            self._variants[key] = [
                Variant(
                    fraction,
                    _estimate_peak_gb(trial, fraction),
                    gpu_seconds * estimate_slowdown(recipe, fraction),
                    host_seconds,
                )
                for fraction in _list_recompute_fractions(recipe)
            ]
        return self._variants[key]

    def _get_max_trial_gb(self, trial: PlannedTrial) -> float:
        budgets_gb = [device.budget_gb for device in self.active_devices if self._list_variants(trial, device)]
        return max(budgets_gb, default=math.inf) - CUDA_CONTEXT_GB


def select_precision(machines: Sequence[Machine]) -> Precision:
    """Return the value of `precision=auto`: the fastest precision that every machine supports."""
    precisions = {machine.precision for machine in machines}
    if len(precisions) == 1:
        return precisions.pop()
    return "fp16" if "fp16" in precisions else "fp32"


def _distribute_workers(limits: dict[Device, int], worker_count: int) -> dict[Device, int]:
    """Assign up to `worker_count` workers to the devices in turn, each within its limit."""
    slots = [device for index in range(max(limits.values())) for device, limit in limits.items() if index < limit]
    return {device: slots[:worker_count].count(device) for device in limits}


def _estimate_peak_gb(trial: PlannedTrial, recompute: float) -> float:
    return _PEAK_SAFETY_FACTOR * estimate_gpu_memory_gb(trial.job.recipe, trial.data.animal_count, recompute)


def _list_recompute_fractions(recipe: Recipe) -> list[float]:
    if not recipe.unfreezes or "backbone" in recipe.code:
        return [0]
    block_count = max(1, len(recipe.encoders["backbone"].blocks))
    return [count / block_count for count in range(block_count + 1)]


def _read_omp_thread_count() -> int:
    """Return the user's `OMP_NUM_THREADS`, or 0 if the user has not set it."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() and not is_omp_num_threads_from_ray() else 0
