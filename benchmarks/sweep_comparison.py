"""Compare petreid with `baseline_sweep.py`: whole commands, run sequentially on the same photos and trials."""

import json
import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import pandas as pd
from gpu_monitor import monitor_gpu
from inputs import locate_full_dataset, write_photo_table
from timing import time_command

from petreid.config.hardware import detect_hardware
from petreid.config.overrides import from_dotted
from petreid.store.output_directory import OutputDirectory

BENCHMARK_DIRECTORY = Path(__file__).parent
GPU_MEMORY_GB = 8
PAPER_SCHEDULE = {True: 10, False: 90}
"""The paper's epoch counts, keyed by whether the backbone is frozen."""
EARLIEST_STOP_SCHEDULE = {True: 10, False: 15}


@dataclass(frozen=True)
class SweepRun:
    """The times and scores of one implementation."""

    seconds: float
    concurrency: int
    trials: list[dict]
    usage: dict[str, float]
    """The figures of `monitor_gpu`."""

    def sum_epoch_seconds(self, key, frozen=(True, False)):
        """Return the wall-clock time in `key` of the selected epochs, given that trials run concurrently."""
        epochs = (epoch for trial in self.trials for epoch in trial["epochs"] if epoch["frozen"] in frozen)
        return sum(epoch[key] for epoch in epochs) / self.concurrency

    def project_seconds(self, schedule):
        """Extrapolate to `schedule` from the measured frozen and unfrozen epoch times, with the overhead fixed."""
        measured_counts = Counter(epoch["frozen"] for epoch in self.trials[0]["epochs"])
        return self.seconds + sum(
            (epoch_count / measured_counts[frozen] - 1) * self.sum_epoch_seconds("seconds", [frozen])
            for frozen, epoch_count in schedule.items()
        )

    def compute_mean_scores(self):
        means = {key: fmean(trial[key] for trial in self.trials) for key in ("val_map", "test_map")}
        return means | {"last_loss": fmean(trial["epochs"][-1]["loss"] for trial in self.trials)}


