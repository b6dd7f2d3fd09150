"""Whole commands on a machine whose GPUs exist only in the hardware description."""

import os

import pytest
import torch

from petreid.config.hardware import Machine
from petreid.sweep import detection
from petreid.sweep.executors.local import LocalRayExecutor
from petreid.sweep.packing import CUDA_CONTEXT_GB
from tests import harness
from tests.sweep.machines import make_gpu, make_gpu_allocator

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU")


@pytest.fixture
def install_gpus(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")

    def install_gpus(*gpus):
        monkeypatch.setattr("petreid.sweep.executors.local.detect_hardware", lambda: Machine(2, 16, False, gpus))

    return install_gpus


def build_sweep(pets, tmp_path, *arguments):
    return ["sweep", *harness.build_arguments(pets, tmp_path / "runs", without=["precision"]), *arguments]


def test_plan_gives_each_budget_the_precision_and_the_step_with_their_reasons(
    pets, tmp_path, run_cli, install_gpus, monkeypatch
):
    monkeypatch.setattr(LocalRayExecutor, "start_workers", None)  # A dry run starts nothing.
    install_gpus(make_gpu(23.5, "RTX 4090"), make_gpu(5.9, "GTX 1060", bf16=False), make_gpu(0.6, "T4", bf16=False))
    output = run_cli(*build_sweep(pets, tmp_path, "--dry-run")).out
    for expected in [
        "fp16, because bf16 is not native on GTX 1060 and T4",
        "RTX 4090: 23.5 GB, 1 worker",
        "GTX 1060: 5.9 GB, 1 worker",
        "T4: 0.6 GB, not used",
        "not compiled, in a CUDA graph (compiling would take longer than it saves)",
    ]:
        assert expected in output


def test_plan_says_that_an_apple_gpu_is_untested(pets, tmp_path, run_cli, install_gpus):
    install_gpus(make_gpu(10, "Apple GPU", bf16=False, device_type="mps", is_nvidia=False))
    output = run_cli(*build_sweep(pets, tmp_path, "--dry-run")).out
    assert "1 × Apple GPU, fp32" in output
    assert "Only NVIDIA GPUs are tested" in output


@needs_no_gpu
@pytest.mark.parametrize("executor_option", ["--no-ray", "--ray"])
def test_gpu_that_torch_cannot_use_stops_the_command(pets, tmp_path, run_cli, install_gpus, executor_option):
    install_gpus(make_gpu(8))
    error = run_cli(*build_sweep(pets, tmp_path, "--no-baselines", executor_option), status=2).err
    assert "cannot use it" in error


def log_detector_process(inputs, resources):
    job, _ = inputs[0]
    job.output_directory.write_text(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']} {resources.gpu_gb}")


def test_detector_runs_in_another_process_within_the_budget_of_the_largest_gpu(pets, tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "_run_detectors_on_gpu", log_detector_process)
    trial = harness.plan_test_trial(pets, {"crop": "soft", "detector.model": "none"}, out=tmp_path / "log")
    gpus = [make_gpu(2), make_gpu(40)]
    allocator = make_gpu_allocator(gpus, gpu_memory=8)
    allocator.plan_devices([trial])
    detection.prepare_detections([trial], allocator, in_process=False)
    pid, *selection = (tmp_path / "log").read_text().split()
    assert int(pid) != os.getpid()
    assert selection == [gpus[1].uuid, str(8 - CUDA_CONTEXT_GB)]
