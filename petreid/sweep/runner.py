"""Orchestrates one command: plan the trials, print the plan, run the pending trials, and report the results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from petreid.config.settings import Settings
from petreid.store.cache import Cache
from petreid.store.locks import lock_directory
from petreid.store.output_directory import MARKER_FILE
from petreid.store.records import SpreadKind, StudyRecord
from petreid.sweep import costs, reporting
from petreid.sweep.callbacks import TrialCallback
from petreid.sweep.detection import prepare_detections
from petreid.sweep.executors.base import Executor
from petreid.sweep.executors.cluster import ClusterExecutor
from petreid.sweep.executors.local import InProcessExecutor, LocalRayExecutor
from petreid.sweep.options import Options
from petreid.sweep.planner import PlannedTrial, Planner, validate_plugin_settings, validate_precision
from petreid.sweep.recorder import StudyRecorder
from petreid.sweep.reporting import ProgressReporter, TrialLabeler
from petreid.sweep.resources import ResourceAllocator, select_precision
from petreid.sweep.scheduler import TrialScheduler, sort_trials
from petreid.sweep.timing import SweepTimer


@dataclass(frozen=True)
class StudySpec:
    """A `Study` with its preset, seeds and the user's settings applied."""

    name: str
    trials: Sequence[Settings]
    baselines: Sequence[Settings]
    base: Settings
    """The member of `trials` that tables compare the others with."""
    max_cache_gb: float
    notes: Sequence[str]
    """Lines to print with the plan."""
    columns: Sequence[str]
    spread: SpreadKind


def execute_study(spec: StudySpec, options: Options) -> pd.DataFrame:
    """Return the study's rows of `results.parquet`, or after a dry run its trials' settings and statuses."""
    with open_runner(options, spec.max_cache_gb, len(spec.trials)) as runner:
        plan = runner.plan_trials(spec.trials, spec.baselines)
        runner.preview_plan(spec.name, plan, notes=spec.notes)
        if options.dry_run:
            return runner.recorder.build_status_table(plan)
        base = runner.planner.plan_trials([spec.base])[0]
        study = runner.recorder.register_study(spec.name, plan, base, columns=spec.columns, spread=spec.spread)
        runner.run_pending_trials(plan, TrialLabeler(plan))
        return runner.report_results(study, plan)


@contextmanager
def open_runner(options: Options, max_cache_gb: float, trial_count: int) -> Iterator["Runner"]:
    """Lock the cache, connect the executor, and read the photos, while workers for about `trial_count` trials start."""
    timer, cache = SweepTimer(), Cache.from_directory(options.cache, max_cache_gb)
    recorder = StudyRecorder(options.out_path)
    # The executor exits first, so that no worker writes a record after the recorder has written the results.
    with lock_directory(cache.directory), recorder, ExitStack() as reservations, _create_executor(options) as executor:
        allocator = ResourceAllocator(executor.machines, options, is_sequential=executor.is_sequential)
        for device in allocator.devices:
            if device.reservation:
                reservations.callback(device.reservation.release_claim)
        # Only in a new output directory is it certain, before planning, that there is a trial to run.
        if not (options.dry_run or options.cluster_address or (options.out_path / MARKER_FILE).exists()):
            executor.start_workers(allocator.guess_worker_counts(trial_count), allocator.cpus_per_worker)
        yield Runner(options, cache, executor, allocator, recorder, timer)


