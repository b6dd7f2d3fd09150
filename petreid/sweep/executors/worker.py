"""Tune's trainable: a process that runs trials one after another, and keeps their weights and compiled code."""

import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from ray import tune

from petreid.errors import InputError
from petreid.store.records import Epoch
from petreid.sweep.executors.messages import Event, Task, WorkerSpec
from petreid.sweep.executors.ray_compat import keep_working_directory
from petreid.training.job import Job, ResourceAllocation


class TrialWorker(tune.Trainable):  # type: ignore[misc]
    """Runs its tasks in one thread, and reports from another, so that a trial never waits for the driver."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        keep_working_directory()
        super().__init__(*args, **kwargs)

    def setup(self, config: dict[str, str]) -> None:
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._events: SimpleQueue[Event | BaseException] = SimpleQueue()
        threading.Thread(target=self._run_tasks, daemon=True).start()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, str]) -> bool:
        self._tasks.put(Task.model_validate_json(new_config["task"]))
        return True

    def step(self) -> dict[str, Any]:
        """Wait for an event, and return all that are queued. If this raises, Tune ends the process."""
        events: list[Event] = []
        while not events or not self._events.empty():
            event = self._events.get()
            if isinstance(event, BaseException):
                raise RuntimeError(f"{type(event).__name__}: {event}") from None
            events.append(event)
        return {"events": "\n".join(event.model_dump_json() for event in events), "done": events[-1].kind != "epoch"}

    def warm_up(self, spec: WorkerSpec) -> None:
        from petreid.sweep.executors.preload import import_modules  # The Tune process must not preload torch.

        import_modules(spec.modules)

    def run_attempt(self, job: Job, resources: ResourceAllocation, on_epoch: Callable[[Epoch], None]) -> Event:
        """Return the attempt's last event."""
        from threadpoolctl import threadpool_limits

        from petreid.training import resource_limits
        from petreid.training.trial import run_trial

        if resources.gpu:
            try:
                resource_limits.require_gpu(resources)
            except InputError as error:
                return Event(kind="unusable", text=str(error))
        start_time = time.perf_counter()
        with threadpool_limits(resources.threads, user_api="blas"):
            record = run_trial(job, resources, on_epoch)
        seconds = time.perf_counter() - start_time
        if not resources.gpu:
            return Event(kind="done", seconds=seconds)
        if record.status == "failed":
            resource_limits.require_gpu(resources)  # A kernel error corrupts the context, and this ends the worker.
            resource_limits.release_gpu_memory(resources)  # Until now, the traceback held the trial's tensors.
        return Event(kind="done", seconds=seconds, retained_gb=resource_limits.measure_reserved_gb(resources))

    def _run_tasks(self) -> None:
        try:
            while True:
                self._events.put(self._run_task(self._tasks.get()))
        except BaseException as error:
            self._events.put(error)

    def _run_task(self, task: Task) -> Event:
        if task.action == "stop":
            os._exit(0)  # The driver learns of it only once the process has ended, and so freed its GPU memory.
        if task.action == "start":
            os.environ.update(task.worker.environment)
            self.warm_up(task.worker)
            return Event(kind="done")
        job, resources = Job.model_validate_json(task.job), ResourceAllocation.model_validate_json(task.resources)
        return self.run_attempt(
            job, resources, lambda epoch: self._events.put(Event(kind="epoch", text=epoch.model_dump_json()))
        )
