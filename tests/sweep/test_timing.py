from types import SimpleNamespace

from petreid.sweep import timing


def test_timer_counts_overlapping_trials_once(monkeypatch):
    times = iter([100, 102, 111, 113, 120, 121])
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: next(times)))
    timer = timing.SweepTimer()
    timer.end_preparation()
    assert timer.compute_timings() == {}
    for seconds in (4, 8, 6):  # From 107 to 111, from 105 to 113, and from 114 to 120.
        timer.record_attempt(seconds)
    expected = {"preparation": 2, "startup": 3, "trials": 14, "gaps": 1, "shutdown": 1, "total": 21}
    assert timer.compute_timings() == expected
