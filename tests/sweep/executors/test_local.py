import ipaddress
import json
import os
import re
import signal
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import create_autospec

import pandas as pd
import psutil
import pytest

from petreid.store.output_directory import OutputDirectory
from petreid.sweep.callbacks import TrialCallback
from petreid.sweep.executors.local import LocalRayExecutor
from petreid.sweep.executors.messages import TuneOptions
from petreid.sweep.executors.pool import TuneProcess
from petreid.sweep.scheduler import TrialScheduler
from petreid.sweep.timing import SweepTimer
from tests import harness
from tests.sweep.executors.fake_worker import EPOCH_COUNT
from tests.sweep.isolation import run_in_network_namespace
from tests.sweep.machines import make_gpu, make_gpu_allocator, plan_paper_trials

FAILING_LOSSES = """
import torch

class Raises(torch.nn.Module):
    def __init__(self, classes, dim):
        super().__init__()

    def forward(self, embeddings, labels):
        raise ValueError("no [red]good")

class Diverges(Raises):
    def forward(self, embeddings, labels):
        return embeddings.sum() * float("nan")
"""


def test_sweep_runs_end_to_end_on_local_ray(pets, tmp_path):
    """Covers relative paths, spaces, a long TMPDIR, two failing trials, and a plug-in that workers cannot import."""
    (tmp_path / "my losses.py").write_text(FAILING_LOSSES)
    (long_directory := tmp_path / ("t" * 90)).mkdir()
    sweep = [*harness.PETREID, "sweep", *harness.build_arguments(pets, "my runs", {"dve.weight": 0.2})]
    losses = "loss=arcface,circle,my losses.py:Raises,my losses.py:Diverges"
    env = {"TMPDIR": str(long_directory)}
    first_run = harness.run_subprocess(*sweep, "--vary", losses, status=1, cwd=tmp_path, env=env)
    assert "6 planned, 0 already done" in first_run.stdout
    assert first_run.stderr == ""
    assert re.search(r"^Time: .*% in trials \(preparation", first_run.stdout, re.MULTILINE)
    (study,) = OutputDirectory.open(tmp_path / "my runs").read_studies()
    assert 0 < study.timings["trials"] < study.timings["total"]

    results = pd.read_parquet(tmp_path / "my runs" / "results.parquet")
    failed = results[results["status"] == "failed"]
    assert sorted(failed["error"]) == ["FloatingPointError: the loss is nan in epoch 1", "ValueError: no [red]good"]
    assert failed["val_map"].isna().all()
    assert (results["status"] == "done").sum() == 4

    for loss in ("arcface", "circle"):
        expected = harness.run_test_trial(pets, tmp_path / "in process", {"dve.weight": 0.2, "loss": loss})
        harness.assert_same_result(OutputDirectory.open(tmp_path / "my runs").get_trial(expected.path.name), expected)

    sweep += ["--vary", "loss=arcface,circle"]
    second_run = harness.run_subprocess(sys.executable, "-X", "importtime", *sweep[1:], cwd=tmp_path)
    assert "4 already done, 0 to run" in second_run.stdout
    assert not re.search(r"\| +(torch|ray)$", second_run.stderr, re.MULTILINE)
    dry_run = harness.run_subprocess(*sweep, "--seeds", "42,7", "--dry-run", cwd=tmp_path)
    assert "4 already done, 2 to run" in dry_run.stdout


def test_local_ray_listens_and_connects_only_on_loopback(request, pets, tmp_path):
    if run_in_network_namespace(request, pets, tmp_path, "strace"):
        return
    (tmp_path / "home").mkdir()  # Without ray_bootstrap_config.yaml, which would prevent the metadata requests itself.
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg,listen", "-yy", "-s0"]
    sweep = [*harness.PETREID, "sweep", "--no-baselines", *harness.build_arguments(pets, tmp_path / "runs")]
    harness.run_subprocess(*strace, "-o", tmp_path / "calls", *sweep, env={"HOME": str(tmp_path / "home")})

    calls = (tmp_path / "calls").read_text()
    listeners = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?:\d+\]>", calls)
    destinations = re.findall(r'(?:connect|send\w+)\(.*?(?:inet_addr\(|AF_INET6, )"(.+?)"', calls)
    assert len(listeners) >= 3 <= len(destinations)
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in listeners + destinations}
    assert all(address.is_loopback for address in addresses), addresses
    assert not list((tmp_path / "home").iterdir())


def test_workers_keep_their_gpu_and_process_across_phases_and_are_replaced_if_they_die(tmp_path, monkeypatch):
    """Two workers run on each of two logical GPUs."""
    monkeypatch.setenv("PETREID_TEST_CONCURRENCY", "4")
    monkeypatch.setattr(LocalRayExecutor, "trainable", "tests.sweep.executors.fake_worker:LoggingWorker")
    gpus, directory = [make_gpu(8), make_gpu(8)], OutputDirectory.create(tmp_path)
    allocator, callback = make_gpu_allocator(gpus, gpus_per_trial=0.5), create_autospec(TrialCallback, instance=True)
    (tmp_path / "attempts").mkdir()

    def run_phase(executor, points):
        plan = [
            replace(trial, job=trial.job.model_copy(update={"output_directory": tmp_path}))
            for trial in plan_paper_trials(points)
        ]
        allocator.plan_devices(plan)
        executor.start_workers({device: device.packing.worker_count for device in allocator.devices}, 1)
        executor.run_trials(TrialScheduler(plan, directory, allocator, callback, SweepTimer()))
        return [json.loads((tmp_path / "attempts" / trial.job.trial).read_text()) for trial in plan]

    with LocalRayExecutor() as executor:
        executor.machines = [allocator.devices[0].machine]
        executor.start_workers(allocator.guess_worker_counts(8), 1)
        executor._tune._process.kill()  # Ray's first start fails.
        first = run_phase(executor, [{"seed": seed, "batch.p": size} for seed in range(4) for size in (4, 10)])
        gpu_by_pid = {entry["pid"]: entry["gpu"] for entry in first}
        assert Counter(gpu_by_pid.values()) == {gpu.uuid: 2 for gpu in gpus}
        assert {(entry["ray_gpus"], entry["directory"]) for entry in first} == {(1, str(Path.cwd()))}
        assert callback.on_epoch_end.call_count == 8 * EPOCH_COUNT
        assert any(entry["is_prestarted"] for entry in first)

        second = run_phase(executor, [{"seed": seed} for seed in range(10, 14)])
        assert {entry["pid"]: entry["gpu"] for entry in second} == gpu_by_pid

        for pid in gpu_by_pid:  # They are idle, so Tune notices only when it gives them a task.
            os.kill(pid, signal.SIGKILL)
        third = run_phase(executor, [{"seed": seed} for seed in range(20, 24)])
        assert callback.on_trial_retry.call_count == 4
        assert not {entry["pid"] for entry in third} & gpu_by_pid.keys()
        workers = [psutil.Process(entry["pid"]) for entry in third]
    assert not psutil.wait_procs(workers, timeout=30)[1]


def test_tune_process_that_never_starts_reports_its_error(tmp_path, monkeypatch):
    (interpreter := tmp_path / "python").write_text("#!/bin/sh\necho no Ray >&2\n")
    interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    with TuneProcess(TuneOptions(temp_directory=str(tmp_path / "ray"), trainable="", address=None)) as process:
        assert [process.receive_event(60), process.receive_event(60)] == [None, None]
        with pytest.raises(ChildProcessError, match=r"(?s)stopped unexpectedly.*(\nno Ray){3}"):
            process.receive_event(60)