@dataclass
class SweepComparison:
    """A study with unlimited views and no early stopping.

    Each `compare_*` method returns metrics keyed by a suffix, where the empty suffix is the speedup.
    `compare_sweeps` must run first.
    """

    command: list
    animal_counts: dict[str, int] | None
    """``None`` selects a whole dataset."""
    epoch_counts: tuple[int, int]
    """Frozen and unfrozen. They are doubled on a CPU with bf16, so that training still dominates the time."""
    preset: str = "small"
    large_photos: bool = False
    settings: dict = field(default_factory=dict)

    def compare_sweeps(self, directory):
        directory.mkdir(parents=True)
        self.directory, machine = directory, detect_hardware()
        frozen, unfrozen = (count * (1 + (machine.cpu_bf16 and not machine.gpus)) for count in self.epoch_counts)
        schedule = {"train.epochs": frozen + unfrozen, "train.frozen_epochs": frozen, "train.patience": unfrozen}
        settings = schedule | {"augment.views": "unlimited", "train.warmup_epochs": 1} | self.settings
        self.data = (
            write_photo_table(directory, self.animal_counts, large_photos=self.large_photos)
            if self.animal_counts
            else locate_full_dataset(directory)
        )
        self.options = ["--data", self.data, "--no-baselines", "--preset", self.preset]
        self.options += [f"--set={key}={value}" for key, value in settings.items()]
        self.options += ["--gpu-memory", GPU_MEMORY_GB] * bool(machine.gpus)

        with monitor_gpu(machine) as usage:
            measurement = time_command(*self.command, *self.options, *self._get_directory_options("petreid"))
        concurrency = int(re.search(r"(\d+) at once", measurement.stdout)[1])
        output_directory = OutputDirectory.open(directory / "petreid")
        self.records = output_directory.read_records()
        (study,) = output_directory.read_studies()
        usage["outside_trials_fraction"] = 1 - study.timings["trials"] / measurement.seconds
        self.petreid = SweepRun(measurement.seconds, concurrency, list(map(_to_baseline_format, self.records)), usage)

        split_path = output_directory.get_split_path(self.records[0].data.split)
        trials_path, results_path = directory / "trials.json", directory / "baseline.json"
        trials_path.write_text(json.dumps([record.settings for record in self.records]))
        with monitor_gpu(machine) as usage:
            seconds = time_command(BENCHMARK_DIRECTORY / "baseline_sweep.py", split_path, trials_path, results_path)[0]
        self.baseline = SweepRun(seconds, **json.loads(results_path.read_text()), usage=usage)
        require_equal_work(self.records, self.baseline.trials, (pd.read_parquet(split_path)["split"] == "train").sum())
        return self._compute_metrics()

    def compare_search(self):
        """Divide the baseline's time for the 15 grid points by a cold-cache search's time to their best score."""
        grid = [record for record in self.records if record.settings["dve.weight"] and record.settings["seed"] == 42]
        scores = [round(100 * record.metrics["val_map"], 1) for record in grid]
        best_score, grid_seconds = max(scores), self.baseline.seconds * len(grid) / len(self.records)
        options = [*self.options, *self._get_directory_options("search")]
        command = [sys.executable, BENCHMARK_DIRECTORY / "dve_search.py", *options]
        start_time, speedup = time.perf_counter(), 0
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if (match := re.match(r"\[.*: val mAP ([\d.]+)", line)) and float(match[1]) >= best_score:
                    speedup = grid_seconds / (time.perf_counter() - start_time)
                    process.terminate()
                    break
            process.communicate()
        return {"": speedup, "_points_at_best": scores.count(best_score), "_val_map_range": best_score - min(scores)}

    def compare_fast_preset(self):
        """Divide the projected time of one baseline trial at its earliest stop by the time of `--preset fast`."""
        options = ["--data", self.data, "--preset", "fast", *self._get_directory_options("fast")]
        seconds = time_command("-m", "petreid", "train", *options).seconds
        (record,) = OutputDirectory.open(self.directory / "fast").read_records()
        trial_seconds = self.baseline.project_seconds(EARLIEST_STOP_SCHEDULE) / len(self.baseline.trials)
        return {"_projected": trial_seconds / seconds, "_seconds": seconds, "_val_map": record.metrics["val_map"]}

    def _get_directory_options(self, name):
        return ["--out", self.directory / name, "--cache", self.directory / f"{name} cache"]

    def _compute_metrics(self):
        metrics = {
            "": self.baseline.seconds / self.petreid.seconds,
            "_projected": self.baseline.project_seconds(PAPER_SCHEDULE) / self.petreid.project_seconds(PAPER_SCHEDULE),
            "_baseline_training_fraction": self.baseline.sum_epoch_seconds("training_seconds") / self.baseline.seconds,
        }
        for name, run in (("petreid", self.petreid), ("baseline", self.baseline)):
            values = {"seconds": run.seconds, "concurrency": run.concurrency} | run.usage | run.compute_mean_scores()
            metrics |= {f"_{name}_{key}": value for key, value in values.items()}
        return metrics


def require_equal_work(records, baseline_trials, train_photo_count):
    """Exit unless each baseline trial ran petreid's epochs, steps and batch size: a ratio would be meaningless."""
    for record, baseline in zip(records, baseline_trials, strict=True):
        settings = from_dotted(record.settings)
        batch_sizes = [settings.batch.p * settings.batch.k] * settings.get_steps_per_epoch(train_photo_count)
        expected = [(epoch.frozen, batch_sizes) for epoch in record.epochs]
        actual = [(epoch["frozen"], epoch["batch_sizes"]) for epoch in baseline["epochs"]]
        if actual != expected:
            sys.exit(f"Trial {record.trial}: the baseline's (frozen, batch_sizes) are {actual}, expected {expected}.")


def _to_baseline_format(record):
    epochs = [
        {"frozen": epoch.frozen, "loss": epoch.losses["total"], "seconds": epoch.seconds} for epoch in record.epochs
    ]
    return record.metrics | {"epochs": epochs}
