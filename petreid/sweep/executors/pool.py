"""The driver's side of Ray Tune: a pool of workers that stay warm for all the trials of a command."""

import itertools
import os
import subprocess
import sys
import tempfile
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, ClassVar, Literal, Self

from petreid.store.records import Epoch
from petreid.sweep.executors.base import POLL_SECONDS, Executor, build_worker_environment
from petreid.sweep.executors.messages import Event, Task, TuneOptions, WorkerSpec
from petreid.sweep.executors.ray_compat import create_short_temp_directory
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.resources import Device
from petreid.sweep.scheduler import MAX_CRASH_RETRIES, TrialScheduler, Worker

_TRAINING_MODULES = ["petreid.training.trial", "petreid.training.fine_tuning", "torch._dynamo"]
"""What nearly every trial imports. torch's optimizers import the last."""
_CUDA_MODULES = ["torch._inductor.compile_fx"]
_RAY_UNITS = 10_000
_MAX_START_RETRIES = 2
_LOG_TAIL_BYTES = 2000


class WorkerPoolExecutor(Executor):
    """Runs each attempt as a Tune trial, on the worker that the scheduler chooses."""

    trainable: ClassVar[str] = "petreid.sweep.executors.worker:TrialWorker"

    def __init__(self) -> None:
        super().__init__()
        self._tune: TuneProcess | None = None
        self._workers: dict[Worker, WorkerSpec] = {}
        self._stopping: set[Worker] = set()
        self._worker_counts: Mapping[Device, int] = {}
        self._cpus_per_worker = 1
        self._worker_ids = itertools.count()
        self._failed_start_counts: Counter[Device] = Counter()

    @abstractmethod
    def _build_tune_options(self, temp_directory: str) -> TuneOptions:
        """Return the options with which Ray serves `_worker_counts`."""

    @abstractmethod
    def _get_worker_placement(self, device: Device) -> tuple[dict[str, float], str | None]:
        """Return the resources that a worker on `device` reserves from Ray, and the id of its node."""

    def _check_devices(self, scheduler: TrialScheduler) -> None:
        """Disable the devices on which no worker can start any more. This is called while no event arrives."""

    def start_workers(self, worker_counts: Mapping[Device, int], cpus_per_worker: int) -> None:
        self._worker_counts, self._cpus_per_worker = worker_counts, cpus_per_worker
        if self._tune is None:
            temp_directory = self.enter_context(create_short_temp_directory())
            self._tune = self.enter_context(TuneProcess(self._build_tune_options(temp_directory)))
        self._resize_pool()

    def run_trials(self, scheduler: TrialScheduler) -> None:
        assert self._tune is not None
        while not scheduler.is_finished():
            started, obstructing = scheduler.assign_workers(list(self._workers))
            for worker in started:
                self._send_task(worker, "run")
            for worker in obstructing:
                self._stop_worker(worker)
            if received := self._tune.receive_event(POLL_SECONDS):
                worker_id, event = received
                worker = next(worker for worker, spec in self._workers.items() if spec.worker_id == worker_id)
                self._handle_event(worker, event, scheduler)
            else:
                self._check_devices(scheduler)

    def stop_workers(self) -> None:
        if self._tune:
            self._tune.close_input()

    def _handle_event(self, worker: Worker, event: Event, scheduler: TrialScheduler) -> None:
        device = worker.device
        if event.kind == "epoch" and worker.attempt:
            scheduler.report_epoch(worker.attempt, Epoch.model_validate_json(event.text))
            return
        if event.kind == "unusable":
            self._disable_device(scheduler, worker, event.text)
        elif event.kind == "done" and worker.attempt:
            worker.idle_gb = (CUDA_CONTEXT_GB + event.retained_gb) * bool(device.gpu)
            scheduler.finish_attempt(worker, seconds=event.seconds)
        elif event.kind == "done":
            worker.is_ready = True
        else:
            del self._workers[worker]
            if worker.attempt:
                scheduler.finish_attempt(worker, worker_error=f"The worker died: {event.text}")
            elif worker not in self._stopping:
                self._failed_start_counts[device] += 1
                if self._failed_start_counts[device] > MAX_CRASH_RETRIES * max(1, self._worker_counts[device]):
                    self._disable_device(scheduler, worker, f"A worker cannot start: {event.text}")
        self._resize_pool()

    def _disable_device(self, scheduler: TrialScheduler, worker: Worker, reason: str) -> None:
        scheduler.disable_device(worker, reason)
        self._worker_counts = {device: device.packing.worker_count for device in self._worker_counts}
        self._resize_pool()

    def _resize_pool(self) -> None:
        for device, count in self._worker_counts.items():
            workers = [worker for worker in self._workers if worker.device is device]
            for _ in range(count - len(workers)):  # A stopping worker is replaced once its resources are free.
                self._start_worker(device)
            for worker in [worker for worker in workers if worker not in self._stopping][count:]:
                if worker.is_ready and not worker.attempt:
                    self._stop_worker(worker)

    def _start_worker(self, device: Device) -> None:
        worker, (bundle, node_id) = Worker(device), self._get_worker_placement(device)
        self._workers[worker] = WorkerSpec(
            worker_id=next(self._worker_ids),
            bundle=bundle,
            node_id=node_id,
            environment=build_worker_environment(device),
            modules=list_worker_modules(device),
        )
        self._send_task(worker, "start")

    def _stop_worker(self, worker: Worker) -> None:
        worker.is_ready = False
        self._stopping.add(worker)
        self._send_task(worker, "stop")

    def _send_task(self, worker: Worker, action: Literal["start", "run", "stop"]) -> None:
        assert self._tune is not None
        attempt = worker.attempt
        job, resources = (
            (attempt.trial.job.model_dump_json(), attempt.resources.model_dump_json()) if attempt else ("", "")
        )
        self._tune.send_task(Task(worker=self._workers[worker], action=action, job=job, resources=resources))


