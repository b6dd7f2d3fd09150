"""Detection of this machine's CPUs, memory and GPUs, without importing torch."""

import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from petreid.config.settings import Precision
from petreid.errors import InputError

GB = 2**30
"""Memory sizes follow the GPU vendors' convention: an 8 GB GPU has 8 × 2^30 bytes."""

_DEVICE_DIRECTORY = Path("/dev")
_MIN_BF16_CAPABILITY = (8, 0)
_PROBE_COMMAND = (sys.executable, "-m", "petreid.runtime.device_probe")
_TRAINING_SPEEDUPS: dict[tuple[int, ...], float] = {
    (7, 0): 3.5,
    (7, 5): 2,
    (8, 0): 7,
    (9, 0): 4.2,
    (10, 0): 7,
    (10, 3): 7,
}
"""By compute capability, the FLOP rate of mixed-precision training over the peak fp32 rate, where it is not 1.5."""


@dataclass(frozen=True)
class Gpu:
    """A whole GPU or a MIG slice."""

    name: str
    free_gb: float
    bf16: bool
    uuid: str = ""
    """The value of ``CUDA_VISIBLE_DEVICES`` that selects it."""
    flop_rate: float = 25e12
    """The approximate FLOPs per second of mixed-precision training. The default is a mid-range consumer GPU's."""
    device_type: str = "cuda"
    """torch's device type, which is `cuda` for ROCm too."""
    is_nvidia: bool = True

    @property
    def precision(self) -> Precision:
        return "bf16" if self.bf16 else "fp16" if self.is_nvidia else "fp32"


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory_gb: float
    cpu_bf16: bool
    gpus: tuple[Gpu, ...] = ()
    has_unusable_amd_gpu: bool = False

    @property
    def precision(self) -> Precision:
        """The precision for `precision=auto`. Emulated bf16 is slower than fp32, so only native support counts."""
        if self.gpus:
            return min(self.gpus, key=lambda gpu: gpu.bf16).precision
        return "bf16" if self.cpu_bf16 else "fp32"


def detect_hardware() -> Machine:
    """Return the resources that this process may use, within the limits of a container or a SLURM job."""
    gpus = detect_gpus()
    has_unusable_amd_gpu = not gpus and not _are_gpus_disabled() and (_DEVICE_DIRECTORY / "kfd").exists()
    return Machine(count_usable_cpus(), _get_usable_memory_gb(), has_cpu_bf16(), gpus, has_unusable_amd_gpu)


def has_cpu_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_read_tokens("/proc/cpuinfo"))


def count_usable_cpus() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if (quota := _read_tokens("/sys/fs/cgroup/cpu.max")) and quota[0] != "max":
        limits.append(int(quota[0]) // int(quota[1]))
    if slurm_cpus := os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE"):
        limits.append(int(slurm_cpus))
    return max(1, min(limits))


def detect_gpus() -> tuple[Gpu, ...]:
    """Return the NVIDIA GPUs that ``CUDA_VISIBLE_DEVICES`` selects, in its order, or else torch's first accelerator.

    Raises:
        InputError: If a GPU is present but unusable, so that a long sweep never falls back to the CPU unnoticed.
    """
    if _are_gpus_disabled():
        return ()
    if gpus := _detect_nvidia_gpus():
        return gpus
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return _probe_with_torch()[:1] if is_apple_silicon or re.search("rocm|xpu", version("torch")) else ()


def _are_gpus_disabled() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # SLURM sets the last without GPUs.


def _detect_nvidia_gpus() -> tuple[Gpu, ...]:
    import pynvml  # Slow to import, and most commands never need it.

    device_count = 0
    try:
        pynvml.nvmlInit()
        try:
            device_count = pynvml.nvmlDeviceGetCount()
            if device_count:
                return _query_gpus(device_count, os.environ.get("CUDA_VISIBLE_DEVICES"))
        finally:
            pynvml.nvmlShutdown()
        cause = "it has no devices"
    except pynvml.NVMLError_LibraryNotFound:
        return ()
    except pynvml.NVMLError as error:
        cause = str(error)
    if not device_count and not any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")):
        return ()  # The driver's libraries without a GPU, as on a cluster's CPU node.
    raise InputError(
        f"The NVIDIA driver reports no usable GPU ({cause}). "
        "Repair the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU."
    )


def _query_gpus(device_count: int, visible_devices: str | None) -> tuple[Gpu, ...]:
    """Query the visible devices. NVML must be initialized."""
    import pynvml

    # NVML and nvidia-smi number GPUs in this order. CUDA's default order differs on a machine with mixed models.
    if os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID" and device_count > 1:
        gpus = _probe_with_torch()
    elif visible_devices is None:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(device_count))
        gpus = tuple(gpu for handle in handles for gpu in _query_slices(handle))
    else:
        gpus = _select_gpus(visible_devices, device_count)
    if not gpus:
        raise InputError(
            f"CUDA_VISIBLE_DEVICES={visible_devices} selects no usable GPU. Set it to distinct GPU indices from 0 to "
            f"{device_count - 1} or to GPU or MIG UUIDs, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    return gpus


def _select_gpus(visible_devices: str, device_count: int) -> tuple[Gpu, ...]:
    """Return the selected devices. As in CUDA, an invalid entry ends the list and a duplicate empties it."""
    gpus: list[Gpu] = []
    for entry in visible_devices.split(","):
        matches = _find_gpus(entry.strip(), device_count)
        if not matches:
            break
        if {gpu.uuid for gpu in gpus} & {gpu.uuid for gpu in matches}:
            return ()
        gpus += matches
    return tuple(gpus)


def _find_gpus(entry: str, device_count: int) -> list[Gpu]:
    """Return the GPU, or its MIG slices, that `entry` identifies by an index or an unambiguous UUID prefix."""
    import pynvml

    if digits := re.match(r"[0-9]+", entry):  # CUDA ignores any characters after the digits.
        index = int(digits[0])
        return _query_slices(pynvml.nvmlDeviceGetHandleByIndex(index)) if index < device_count else []
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(device_count)]
    if entry.startswith("GPU-"):
        matches = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(entry)]
        return _query_slices(matches[0]) if len(matches) == 1 else []
    for parent in handles:
        for handle in _list_mig_handles(parent):
            if pynvml.nvmlDeviceGetUUID(handle).startswith(entry):
                return [_query_gpu(handle, parent)]
    # Containers can hide the slices from NVML, and old drivers name them MIG-GPU-UUID/INSTANCE/INSTANCE.
    return [replace(gpu, uuid=entry) for gpu in _probe_with_torch(entry)]


