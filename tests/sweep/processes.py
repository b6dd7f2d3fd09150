"""Runs a command in the background, and tracks every process that it starts."""

import os
import subprocess
import time
import uuid
from contextlib import suppress

import psutil

from petreid.store.output_directory import OutputDirectory

_MARKER_VARIABLE = "PETREID_TEST_MARKER"


class BackgroundCommand:
    """Identifies its processes by an environment variable, which they keep when they are orphaned."""

    def __init__(self, command, log_path, env=None):
        self._marker, self.log_path = uuid.uuid4().hex, log_path
        environment = os.environ | {_MARKER_VARIABLE: self._marker, "SPT_NOENV": "1"} | (env or {})
        with log_path.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def list_processes(self):
        """Return the command's process and its descendants."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARKER_VARIABLE) == self._marker:
                    processes.append(process)
        return processes

    def wait_until(self, condition):
        """Wait for `condition`, and fail if the command exits first."""
        _poll_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_path.read_text()

    def wait_for_exit(self, expected_status):
        """Check the exit status and that no descendant survives, and return the log."""
        assert self.process.wait(600) == expected_status, self.log_path.read_text()
        _poll_until(lambda: not self.list_processes(), timeout_seconds=45)
        return self.log_path.read_text()


def count_saved_epochs(output_path):
    return sum(len(record.epochs) for record in OutputDirectory(output_path).read_records())


def _poll_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.05)
