from types import SimpleNamespace

import pytest
import torch

from petreid import InputError
from petreid.config.hardware import GB, Gpu
from petreid.runtime.device_probe import describe_accelerators
from petreid.training import resource_limits
from petreid.training.job import ResourceAllocation


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU")
def test_require_gpu_raises_with_installation_advice():
    with pytest.raises(InputError, match=r"cannot use it.*pytorch\.org.*CUDA_VISIBLE_DEVICES"):
        resource_limits.require_gpu(ResourceAllocation(threads=1, gpu=1))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("GET was unable to find an engine to execute this computation"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 5 GB)"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), False),
        (ValueError("CUDA out of memory"), False),
    ],
)
def test_is_out_of_memory_recognizes_every_library_even_when_wrapped(error, expected):
    wrapper = RuntimeError("compilation failed")
    wrapper.__context__ = error
    assert resource_limits.is_out_of_memory(error) == resource_limits.is_out_of_memory(wrapper) == expected


def test_limit_resources_caps_the_allocator_of_the_selected_gpu(monkeypatch):
    calls = []
    for name in ("set_device", "reset_peak_memory_stats", "set_per_process_memory_fraction", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, name=name: calls.append((name, *arguments)))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=8 * index * GB))
    monkeypatch.setattr(resource_limits, "require_gpu", lambda resources: None)
    with resource_limits.limit_resources(ResourceAllocation(threads=1, gpu=0.5, gpu_gb=4, gpu_index=2)):
        assert calls == [("set_device", 2), ("reset_peak_memory_stats",), ("set_per_process_memory_fraction", 0.25)]
    assert calls[3:] == [("empty_cache",), ("set_per_process_memory_fraction", 1.0)]


def test_device_probe_describes_what_torch_reports(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="T4", major=7, uuid="ab"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (3 * GB, 16 * GB))
    assert [Gpu(**fields) for fields in describe_accelerators()] == [Gpu("T4", 3, False, "GPU-ab")]
