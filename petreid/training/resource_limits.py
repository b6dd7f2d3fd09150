"""Enforces a trial's thread count and GPU memory limit, which Ray only accounts for."""

import ctypes
import gc
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from petreid.config.hardware import GB
from petreid.errors import InputError
from petreid.training.job import ResourceAllocation

_MALLOC_OPTIONS = {-1: 2**31 - 1, -2: 2**26, -3: 2**25}
"""The values of M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD."""
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"\b(CUDA|HIP|MPS|XPU)\b.*out of memory"
    r"|_ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN, cuSOLVER and hipBLAS allocate outside torch's allocator.
    r"|(CUBLAS|CUDNN)_STATUS_NOT_INITIALIZED"  # There is no memory for the library's handle.
    r"|unable to find (a valid cuDNN algorithm|an engine)",  # There is no memory for any algorithm's workspace.
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception that led to it, is a failed allocation of GPU memory."""
    if error is None:
        return False
    is_match = isinstance(error, RuntimeError) and _OUT_OF_MEMORY_PATTERN.search(str(error))
    return bool(is_match or isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error.__context__))


def require_gpu(resources: ResourceAllocation) -> None:
    """Create the context on the GPU of `resources`, and raise `InputError` unless torch can run a kernel on it."""
    try:
        torch.rand(1, device=resources.device).item()  # It also fails if a failed graph capture holds the generator.
    except (RuntimeError, AssertionError) as error:  # A build without CUDA, an old driver, or no kernels for the GPU.
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it ({cause}). Install the "
            "build for your GPU and driver, as https://pytorch.org/get-started/locally shows, or set "
            "CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None


@contextmanager
def limit_resources(resources: ResourceAllocation) -> Iterator[None]:
    """Apply the limits within the block, and reset them for the worker's next trial."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(resources.threads)
    try:
        with _keep_freed_memory(), _limit_gpu_memory(resources) if resources.gpu else nullcontext():
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


def release_gpu_memory(resources: ResourceAllocation) -> None:
    """Return the memory of unreachable tensors to the driver."""
    gc.collect()
    torch.get_device_module(resources.gpu_type).empty_cache()


def measure_reserved_gb(resources: ResourceAllocation) -> float:
    """Return the GPU memory that torch's allocator holds now."""
    module = torch.get_device_module(resources.gpu_type)
    is_apple = resources.gpu_type == "mps"
    return float(module.driver_allocated_memory() if is_apple else module.memory_reserved(resources.gpu_index)) / GB


@contextmanager
def _limit_gpu_memory(resources: ResourceAllocation) -> Iterator[None]:
    require_gpu(resources)
    module = torch.get_device_module(resources.gpu_type)
    if resources.gpu_type == "mps":
        total_bytes = module.recommended_max_memory()
    else:
        module.set_device(resources.gpu_index)
        module.reset_peak_memory_stats()
        total_bytes = module.get_device_properties(resources.gpu_index).total_memory
    module.set_per_process_memory_fraction(min(1.0, resources.gpu_gb * GB / total_bytes))
    try:
        yield
    finally:
        release_gpu_memory(resources)
        module.set_per_process_memory_fraction(1.0)


@contextmanager
def _keep_freed_memory() -> Iterator[None]:
    """Stop glibc from unmapping each step's activations, whose page faults would take a tenth of the next step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, size in _MALLOC_OPTIONS.items():
        libc.mallopt(option, size)
    try:
        yield
    finally:
        libc.malloc_trim(0)


def describe_hardware(resources: ResourceAllocation) -> dict[str, str | int]:
    """Return the `hardware` field of a trial's record."""
    device_name = f"{platform.machine()} CPU"
    if resources.gpu:
        is_apple = resources.gpu_type == "mps"
        device_name = "Apple GPU" if is_apple else torch.get_device_module(resources.gpu_type).get_device_name()
    return {
        "device": device_name,
        "threads": resources.threads,
        "checkpointing": int(resources.recompute > 0),
        "os": platform.system(),
    }
