"""Divides the wall time of a command into phases."""

import time


class SweepTimer:
    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._prepared_time = 0.0
        self._intervals: list[tuple[float, float]] = []
        """The start and end time of each attempt."""

    def end_preparation(self) -> None:
        self._prepared_time = self._prepared_time or time.monotonic()

    def record_attempt(self, seconds: float) -> None:
        """Record an attempt that has just ended, and that took `seconds` on its worker."""
        now = time.monotonic()
        self._intervals.append((now - seconds, now))

    def compute_timings(self) -> dict[str, float]:
        """Return the seconds of each phase until now, and their `total`. Empty if no trial has run.

        `trials` is the time in which at least one trial ran, and `gaps` the time between trials in which none did.
        """
        if not self._intervals:
            return {}
        now, first_time = time.monotonic(), min(self._intervals)[0]
        trial_seconds, last_time = 0.0, first_time
        for start_time, end_time in sorted(self._intervals):
            trial_seconds += max(0, end_time - max(start_time, last_time))
            last_time = max(last_time, end_time)
        return {
            "preparation": self._prepared_time - self._start_time,
            "startup": first_time - self._prepared_time,
            "trials": trial_seconds,
            "gaps": max(0, last_time - first_time - trial_seconds),
            "shutdown": now - last_time,
            "total": now - self._start_time,
        }
