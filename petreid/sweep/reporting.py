"""All terminal output of a run: the plan, the progress and the results."""

import time
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from petreid.analysis.labels import find_varied_keys_by_method, format_setting_value
from petreid.analysis.summary import render_summary
from petreid.console import console, print_message, to_plain_text
from petreid.data.splits import SPLIT_NAMES, Split
from petreid.formatting import format_count, format_data_name, format_duration, format_list
from petreid.store.cache import Cache
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import Epoch, StudyRecord, TrialRecord
from petreid.sweep.callbacks import TrialCallback
from petreid.sweep.costs import PlanEstimate, estimate_feature_costs, estimate_trial_flops, plan_trial_compilation
from petreid.sweep.planner import PlannedTrial
from petreid.sweep.resources import Device, select_precision
from petreid.training.job import ResourceAllocation

_LOG_INTERVAL_SECONDS = 60
_MIN_TRIAL_FLOPS = 1e9
"""Added to each trial, so that one that only reads the cache still advances the progress bar."""
_MAX_ERROR_LENGTH = 200


class TrialLabeler:
    """Labels a trial with its method, the settings that vary among that method's trials, and `extra_keys`."""

    def __init__(self, plan: Sequence[PlannedTrial], extra_keys: Iterable[str] = ()) -> None:
        self._varied_keys = find_varied_keys_by_method(trial.job.record.settings for trial in plan)
        self._extra_keys = set(extra_keys)

    def format_label(self, trial: PlannedTrial) -> str:
        settings = trial.job.record.settings
        keys = self._extra_keys.union(self._varied_keys.get(settings["method"], ())) - {"method"}
        assignments = [f"{key}={format_setting_value(value, 3)}" for key, value in settings.items() if key in keys]
        return " ".join([settings["method"], *assignments])


