"""The interface between the scheduler and the machines that run its trials."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import ClassVar

from petreid.config.hardware import Machine
from petreid.sweep.planner import PlannedTrial
from petreid.sweep.resources import Device
from petreid.sweep.scheduler import TrialScheduler

POLL_SECONDS = 0.25
"""The interval at which an executor checks for GPU memory that another command has released."""


class Executor(ExitStack, ABC):
    """Runs trials. Use it as a context manager: it releases its processes and connections on exit."""

    is_sequential: ClassVar[bool] = False
    """Whether trials run one at a time."""
    description: str
    """Where trials run, as the plan prints it."""
    machines: Sequence[Machine]

    def check_file_access(self, plan: Sequence[PlannedTrial]) -> None:
        """Raise `InputError` if some machine cannot access the photos, weights or output directory of `plan`."""

    @abstractmethod
    def start_workers(self, worker_counts: Mapping[Device, int], cpus_per_worker: int) -> None:
        """Start or stop workers in the background until each device has its count. The others stay warm."""

    @abstractmethod
    def run_trials(self, scheduler: TrialScheduler) -> None:
        """Run the scheduler's trials until none is queued or running."""

    def stop_workers(self) -> None:
        """Begin to stop the workers, without waiting. No trial can run afterwards."""


def build_worker_environment(device: Device) -> dict[str, str]:
    """Return the environment variables that a process must set before it uses `device`."""
    if not (device.gpu and device.gpu.is_nvidia):
        return {}
    selection = {"CUDA_VISIBLE_DEVICES": device.gpu.uuid} if len(device.machine.gpus) > 1 else {}
    return selection | get_allocator_environment()


def get_allocator_environment() -> dict[str, str]:
    """Return the variable that lets torch's CUDA allocator grow segments, so that it wastes less of its limit."""
    is_configured = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    return {} if is_configured or sys.platform != "linux" else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
