"""The interface through which progress output and searchers observe a run."""

from collections.abc import Iterable

from petreid.store.records import Epoch, TrialRecord
from petreid.sweep.planner import PlannedTrial
from petreid.training.job import ResourceAllocation


class TrialCallback:
    """Override the hooks that you need. They run in the driver process, one at a time, whatever the executor."""

    def on_trial_start(self, trial: PlannedTrial, resources: ResourceAllocation) -> None:
        """Called when an attempt is handed to a worker. Each retry is a new attempt."""

    def on_epoch_end(self, trial: PlannedTrial, epoch: Epoch) -> None:
        """Called after each epoch. A resumed trial starts at its checkpoint, so an epoch may be absent or repeated."""

    def on_trial_retry(self, trial: PlannedTrial, reason: str) -> None:
        """Called when an attempt failed and the trial is queued again."""

    def on_trial_end(self, trial: PlannedTrial, record: TrialRecord) -> None:
        """Called once, after the trial's last attempt, whatever `record.status` is."""

    def on_point_skip(self, reason: str) -> None:
        """Called when a search samples an invalid combination of settings, which never becomes a trial."""

    def on_device_notice(self, message: str) -> None:
        """Called when a device turns out to be unusable, or when the trials first wait for another command."""


class CallbackList(TrialCallback):
    """Forwards each event to several callbacks, in order."""

    def __init__(self, callbacks: Iterable[TrialCallback]) -> None:
        self._callbacks = list(callbacks)

    def on_trial_start(self, trial: PlannedTrial, resources: ResourceAllocation) -> None:
        for callback in self._callbacks:
            callback.on_trial_start(trial, resources)

    def on_epoch_end(self, trial: PlannedTrial, epoch: Epoch) -> None:
        for callback in self._callbacks:
            callback.on_epoch_end(trial, epoch)

    def on_trial_retry(self, trial: PlannedTrial, reason: str) -> None:
        for callback in self._callbacks:
            callback.on_trial_retry(trial, reason)

    def on_trial_end(self, trial: PlannedTrial, record: TrialRecord) -> None:
        for callback in self._callbacks:
            callback.on_trial_end(trial, record)

    def on_point_skip(self, reason: str) -> None:
        for callback in self._callbacks:
            callback.on_point_skip(reason)

    def on_device_notice(self, message: str) -> None:
        for callback in self._callbacks:
            callback.on_device_notice(message)
