import re
from types import SimpleNamespace

import pytest
import torch

from petreid.models.encoder import Encoder
from petreid.sweep import reporting
from tests import harness

CONSTANT_EPOCH_COST = {
    "augment.views": "unlimited",
    "batch.p": 4,
    "batch.k": 4,
    "train.epochs": 12,
    "train.frozen_epochs": 4,
}


@pytest.fixture
def measure_eta_ratios(pets, tmp_path, monkeypatch):
    """A function that trains a trial, and returns the printed remaining time over the actual one, by epoch.

    Time is simulated: it advances with the number of images that pass through an encoder.
    """
    clock, printed, forward = SimpleNamespace(now=0), [], Encoder.forward_with_blocks

    def forward_and_advance_clock(encoder, images, *args):
        clock.now += len(images) * (3 if torch.is_grad_enabled() else 1)
        return forward(encoder, images, *args)

    monkeypatch.setattr(Encoder, "forward_with_blocks", forward_and_advance_clock)
    monkeypatch.setattr(reporting, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(reporting, "print_message", lambda *lines: printed.append((lines[0], clock.now)))
    monkeypatch.setattr(reporting, "format_duration", str)
    monkeypatch.setattr(reporting, "_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(reporting, "_MIN_TRIAL_FLOPS", 1)

    def run_trial(output_name):
        printed.clear()
        harness.run_test_trial(pets, tmp_path / output_name, CONSTANT_EPOCH_COST, cache=tmp_path / "cache")
        return {
            int(match[1]): float(match[2]) / (clock.now - print_time)
            for line, print_time in printed
            if (match := re.search(r"epoch (\d+),.* about (\S+) left", line)) and print_time < clock.now
        }

    return run_trial


def test_eta_is_accurate_in_frozen_and_unfrozen_epochs_with_a_cold_or_warm_cache(measure_eta_ratios):
    cold, warm = measure_eta_ratios("cold"), measure_eta_ratios("warm")
    assert [cold[epoch] for epoch in range(2, 9)] == pytest.approx([1] * 7, abs=0.15)
    assert [warm[epoch] for epoch in range(5, 9)] == pytest.approx([1] * 4, abs=0.15)