class ProgressReporter(TrialCallback):
    """Shows the progress and the remaining time: a live bar in a terminal, and plain lines in a log.

    Progress is counted in FLOPs, not in trials, since an unfrozen epoch can cost as much as a thousand frozen ones.
    A search will sample `future_count` more trials, each assumed to be like the last of `plan`.
    """

    def __init__(self, plan: Sequence[PlannedTrial], labeler: TrialLabeler, *, future_count: int = 0) -> None:
        self._labeler = labeler
        feature_costs = zip(plan, estimate_feature_costs(plan), strict=True)
        self._feature_flops = {trial.job.trial: cost.flops for trial, cost in feature_costs}
        self._trial_count, self._ended_count = len(plan) + future_count, 0
        self._total_flops = sum(self._accumulate_flops(trial)[-1] for trial in [*plan, *[plan[-1]] * future_count])
        self._completed_flops = 0.0
        self._running_flops: dict[str, float] = {}
        """The completed FLOPs of each running trial, by id."""
        self._samples: list[tuple[float, float]] = []
        """The time and the completed FLOPs at each event. Startup precedes the first, so it never affects the rate."""
        self._last_print_time = time.monotonic()
        columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
        is_interactive = console.is_terminal or console.is_jupyter
        self._bar = Progress(*columns, console=console, transient=True, disable=not is_interactive)
        self._task_id = self._bar.add_task("starting", total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_epoch_end(self, trial: PlannedTrial, epoch: Epoch) -> None:
        cumulative_flops = self._accumulate_flops(trial)
        if trial.job.trial not in self._running_flops and epoch.epoch > 1:  # Resumed: exclude the earlier epochs.
            self._running_flops[trial.job.trial] = cumulative_flops[epoch.epoch - 2]
            self._total_flops -= cumulative_flops[epoch.epoch - 2]
        self._update_progress(trial, cumulative_flops[epoch.epoch - 1])
        if time.monotonic() - self._last_print_time > _LOG_INTERVAL_SECONDS:
            score = "" if epoch.val_map is None else f", val mAP {100 * epoch.val_map:.1f}"
            self._print_line(f"  {self._labeler.format_label(trial)}: epoch {epoch.epoch}{score}{self._format_eta()}")

    def on_trial_retry(self, trial: PlannedTrial, reason: str) -> None:
        self._print_line(f"  {self._labeler.format_label(trial)}: {reason}, and will be retried")

    def on_trial_end(self, trial: PlannedTrial, record: TrialRecord) -> None:
        *epoch_flops, trial_flops = self._accumulate_flops(trial)
        stopped_early = 0 < len(record.epochs) < len(epoch_flops)
        skipped_flops = epoch_flops[-1] - epoch_flops[len(record.epochs) - 1] if stopped_early else 0
        self._total_flops -= skipped_flops
        self._ended_count += 1
        self._update_progress(trial, trial_flops - skipped_flops)
        del self._running_flops[trial.job.trial]
        counter, label = f"[{self._ended_count}/{self._trial_count}]", self._labeler.format_label(trial)
        self._print_line(f"{counter} {label}: {_format_outcome(record)}{self._format_eta()}")

    def on_point_skip(self, reason: str) -> None:
        self._print_line(f"  Skipped a point: {reason}")

    def on_device_notice(self, message: str) -> None:
        self._print_line(f"  {message}")

    def _accumulate_flops(self, trial: PlannedTrial) -> list[float]:
        """Return the trial's cumulative FLOPs at the end of each epoch, and then of scoring."""
        flops = np.array(estimate_trial_flops(trial))
        return list(np.cumsum(flops + self._feature_flops.get(trial.job.trial, 0) + _MIN_TRIAL_FLOPS / len(flops)))

    def _update_progress(self, trial: PlannedTrial, trial_flops: float) -> None:
        self._completed_flops += trial_flops - self._running_flops.get(trial.job.trial, 0)
        self._running_flops[trial.job.trial] = trial_flops
        self._samples.append((time.monotonic(), self._completed_flops))
        self._bar.update(
            self._task_id,
            completed=self._completed_flops / max(self._total_flops, self._completed_flops),
            description=f"{self._ended_count} of {self._trial_count} trials{self._format_eta()}",
        )

    def _format_eta(self) -> str:
        """Format the remaining time, which is an upper bound if trials stop early. It is empty while unknown.

        The rate is measured over the second half of the elapsed time, since cache hits complete instantly.
        """
        (start_time, start_flops), (now, completed_flops) = self._samples[0], self._samples[-1]
        midpoint_index = bisect(self._samples, (start_time + now) / 2, key=lambda sample: sample[0]) - 1
        midpoint_time, midpoint_flops = self._samples[midpoint_index]
        too_early = completed_flops - start_flops < self._total_flops / 20 and now - start_time < _LOG_INTERVAL_SECONDS
        if self._ended_count >= self._trial_count or completed_flops <= midpoint_flops or too_early:
            return ""
        remaining_flops = max(0, self._total_flops - completed_flops)
        seconds = (now - midpoint_time) * remaining_flops / (completed_flops - midpoint_flops)
        return f", about {format_duration(seconds)} left"

    def _print_line(self, line: str) -> None:
        print_message(line)
        self._last_print_time = time.monotonic()


def print_data_summary(study_name: str, preset_name: str, split: Split) -> None:
    identities = {name: split.table["identity"][split.table["split"] == name] for name in SPLIT_NAMES}
    counts = [f"{name} {len(rows)} ({rows.nunique()})" for name, rows in identities.items()]
    _print_field("Study", f"{study_name}, preset {preset_name}")
    _print_field("Data", format_data_name(split.name, split.synthetic))
    _print_field("", f"photos (animals): {', '.join(counts)}")
    for note in split.notes:
        _print_field("", note)
    if split.skipped:
        _print_field("", f"Skipped {format_count(len(split.skipped), 'file')}: `petreid data` lists them.")


def print_notes(notes: Iterable[str], *, rescore_count: int) -> None:
    """Print each distinct note. `rescore_count` is the number of pending trials that already have a model."""
    for note in dict.fromkeys(notes):
        _print_field("", note)
    if rescore_count:
        trials = format_count(rescore_count, "trial")
        _print_field("", f"The test photos or metrics are new: {trials} will be scored again, without training.")


def print_trial_counts(planned_count: int, pending_count: int) -> None:
    done_count = planned_count - pending_count
    _print_field("Trials", f"{planned_count} planned, {done_count} already done, {pending_count} to run")


def print_devices(devices: Sequence[Device], plan: Sequence[PlannedTrial], executor_description: str) -> None:
    """Print the hardware, the precision with its reason, and each GPU's budget."""
    gpus = [device.gpu for device in devices if device.gpu]
    hardware = ", ".join(f"{count} × {name}" for name, count in Counter(gpu.name for gpu in gpus).items())
    hardware = hardware or f"CPU, {sum(device.machine.cpus for device in devices)} cores"
    precisions = "/".join(sorted({trial.job.recipe.settings.precision for trial in plan}))
    _print_field("Device", f"{hardware}, {precisions}, {executor_description}")
    if gpus and precisions == select_precision([device.machine for device in devices]):
        slow_names = format_list(dict.fromkeys(gpu.name for gpu in gpus if not gpu.bf16))
        reason = f"bf16 is not native on {slow_names}" if slow_names else "it is native on every GPU"
        advice = ". All GPUs use one precision: CUDA_VISIBLE_DEVICES selects fewer" * (len({g.bf16 for g in gpus}) > 1)
        _print_field("", f"{precisions}, because {reason}{advice}")
    if any(device.packing.worker_count for device in devices):
        budgets = Counter(_format_budget(device.gpu.name, device) for device in devices if device.gpu)
        for budget, count in budgets.items():
            _print_field("", f"{count} × {budget}" if count > 1 else budget)
    if not all(gpu.is_nvidia for gpu in gpus):
        _print_field("", "Only NVIDIA GPUs are tested. Set CUDA_VISIBLE_DEVICES= to use the CPU.")
    if any(device.machine.has_unusable_amd_gpu for device in devices):
        _print_field("", "The AMD GPU is not used: it needs the ROCm build of torch.")


def print_compilation(pending: Sequence[PlannedTrial], device_type: str) -> None:
    trials = [trial for trial in pending if trial.job.recipe.unfreezes]
    modes = Counter(str(plan_trial_compilation(trial, device_type)) for trial in trials)
    for index, (mode, count) in enumerate(modes.most_common()):
        _print_field("" if index else "Step", f"{format_count(count, 'trial')}: {mode}" if len(modes) > 1 else mode)


def print_estimate(estimate: PlanEstimate, cache: Cache) -> None:
    concurrency = " to ".join(map(str, sorted({estimate.min_concurrency, estimate.max_concurrency})))
    output_size, cache_size = decimal(int(estimate.output_bytes)), decimal(int(estimate.cache_bytes))
    _print_field("", f"{concurrency} at once")
    _print_field("Needs", f"{output_size} of output, up to {cache_size} of cache in {cache.root}")
    _print_field("", f"roughly {format_duration(estimate.seconds)} with an empty cache and no early stop")


def print_trial_table(plan: Sequence[PlannedTrial], allocations: Mapping[str, ResourceAllocation]) -> None:
    """Print one row per distinct trial. `allocations` has the pending ones, by id."""
    labeler, table = TrialLabeler(plan), Table("trial", "settings", "resources", box=None, pad_edge=False)
    for trial_id, trial in {trial.job.trial: trial for trial in plan}.items():
        resources = _format_resources(allocations[trial_id]) if trial_id in allocations else "done"
        table.add_row(trial_id, to_plain_text(labeler.format_label(trial)), resources)
    console.print(table)


def print_results(directory: OutputDirectory, study: StudyRecord, results: pd.DataFrame, display_path: Path) -> None:
    """Print the study's summary table and its files. `display_path` is `directory` as the user wrote it."""
    console.print("", render_summary(directory, study))
    trial_path = display_path / "trials" / (results["trial"][0] if len(results) == 1 else "TRIAL")
    print_message(f"\nResults: {display_path / 'results.parquet'}", f"Models:  {trial_path / 'model'}")
    if failed_count := (results["status"] == "failed").sum():
        print_message(f"Failed:  {failed_count} of {len(results)}; see {trial_path / 'error.txt'}")


def print_timings(timings: Mapping[str, float]) -> None:
    phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in timings.items() if phase != "total")
    trial_fraction = timings["trials"] / timings["total"]
    print_message(f"Time:    {format_duration(timings['total'])}, {trial_fraction:.0%} in trials ({phases})")