class TuneProcess:
    """The subprocess that runs `petreid.sweep.executors.tune`. Use it as a context manager."""

    def __init__(self, options: TuneOptions) -> None:
        self._options = options
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._start_retry_count = _MAX_START_RETRIES
        """The remaining retries, which is 0 from the first event on."""
        self._initial_tasks: list[Task] = []
        self._start_process()

    def _start_process(self) -> None:
        Path(self._options.temp_directory).mkdir(mode=0o700, exist_ok=True)  # A failed process deletes it.
        # Workers set their own thread counts. At import, a BLAS library would start a thread for every core.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "petreid.sweep.executors.tune", self._options.model_dump_json()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches only the driver, which then closes the input.
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        threading.Thread(target=self._read_output, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close_input()
        self._process.wait()
        self._log.close()

    def send_task(self, task: Task) -> None:
        if self._start_retry_count:
            self._initial_tasks.append(task)
        with suppress(BrokenPipeError):  # `receive_event` reports why the process ended.
            self._input.write(task.model_dump_json().encode() + b"\n")
            self._input.flush()

    def receive_event(self, timeout_seconds: float) -> tuple[int, Event] | None:
        """Return the next event with its worker's id, or ``None`` after the timeout."""
        try:
            line = self._lines.get(timeout=timeout_seconds)
        except Empty:
            return None
        if not line and self._start_retry_count:
            self._restart_process()
            return None
        self._start_retry_count = 0
        if not line:
            self._log.seek(0)
            log_tail = self._log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()
            raise ChildProcessError(f"Ray stopped unexpectedly. Run the command again to resume.\n{log_tail}")
        worker_id, _, event = line.partition(b" ")
        return int(worker_id), Event.model_validate_json(event)

    def close_input(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()

    def _restart_process(self) -> None:
        """Start Ray again. Its timeouts for a node's start are fixed, and a busy machine can exceed them."""
        self.close_input()
        self._process.wait()
        tasks, self._initial_tasks = self._initial_tasks, []
        self._start_retry_count -= 1
        self._start_process()
        for task in tasks:
            self.send_task(task)

    def _read_output(self) -> None:
        with self._output:
            for line in self._output:
                self._lines.put(line)
        self._lines.put(b"")


def list_worker_modules(device: Device) -> list[str]:
    return _TRAINING_MODULES + _CUDA_MODULES * bool(device.gpu and device.gpu.device_type == "cuda")


def compute_ray_fraction(amount: int, worker_count: int) -> float:
    """Divide `amount` of a resource among `worker_count` workers, rounding down to Ray's unit so that all fit."""
    return amount * _RAY_UNITS // worker_count / _RAY_UNITS
