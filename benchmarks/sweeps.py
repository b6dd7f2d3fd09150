"""Time the two demo sweeps from an empty cache, their reruns, and the overhead of a minimal trial."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
from timing import time_command

SWEEP_DIRECTORY = Path(__file__).parents[1] / "sweeps"
TRIAL_COUNT = 1000
MINIMAL_OVERRIDES = ["method=vit", "image_size=32", "parts.count=2", "neck.dim=8", "train.epochs=1", "train.steps=1"]


def time_demo_sweeps(directory: Path) -> dict[str, float]:
    metrics = {}
    for name in ("dve_grid", "multiseed"):
        command = [SWEEP_DIRECTORY / f"{name}.py", "--out", directory / name, "--cache", directory / f"{name} cache"]
        metrics |= {
            f"{name}_seconds": time_command(*command).seconds,
            f"{name}_rerun_seconds": time_command(*command).seconds,
        }
    return metrics


def measure_trial_overhead(directory: Path) -> dict[str, float]:
    """Compute the overhead as the command's time minus the trials' total time divided by the core count."""
    seeds = ",".join(map(str, range(TRIAL_COUNT)))
    command = [sys.executable, "-m", "petreid", "sweep", "--no-baselines", "--seeds", seeds, "--out", str(directory)]
    command += [f"--set={override}" for override in MINIMAL_OVERRIDES]
    start_time, driver_mb = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        for line in driver.stdout:
            if line.startswith("["):
                driver_mb.append(psutil.Process(driver.pid).memory_info().rss / 1e6)
    elapsed = time.perf_counter() - start_time
    trial_seconds = pd.read_parquet(directory / "results.parquet")["seconds"].sum()
    assert driver.returncode == 0
    return {
        "seconds_per_trial": elapsed / TRIAL_COUNT,
        "overhead_seconds_per_trial": (elapsed - trial_seconds / psutil.cpu_count()) / TRIAL_COUNT,
        "driver_mb_after_a_tenth": driver_mb[TRIAL_COUNT // 10],
        "driver_mb_at_the_end": driver_mb[-1],
    }


def run_benchmark() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        time_command("-m", "petreid", "fetch", "--preset", "demo")
        return time_demo_sweeps(Path(directory)) | measure_trial_overhead(Path(directory, "overhead"))


if __name__ == "__main__":
    print(json.dumps(run_benchmark(), indent=1))
