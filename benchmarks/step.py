"""Compare the FLOP/s of an unfrozen step of the paper's network with the device's matmul throughput, without Ray."""

import json
import tempfile
import time
from contextlib import nullcontext

import torch
from sweep_comparison import GPU_MEMORY_GB

from petreid.config.hardware import detect_hardware
from petreid.config.presets import apply_preset
from petreid.runtime.device import enable_autocast, forbid_synchronization
from petreid.store.cache import Cache
from petreid.sweep.costs import estimate_step_flops
from petreid.sweep.options import Options
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.planner import Planner
from petreid.training import trainer
from petreid.training.context import TrialContext
from petreid.training.job import ResourceAllocation
from petreid.training.resource_limits import limit_resources
from petreid.training.step import StepRunner


def get_synchronized_time():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_matmul_flops(device, precision):
    size, seconds = 8192 if device.type == "cuda" else 2048, []
    with enable_autocast(device, precision):
        matrix = torch.rand(size, size, device=device) @ torch.eye(size, device=device)
        for _ in range(8):
            start_time = get_synchronized_time()
            matrix @ matrix
            seconds.append(get_synchronized_time() - start_time)
    return 2 * size**3 / min(seconds)


def run_benchmark():
    """Count the step's FLOPs as three forward passes, as in an unoptimized implementation."""
    machine = detect_hardware()
    resources = ResourceAllocation(threads=machine.cpus, gpu=bool(machine.gpus), gpu_gb=GPU_MEMORY_GB - CUDA_CONTEXT_GB)
    overrides = {"train.frozen_epochs": 0} | ({"train.steps": 20} if machine.gpus else {"train.steps": 3, "batch.p": 4})
    with tempfile.TemporaryDirectory() as directory, limit_resources(resources):
        cache = Cache.from_directory(directory)
        planner = Planner(Options(out=directory), machine.precision, cache)
        (planned,) = planner.plan_trials([apply_preset("paper", overrides)])
        method = trainer.make_method(TrialContext(planned.job.recipe, planned.table, cache, resources))
        runner = StepRunner(trainer.create_training_state(method.train()))
        warmup_batch, *batches = method.start_epoch(0)
        runner.run_step(warmup_batch)
        start_time = get_synchronized_time()
        with forbid_synchronization() if machine.gpus else nullcontext():
            for batch in batches:
                runner.run_step(batch)
        host_seconds, seconds = time.perf_counter() - start_time, (get_synchronized_time() - start_time) / len(batches)
        peak_gb = method.context.measure_peak_memory_gb()
        matmul_flops = measure_matmul_flops(method.context.device, machine.precision)
    metrics = {
        "matmul_throughput_fraction": estimate_step_flops(method.recipe, frozen=False) / seconds / matmul_flops,
        "matmul_gflops": matmul_flops / 1e9,
        "images_per_second": len(warmup_batch.views) / seconds,
        "peak_gb": peak_gb,
    }
    return metrics | ({"host_fraction": host_seconds / len(batches) / seconds} if machine.gpus else {})


if __name__ == "__main__":
    print(json.dumps(run_benchmark(), indent=1))