def print_finalist_count(finalist_count: int) -> None:
    print_message(f"Confirming {finalist_count} finalists against the base.")


def print_search_files(database_path: Path, winner_path: Path | None, *, is_base: bool) -> None:
    print_message(f"History: {database_path}")
    if winner_path and is_base:
        print_message(f"Base:    {winner_path} has its settings, as there is no winner")
    elif winner_path:
        print_message(f"Winner:  {winner_path}, for `petreid train --settings`")


def _print_field(title: str, text: str) -> None:
    console.print(Text.assemble((f"{title:8}", "bold"), to_plain_text(text)), soft_wrap=True)


def _format_outcome(record: TrialRecord) -> str:
    score = record.metrics.get("val_map")
    outcome = record.status if score is None else f"val mAP {100 * score:.1f}"
    return outcome + ": " + record.error.split("\n")[0][:_MAX_ERROR_LENGTH] if record.error else outcome


def _format_budget(gpu_name: str, device: Device) -> str:
    worker_count = device.packing.worker_count
    workers = format_count(worker_count, "worker") if worker_count else "not used"
    return f"{gpu_name}: {device.budget_gb:.1f} GB, {workers}"


def _format_resources(resources: ResourceAllocation) -> str:
    gpu = f"{resources.gpu:.2g} GPU ({resources.gpu_gb:.1f} GB), " if resources.gpu else ""
    recompute = f", recomputes {resources.recompute:.0%} of the blocks" if resources.recompute else ""
    return f"{gpu}{format_count(resources.threads, 'thread')}{recompute}"