def _query_slices(handle: Any) -> list[Gpu]:
    """Return the MIG slices of a GPU or, if it has none, the GPU."""
    return [_query_gpu(slice_handle, handle) for slice_handle in _list_mig_handles(handle) or [handle]]


def _list_mig_handles(parent: Any) -> list[Any]:
    import pynvml

    handles = []
    with suppress(pynvml.NVMLError):  # Most GPUs do not support MIG.
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
            with suppress(pynvml.NVMLError):  # No slice has this index.
                handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index))
    return handles


def _query_gpu(handle: Any, parent: Any) -> Gpu:
    """Query a MIG slice of `parent` or, if `handle` is `parent`, a whole GPU."""
    import pynvml

    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(parent))
    try:
        free_gb = pynvml.nvmlDeviceGetMemoryInfo(handle).free / GB
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):  # Unified memory, or a container.
        free_gb = sum(gpu.free_gb for gpu in _probe_with_torch(uuid))
    gpu = Gpu(name, free_gb, capability >= _MIN_BF16_CAPABILITY, uuid)
    with suppress(pynvml.NVMLError):
        clock_hz = 1e6 * pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM)
        speedup = _TRAINING_SPEEDUPS.get(capability, 1.5) if capability >= (7, 0) else 0.6  # Without tensor cores.
        gpu = replace(gpu, flop_rate=2 * pynvml.nvmlDeviceGetNumGpuCores(handle) * clock_hz * speedup or gpu.flop_rate)
    return gpu


def _probe_with_torch(visible_devices: str | None = None) -> tuple[Gpu, ...]:
    """Ask torch, in a subprocess, for the devices that NVML cannot describe. This takes seconds."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if visible_devices:
        environment["CUDA_VISIBLE_DEVICES"] = visible_devices
    process = subprocess.run(_PROBE_COMMAND, capture_output=True, text=True, env=environment)
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise InputError(f"torch cannot query the GPU ({cause}). Set CUDA_VISIBLE_DEVICES= to use the CPU.")
    return tuple(Gpu(**fields) for fields in json.loads(process.stdout.splitlines()[-1]))


def _get_usable_memory_gb() -> float:
    limits = [psutil.virtual_memory().total]
    limits += [int(token) for token in _read_tokens("/sys/fs/cgroup/memory.max") if token != "max"]
    cpu_megabytes = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * count_usable_cpus()
    if slurm_megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", cpu_megabytes)):
        limits.append(slurm_megabytes * 2**20)
    return min(limits) / GB


def _read_tokens(path: str) -> list[str]:
    """Return the whitespace-separated tokens of a file, or an empty list if it does not exist."""
    return Path(path).read_text().split() if Path(path).exists() else []
