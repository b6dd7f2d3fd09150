"""Every use of Ray's private API and undocumented behavior, each with its reason. Review it on each Ray upgrade.

A plain ``ray.init()`` listens on the network, looks up a route to a public DNS server, and queries cloud metadata
addresses, even with usage statistics and the dashboard disabled. `configure_private_ray` prevents all three.

Ray reads several environment variables on import, so this module imports it only inside functions, after setting them.
"""

import functools
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from petreid.errors import InputError

_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",  # Sends no usage report.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working directory.
    "TUNE_DISABLE_AUTO_INIT": "1",  # Tune would call a plain `ray.init()` if Ray were not connected.
}
_PRIVATE_NODE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this restricts a Linux node to loopback too.
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other program starves the trials.
}
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The output directory already records every epoch.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune would catch Ctrl-C and return normally.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # Tune's experiment state is never restored.
    "TUNE_WARN_THRESHOLD_S": "1000000",  # Waiting for the driver's next task blocks Tune's loop, which would warn.
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner at any verbosity.
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # With a custom searcher, Tune would start one worker at a time.
}
_AUTH_ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
"""Denies access to the machine's other users. The token is a constant because Ray reads it once per process."""
_OBJECT_STORE_BYTES = 100 * 2**20
"""Small, because trials exchange data through the cache, not through Ray."""
_MAX_TEMP_ROOT_BYTES = 24
"""A Unix socket path has at most 103 bytes. The directory name and Ray's session paths use the rest."""


class StatelessPickleMixin:
    """Pickles as an empty object. Tune pickles its searcher and callbacks for a restore, which petreid never uses."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


@contextmanager
def start_private_ray(
    temp_directory: str, cpu_count: int, gpu_count: int, preloaded_modules: Sequence[str] = ()
) -> Iterator[None]:
    """Run a single-node Ray that is authenticated, and uses only loopback.

    It starts `cpu_count` idle worker processes at once, which import `preloaded_modules`.
    """
    with patch.dict(os.environ, _AUTH_ENVIRONMENT), configure_private_ray(), ExitStack() as stack:
        from ray._private.node import Node

        if preloaded_modules:
            os.environ.update(
                RAY_preload_python_modules="petreid.sweep.executors.preload",
                PETREID_PRELOAD=" ".join(preloaded_modules),
                RAY_kill_idle_workers_interval_ms="0",  # Ray would kill some before Tune has requested them.
            )
        for name in ("start_monitor", "start_log_monitor"):  # The autoscaler and the log forwarder have no work.
            stack.enter_context(patch.object(Node, name, lambda *_: None))
        with connect_ray(
            address="local",
            temp_directory=temp_directory,
            include_dashboard=False,
            num_cpus=cpu_count,
            num_gpus=gpu_count,
            object_store_memory=_OBJECT_STORE_BYTES,
        ):
            yield


@contextmanager
def configure_private_ray() -> Iterator[None]:
    """Restrict any Ray node that this process starts within the block to loopback."""
    with patch.dict(os.environ, _DRIVER_ENVIRONMENT | _PRIVATE_NODE_ENVIRONMENT):
        from ray._private import node, ray_constants

        with (
            # If the user has imported Ray, it has already read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER.
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # The API server is the process that queries the cloud metadata addresses.
            patch.object(node.Node, "start_api_server", lambda *_, **__: None),
        ):
            yield


@contextmanager
def connect_ray(*, address: str, temp_directory: str | None = None, **init_options: Any) -> Iterator[None]:
    """Call ``ray.init`` on entry and ``ray.shutdown`` on exit, keeping the process's SIGTERM handler.

    `temp_directory` holds the sockets and logs of a new local node. Only a private keyword of ``ray.init`` sets it.
    """
    if temp_directory:
        init_options["_temp_dir"] = temp_directory
    with patch.dict(os.environ, _DRIVER_ENVIRONMENT):
        import ray
        from ray._private import ray_constants, utils

        if ray.is_initialized():
            raise InputError("Ray is already running in this process. Call ray.shutdown() first.")
        try:
            with (
                _defer_sigterm(),
                # Ray would replace the handler that makes SIGTERM stop a command as Ctrl-C does.
                patch.object(utils, "set_sigterm_handler", lambda handler: None),
                # If the user has imported Ray, it has already read the environment variable of this name.
                patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            ):
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **init_options)
            yield
        finally:
            ray.shutdown()


@contextmanager
def create_short_temp_directory() -> Iterator[str]:
    """Create a temporary directory whose path is short enough for Ray's Unix sockets."""
    default_root = tempfile.gettempdir()
    # On Windows, which has no /tmp, Ray uses TCP sockets, so the length is not limited.
    is_usable = sys.platform == "win32" or len(os.fsencode(default_root)) <= _MAX_TEMP_ROOT_BYTES
    directory = tempfile.mkdtemp(prefix="pr-", dir=default_root if is_usable else "/tmp")
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def configure_tune() -> Iterator[None]:
    """Disable Tune's console output, log files, experiment snapshots and SIGINT handler, and keep idle workers."""
    import ray
    from ray.tune.execution import class_cache, tune_controller
    from ray.tune.utils.object_cache import _ObjectCache

    class PersistentActorCache(_ObjectCache):  # type: ignore[misc]
        """Tune would end an idle actor unless a trial is already pending for it."""

        def cache_object(self, key: Any, obj: Any) -> bool:
            self.increase_max(key)
            return bool(super().cache_object(key, obj))

        def flush_cached_objects(self, force_all: bool = False) -> Iterator[Any]:
            yield from super().flush_cached_objects(force_all) if force_all else ()

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    create_actor_class = functools.cache(ray.remote)
    with (
        patch.dict(os.environ, _TUNE_ENVIRONMENT),
        patch.object(tune_controller, "_ObjectCache", PersistentActorCache),
        # Tune would give its actors a runtime environment, so that Ray could not use its prestarted processes.
        patch.object(class_cache._ActorClassCache, "get", lambda _, trainable: create_actor_class(trainable)),
    ):
        yield


