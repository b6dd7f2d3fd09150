"""Hardware detection, with a fake NVIDIA driver behind pynvml's functions."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from petreid import InputError
from petreid.config.hardware import GB, detect_gpus, detect_hardware


def raise_nvml_error(name):
    raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{name}"))


class FakeDriver:
    """Two GPUs, whose handles are their indices. `errors` holds NVML error codes, by function name and handle."""

    def __init__(self):
        self.devices = [
            SimpleNamespace(uuid="GPU-ab01", name="RTX 5070", free=7.5 * GB, capability=(12, 0)),
            SimpleNamespace(uuid="GPU-ac02", name="T4", free=15 * GB, capability=(7, 5)),
        ]
        self.slices = {}
        """The handle of each MIG slice, which is also in `devices`, by its parent's handle and its index."""
        self.errors = {}
        self.is_initialized = False

    def install_functions(self, monkeypatch):
        functions = {
            "nvmlInit": lambda: setattr(self, "is_initialized", True),
            "nvmlShutdown": lambda: setattr(self, "is_initialized", False),
            "nvmlDeviceGetCount": lambda: len(self.devices) - len(self.slices),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetUUID": lambda handle: self.devices[handle].uuid,
            "nvmlDeviceGetName": lambda handle: self.devices[handle].name,
            "nvmlDeviceGetMemoryInfo": lambda handle: self.devices[handle],
            "nvmlDeviceGetCudaComputeCapability": lambda handle: self.devices[handle].capability,
            "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7 if self.slices else raise_nvml_error("NOT_SUPPORTED"),
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda *key: self.slices.get(key) or raise_nvml_error("NOT_FOUND"),
            "nvmlDeviceGetMaxClockInfo": lambda handle, clock: (
                2500 if handle == 0 else raise_nvml_error("NOT_SUPPORTED")
            ),
            "nvmlDeviceGetNumGpuCores": lambda handle: 6144,
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, self._inject_errors(name, function))

    def _inject_errors(self, name, function):
        def call_function(*arguments):
            assert self.is_initialized or name == "nvmlInit"
            if error_code := self.errors.get((name, *arguments)):
                raise pynvml.NVMLError(error_code)
            return function(*arguments)

        return call_function


@pytest.fixture
def device_file(tmp_path, monkeypatch):
    monkeypatch.setattr("petreid.config.hardware._DEVICE_DIRECTORY", tmp_path)
    (tmp_path / "nvidiactl").touch()
    (tmp_path / "nvidia3").touch()  # A container keeps the host's device numbers.
    return tmp_path / "nvidia3"


@pytest.fixture
def driver(device_file, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "")  # So that its original value is restored.
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    driver = FakeDriver()
    driver.install_functions(monkeypatch)
    yield driver
    assert not driver.is_initialized


@pytest.fixture
def install_probe(monkeypatch):
    """A function that makes the torch probe report the given GPUs, by the value of CUDA_VISIBLE_DEVICES."""

    def install_probe(gpus_by_selection):
        source = f"import json, os; print(json.dumps({gpus_by_selection!r}[os.environ.get('CUDA_VISIBLE_DEVICES')]))"
        monkeypatch.setattr("petreid.config.hardware._PROBE_COMMAND", (sys.executable, "-c", source))

    return install_probe


@pytest.fixture
def mig_driver(driver):
    driver.devices += [
        SimpleNamespace(uuid="MIG-11", name="MIG 1g.10gb", free=9.5 * GB),
        SimpleNamespace(uuid="MIG-22", name="MIG 3g.40gb", free=39 * GB),
    ]
    driver.slices = {(0, 0): 2, (0, 3): 3}
    driver.errors["nvmlDeviceGetMemoryInfo", 0] = pynvml.NVML_ERROR_NO_PERMISSION


@pytest.mark.usefixtures("mig_driver")
@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [
        ("MIG-22", [("MIG-22", 39, True)]),
        ("MIG-22,MIG-11", [("MIG-22", 39, True), ("MIG-11", 9.5, True)]),
        ("0", [("MIG-11", 9.5, True), ("MIG-22", 39, True)]),
        (None, [("MIG-11", 9.5, True), ("MIG-22", 39, True), ("GPU-ac02", 15, False)]),
        ("MIG-GPU-ab01/1/0", [("MIG-GPU-ab01/1/0", 9, True)]),
    ],
)
def test_detect_gpus_returns_mig_slices(monkeypatch, install_probe, visible_devices, expected):
    install_probe({"MIG-GPU-ab01/1/0": [{"name": "MIG 1g.10gb", "free_gb": 9, "bf16": True, "uuid": "GPU-11"}]})
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert [(gpu.uuid, gpu.free_gb, gpu.bf16) for gpu in detect_gpus()] == expected


