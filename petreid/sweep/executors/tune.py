"""The process that runs Ray Tune for a driver. It reads tasks from standard input, and writes events to its output.

As a separate process, it starts Ray while the driver reads the photos. It ends Ray when its input closes, so also when
the driver is killed. The output directory is the record, so Tune's state is discarded.
"""

import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pkgutil import resolve_name
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TextIO

import psutil

from petreid.sweep.executors import ray_compat
from petreid.sweep.executors.messages import Event, Task, TuneOptions

_REPLY_TIMEOUT_SECONDS = 0.1
"""How long Tune's loop waits for the task that follows a finished one. It is the loop's own polling interval."""
_KILL_TIMEOUT_SECONDS = 10


def serve_driver(options: TuneOptions) -> None:
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Anything that Ray prints would corrupt the events.
    tasks: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_read_tasks, args=(tasks, options.temp_directory), daemon=True).start()
    if len(options.gpu_uuids) > 1:  # Ray needs an entry for each GPU, and one index can select several MIG slices.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(options.gpu_uuids)
    with (
        ray_compat.connect_ray(address=options.address)
        if options.address
        else ray_compat.start_private_ray(
            options.temp_directory, options.prestarted_count, len(options.gpu_uuids), options.preloaded_modules
        )
    ):
        _run_tuner(options, _TaskForwarder(tasks, events))


def _run_tuner(options: TuneOptions, forwarder: "_TaskForwarder") -> None:
    """Run each task as a Tune trial, forever. This imports Ray, so it must follow the private start."""
    from ray import tune

    class TaskSearcher(ray_compat.StatelessPickleMixin, tune.search.Searcher):  # type: ignore[misc]
        def __init__(self, forwarder: _TaskForwarder) -> None:
            super().__init__()
            self._forwarder = forwarder

        def suggest(self, trial_id: str) -> dict[str, str] | None:
            return self._forwarder.take_task(trial_id)

        def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
            self._forwarder.send_events(trial_id, result["events"], is_last=False)

        def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
            if result and not error:  # Otherwise the error callback is called, with the reason.
                self._forwarder.send_events(trial_id, result["events"], is_last=True)

        def save(self, checkpoint_path: str) -> None:
            pass

    def build_placement_group(config: dict[str, str]) -> tune.PlacementGroupFactory:
        """Tune reuses an actor for an equal request, so the name selects the worker."""
        worker = Task.model_validate_json(config["task"]).worker
        selector = [{"ray.io/node-id": worker.node_id}] if worker.node_id else None
        return tune.PlacementGroupFactory([worker.bundle], name=str(worker.worker_id), bundle_label_selector=selector)

    with ray_compat.configure_tune():
        tune.Tuner(
            tune.with_resources(resolve_name(options.trainable), build_placement_group),
            tune_config=tune.TuneConfig(
                search_alg=TaskSearcher(forwarder),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=options.temp_directory,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[ray_compat.create_worker_error_callback(forwarder.send_worker_error)],
            ),
        ).fit()


class _TaskForwarder:
    """Gives Tune the driver's tasks, and the driver their events."""

    def __init__(self, tasks: SimpleQueue[str], events: TextIO) -> None:
        self._tasks, self._events = tasks, events
        self._worker_ids: dict[str, int] = {}
        """By Tune's trial id, the worker of each unfinished task."""
        self._expects_reply = False

    def take_task(self, trial_id: str) -> dict[str, str] | None:
        """Return the config of the next Tune trial. Tune polls only once a second while idle, so this blocks then."""
        timeout = _REPLY_TIMEOUT_SECONDS * self._expects_reply if self._worker_ids else None
        self._expects_reply = False
        try:
            task = self._tasks.get(timeout=timeout)
        except Empty:
            return None
        self._worker_ids[trial_id] = Task.model_validate_json(task).worker.worker_id
        return {"task": task}

    def send_events(self, trial_id: str, lines: str, *, is_last: bool) -> None:
        if (worker_id := self._worker_ids.get(trial_id)) is None:  # Tune can report one failure twice.
            return
        self._events.writelines(f"{worker_id} {line}\n" for line in lines.split("\n"))
        self._events.flush()
        if is_last:
            del self._worker_ids[trial_id]
            self._expects_reply = True

    def send_worker_error(self, trial_id: str, reason: str) -> None:
        self.send_events(trial_id, Event(kind="died", text=reason).model_dump_json(), is_last=True)


def _read_tasks(tasks: SimpleQueue[str], temp_directory: str) -> NoReturn:
    for line in sys.stdin.buffer:
        tasks.put(line.decode())
    _kill_process_tree(temp_directory)


def _kill_process_tree(temp_directory: str) -> NoReturn:
    """End this process and its descendants. `ray.shutdown` takes seconds, and no state of Ray is worth keeping."""
    processes, deadline = psutil.Process().children(recursive=True), time.monotonic() + _KILL_TIMEOUT_SECONDS
    for process in reversed(processes):
        with suppress(psutil.Error):
            process.kill()
    for process in processes:  # Until a worker has exited, it holds its GPU memory and its trial's lock.
        with suppress(psutil.Error):
            while (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ) and time.monotonic() < deadline:
                time.sleep(0.005)
    shutil.rmtree(temp_directory, ignore_errors=True)
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)  # Includes any process that Ray started since the list was made.
    os._exit(0)


if __name__ == "__main__":
    tune_options = TuneOptions.model_validate_json(sys.argv[1])
    try:
        serve_driver(tune_options)
    except BaseException:
        traceback.print_exc()
    _kill_process_tree(tune_options.temp_directory)
