"""Simulated GPUs and workers, for the allocator, the scheduler and the worker pool."""

import functools
import time
import uuid
from collections import deque
from unittest.mock import patch

from petreid.config.encoder_spec import EncoderSpec
from petreid.config.hardware import Gpu, Machine
from petreid.config.presets import apply_preset
from petreid.store.cache import Cache
from petreid.store.output_directory import OutputDirectory
from petreid.sweep.executors.local import LocalRayExecutor
from petreid.sweep.executors.messages import Event
from petreid.sweep.options import Options
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.planner import Planner
from petreid.sweep.resources import ResourceAllocator
from petreid.sweep.scheduler import TrialScheduler
from petreid.sweep.timing import SweepTimer
from petreid.training.job import Job, ResourceAllocation
from tests.compatibility.test_released_presets import PRESETS

H100_FLOP_RATE, CONSUMER_FLOP_RATE = 280e12, 25e12


def make_gpu(free_gb, name="gpu", bf16=True, **fields):
    return Gpu(name, free_gb, bf16, f"GPU-{uuid.uuid4()}", **fields)


def make_gpu_allocator(gpus, host_memory_gb=64, is_sequential=False, **options):
    machine = Machine(16, host_memory_gb, False, tuple(gpus))
    return ResourceAllocator([machine], Options(**options), is_sequential=is_sequential)


def plan_paper_trials(points):
    """Plan `paper` trials on the demo set, with MPDD's steps per epoch, and without loading any weights."""

    def get_encoder_spec(name, weights, settings, cache):
        return EncoderSpec.model_validate(PRESETS["encoders"][f"{name} {settings.shape} {settings.picture.normalise}"])

    with patch("petreid.sweep.resolution.resolve_encoder_spec", get_encoder_spec):
        return _get_demo_planner().plan_trials([apply_preset("paper", {"train.steps": 25} | point) for point in points])


@functools.cache
def _get_demo_planner():
    return Planner(Options(out="unused"), "bf16", Cache.from_directory())


class SimulatedTune:
    """Replaces the Tune process. `run_attempt` returns an attempt's last event, and tasks finish in order."""

    def __init__(self, run_attempt, memory_by_worker, seconds):
        self._run_attempt, self._seconds, self._tasks = run_attempt, seconds, deque()
        self.memory_by_worker = memory_by_worker
        """The GPU memory that each live worker may use, which several commands can share."""
        self.peak_gb, self.actions, self.max_running_count = 0, [], 0

    def send_task(self, task):
        self._tasks.append(task)
        self.actions.append(task.action)
        self.max_running_count = max(self.max_running_count, sum(task.action == "run" for task in self._tasks))
        if task.action == "run":
            gpu_gb = ResourceAllocation.model_validate_json(task.resources).gpu_gb
            self.memory_by_worker[self, task.worker.worker_id] = CUDA_CONTEXT_GB + gpu_gb
            self.peak_gb = max(self.peak_gb, sum(list(self.memory_by_worker.values())))

    def receive_event(self, timeout_seconds):
        time.sleep(self._seconds)
        if not self._tasks:
            return None
        task = self._tasks.popleft()
        event, key = Event(kind="died" if task.action == "stop" else "done"), (self, task.worker.worker_id)
        if task.action == "run":
            job, resources = Job.model_validate_json(task.job), ResourceAllocation.model_validate_json(task.resources)
            event = self._run_attempt(job, resources, task.worker) or event
            self.memory_by_worker[key] = CUDA_CONTEXT_GB + event.retained_gb
        if event.kind == "died":
            self.memory_by_worker.pop(key, None)
        return task.worker.worker_id, event


class SimulatedCommand(LocalRayExecutor):
    """The real allocator, scheduler and pool of one command, on a `SimulatedTune`."""

    def __init__(self, allocator, output_path, run_attempt=lambda *_: None, memory_by_worker=None, seconds=0):
        super().__init__()
        self.allocator, self.directory = allocator, OutputDirectory.create(output_path)
        self.tune = self._tune = SimulatedTune(
            run_attempt, {} if memory_by_worker is None else memory_by_worker, seconds
        )
        for device in allocator.devices:
            self.callback(device.reservation.release_claim)
        self.callback(lambda: [self.tune.memory_by_worker.pop((self.tune, index), None) for index in range(100)])

    def run_plan(self, plan, callback, trials=None):
        """Plan the devices for `plan`, and run it or, if they are given, `trials`."""
        self.allocator.plan_devices(plan)
        self.start_workers({device: device.packing.worker_count for device in self.allocator.devices}, 1)
        self.run_trials(TrialScheduler(trials or plan, self.directory, self.allocator, callback, SweepTimer()))