@pytest.mark.parametrize("error_code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
def test_detect_gpus_asks_cuda_for_hidden_memory(driver, install_probe, error_code):
    driver.errors["nvmlDeviceGetMemoryInfo", 1] = error_code
    install_probe({"GPU-ac02": [{"name": "T4", "free_gb": 11, "bf16": False}]})
    assert [(gpu.uuid, gpu.free_gb) for gpu in detect_gpus()] == [("GPU-ab01", 7.5), ("GPU-ac02", 11)]

    install_probe({})
    with pytest.raises(InputError, match=r"torch cannot query the GPU \(KeyError"):
        detect_gpus()


def test_cuda_numbers_gpus_as_nvml_does_unless_the_user_chose_another_order(driver, monkeypatch, install_probe):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [gpu.uuid for gpu in detect_gpus()] == ["GPU-ab01"]
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"

    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    install_probe({"0": [{"name": "T4", "free_gb": 15, "bf16": False, "uuid": "GPU-ac02"}]})
    assert [gpu.uuid for gpu in detect_gpus()] == ["GPU-ac02"]


def test_flop_rate_follows_cores_and_clock_where_nvml_reports_them(driver):
    assert [gpu.flop_rate for gpu in detect_gpus()] == pytest.approx([46e12, 25e12], rel=0.01)


@pytest.mark.parametrize(
    ("system", "torch_version", "fields", "precision"),
    [
        ("Darwin", "2.16.0", {"device_type": "mps", "bf16": False}, "fp32"),
        ("Linux", "2.16.0+rocm7.2", {"bf16": True}, "bf16"),
    ],
)
def test_detect_hardware_selects_other_accelerators_through_torch(
    driver, monkeypatch, install_probe, system, torch_version, fields, precision
):
    driver.errors["nvmlInit",] = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr("petreid.config.hardware.version", lambda name: torch_version)
    install_probe({None: [{"name": "other", "free_gb": 12, "is_nvidia": False} | fields]})
    machine = detect_hardware()
    assert ([gpu.name for gpu in machine.gpus], machine.precision) == (["other"], precision)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_gpus() == ()


def test_detect_hardware_notes_an_amd_gpu_that_torch_cannot_use(driver, device_file):
    driver.errors["nvmlInit",] = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    assert not detect_hardware().has_unusable_amd_gpu
    device_file.with_name("kfd").touch()
    assert detect_hardware().has_unusable_amd_gpu


def test_precision_is_fp16_if_any_gpu_lacks_bf16(driver):
    machine = detect_hardware()
    assert [(gpu.free_gb, gpu.bf16) for gpu in machine.gpus] == [(7.5, True), (15, False)]
    assert machine.precision == "fp16"


@pytest.mark.parametrize(
    ("visible_devices", "expected_names"),
    [
        ("0", ["RTX 5070"]),
        ("0,", ["RTX 5070"]),
        ("1, 0", ["T4", "RTX 5070"]),
        ("1,-1,0", ["T4"]),
        ("1,5,0", ["T4"]),
        ("GPU-ac02", ["T4"]),
        ("GPU-ac,GPU-ab", ["T4", "RTX 5070"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_detect_gpus_respects_cuda_visible_devices(driver, monkeypatch, visible_devices, expected_names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert [gpu.name for gpu in detect_gpus()] == expected_names


@pytest.mark.parametrize("visible_devices", ["5", "5,0", "0,0", ",0", "GPU-a", "GPU-ff", "all"])
def test_detect_gpus_rejects_cuda_visible_devices_that_select_no_gpu(driver, monkeypatch, visible_devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with pytest.raises(InputError, match=f"CUDA_VISIBLE_DEVICES={visible_devices} selects no usable GPU.* 0 to 1"):
        detect_gpus()


def test_detect_gpus_returns_nothing_without_the_driver_library(driver):
    driver.errors["nvmlInit",] = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    assert detect_gpus() == ()


@pytest.mark.parametrize(
    ("error_code", "cause"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "Driver Not Loaded"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "version mismatch"),
        (None, "no devices"),
    ],
)
def test_detect_gpus_reports_a_driver_failure_only_if_a_device_file_exists(driver, device_file, error_code, cause):
    driver.devices, driver.errors["nvmlInit",] = [], error_code
    with pytest.raises(InputError, match=f"no usable GPU.*{cause}.*CUDA_VISIBLE_DEVICES= to use the CPU"):
        detect_gpus()

    device_file.unlink()
    assert detect_gpus() == ()


@pytest.mark.parametrize("function_name", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetMemoryInfo"])
def test_detect_gpus_reports_a_failed_gpu_unless_it_is_hidden(driver, device_file, monkeypatch, function_name):
    device_file.unlink()  # As on Windows and in WSL.
    driver.errors[function_name, 1] = pynvml.NVML_ERROR_GPU_IS_LOST
    with pytest.raises(InputError, match=r"no usable GPU \(GPU is lost\)"):
        detect_gpus()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [gpu.name for gpu in detect_gpus()] == ["RTX 5070"]


def test_detect_hardware_respects_slurm_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    assert (detect_hardware().cpus, detect_hardware().memory_gb) == (1, 2)