class Runner:
    """The steps that studies and searches have in common, in the order in which they run."""

    def __init__(
        self,
        options: Options,
        cache: Cache,
        executor: Executor,
        allocator: ResourceAllocator,
        recorder: StudyRecorder,
        timer: SweepTimer,
    ) -> None:
        self._options, self._cache, self._executor = options, cache, executor
        self._allocator, self._timer = allocator, timer
        self._has_run_detectors = False
        self.planner = Planner(options, select_precision(executor.machines), cache, has_gpu=allocator.has_gpus)
        self.recorder = recorder

    def plan_trials(
        self, requested: Sequence[Settings], baselines: Sequence[Settings] = (), *, future_count: int = 0
    ) -> list[PlannedTrial]:
        """Return the validated plan in execution order. A search will sample `future_count` more such trials."""
        plan = self.planner.plan_trials([*baselines, *requested])
        validate_plugin_settings(requested, plan)
        validate_precision(plan, has_gpu=self._allocator.has_gpus)
        trained_count = sum(trial.job.recipe.method.trains for trial in plan) + future_count
        self._allocator.divide_cpus(plan, trained_count or len(plan))
        return sort_trials(plan)

    def preview_plan(
        self,
        name: str,
        plan: Sequence[PlannedTrial],
        future: Sequence[PlannedTrial] = (),
        *,
        notes: Sequence[str] = (),
    ) -> None:
        """Print the plan, and check that it can run. `future` has a placeholder for each trial yet to be sampled."""
        pending = self.recorder.find_pending_trials(plan)
        all_planned, all_pending = [*plan, *future], [*pending, *future]
        self.check_nodes(all_pending)
        reporting.print_data_summary(name, self._options.preset_name, plan[0].split.split)
        reporting.print_notes([*notes, *self.planner.notes], rescore_count=self.recorder.count_saved_models(pending))
        reporting.print_trial_counts(len(all_planned), len(all_pending))
        allocations = self._allocator.plan_devices(all_pending) if all_pending else {}
        reporting.print_devices(self._allocator.devices, all_planned, self._executor.description)
        if all_pending:
            reporting.print_estimate(self._estimate_costs(all_pending), self._cache)
            gpu = self._allocator.devices[0].gpu
            reporting.print_compilation(all_pending, gpu.device_type if gpu else "cpu")
        if self._options.dry_run:
            reporting.print_trial_table(all_planned, allocations)
        else:
            self.recorder.check_disk_space(pending)

    def check_nodes(self, trials: Sequence[PlannedTrial]) -> None:
        """Check that every machine can access the files of `trials`. A dry run skips this, since it writes a file."""
        if trials and not self._options.dry_run:
            self._executor.check_file_access(trials)

    def run_pending_trials(self, plan: Sequence[PlannedTrial], labeler: TrialLabeler) -> None:
        if pending := sort_trials(self.recorder.find_pending_trials(plan)):
            self.prepare_trials(pending)
            with ProgressReporter(pending, labeler) as progress:
                self.execute_trials(pending, progress)

    def prepare_trials(self, trials: Sequence[PlannedTrial]) -> None:
        """Plan the devices for `trials`, start their workers, and meanwhile run the detectors."""
        allocator = self._allocator
        allocator.plan_devices(trials)
        worker_counts = {device: device.packing.worker_count for device in allocator.devices}
        self._executor.start_workers(worker_counts, allocator.cpus_per_worker)
        if not (self._options.cluster_address or self._has_run_detectors):  # Each node has a separate cache.
            prepare_detections(trials, allocator, in_process=self._executor.is_sequential)
            self._has_run_detectors = True
        self._timer.end_preparation()

    def execute_trials(self, trials: Iterable[PlannedTrial], callback: TrialCallback) -> None:
        self._executor.run_trials(
            TrialScheduler(trials, self.recorder.directory, self._allocator, callback, self._timer)
        )

    def report_results(
        self, study: StudyRecord, plan: Sequence[PlannedTrial], extra_trial_ids: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Stop the workers, and print the summary of `plan`. Return its result rows, and those of `extra_trial_ids`."""
        self._executor.stop_workers()
        displayed = study.model_copy(update={"trials": [trial.job.trial for trial in plan]})
        results = self.recorder.collect_results([*displayed.trials, *extra_trial_ids])
        reporting.print_results(self.recorder.directory, displayed, results, Path(self._options.out))
        self._executor.close()
        if timings := self._timer.compute_timings():
            self.recorder.record_timings(study, timings)
            reporting.print_timings(timings)
        return results

    def _estimate_costs(self, pending: Sequence[PlannedTrial]) -> costs.PlanEstimate:
        devices = self._allocator.active_devices
        min_concurrency, max_concurrency = map(sum, zip(*(d.packing.concurrency for d in devices), strict=True))
        if gpu := devices[0].gpu:
            seconds = costs.estimate_gpu_duration(pending, gpu, max(device.packing.seconds for device in devices))
        else:
            seconds = costs.estimate_cpu_duration(pending, devices[0].machine, len(devices))
        return costs.PlanEstimate(
            min_concurrency=min_concurrency,
            max_concurrency=max_concurrency,
            output_bytes=costs.estimate_output_bytes(pending, max_concurrency),
            cache_bytes=min(costs.estimate_cache_bytes(pending), self._cache.max_gb * 1e9),
            seconds=seconds,
        )


def _create_executor(options: Options) -> Executor:
    if options.cluster_address:
        return ClusterExecutor(options.cluster_address)
    return LocalRayExecutor() if options.ray else InProcessExecutor()