def create_worker_error_callback(on_error: Callable[[str, str], None]) -> Any:
    """Return a Tune callback that calls `on_error` with Tune's trial id and the reason why its worker died.

    A searcher is told only that a trial failed: the reason is on Tune's internal `Trial`, which only a callback gets.
    Tune adds its printing `TrialProgressCallback` unless it is given one, so this callback subclasses and mutes it.
    """
    from ray.tune.progress_reporter import TrialProgressCallback

    class WorkerErrorCallback(StatelessPickleMixin, TrialProgressCallback):  # type: ignore[misc]
        def __init__(self, handler: Callable[[str, str], None]) -> None:
            self._handler = handler  # Not a closure variable, which would be pickled with the class.

        def on_trial_result(self, **info: Any) -> None:
            pass

        def on_trial_complete(self, **info: Any) -> None:
            pass

        def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
            error = trial.get_pickled_error()
            reason = str(getattr(error, "cause", error) or "no reason given")
            self._handler(trial.trial_id, reason.strip().split("\n")[0])

    return WorkerErrorCallback(on_error)


def keep_working_directory() -> None:
    """Call this on a worker, to stop Tune from changing to each trial's temporary directory."""
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"


def is_omp_num_threads_from_ray() -> bool:
    """Detect the pair `OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore`, which `ray exec` and `ray submit` export."""
    return os.environ.get("OMP_NUM_THREADS") == "1" and os.environ.get("PYTHONWARNINGS") == "ignore"


@contextmanager
def _defer_sigterm() -> Iterator[None]:
    """Deliver SIGTERM only after the block, because Ray crashes if its startup is interrupted."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, frame: received.append(signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if received:
        signal.alarm(0)  # Ray's native handler may also have run, and set an alarm that would abort this process.
        signal.raise_signal(signal.SIGTERM)
