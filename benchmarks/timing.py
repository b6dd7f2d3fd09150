"""Measure the time and memory of a Python subprocess, from start to exit."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

MAX_RSS_UNITS_PER_MB = 1e6 if sys.platform == "darwin" else 1e3


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str


def time_command(*arguments, cwd=None):
    """Run the current interpreter with `arguments`, and exit if it fails."""
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"{stdout}{command} failed with exit status {os.waitstatus_to_exitcode(wait_status)}.")
    peak_mb = usage.ru_maxrss / MAX_RSS_UNITS_PER_MB
    return Measurement(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, peak_mb, stdout)
