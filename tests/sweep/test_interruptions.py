import os
import signal
import subprocess

import pandas as pd
import pytest

from petreid.store.output_directory import OutputDirectory
from tests import harness
from tests.sweep.processes import BackgroundCommand, count_saved_epochs

LONG_TRAINING = {
    "train.epochs": 40,
    "train.patience": 40,
    "train.frozen_epochs": 2,
    "train.steps": 1,
    "checkpoint.seconds": 0,
}

COUNTING_LOSS = """
import os
from petreid.losses.arcface import ArcFace

def count_training(classes, dim):
    with open(os.environ["COUNTER_PATH"], "a") as file:
        file.write("x")
    return ArcFace(classes, dim, margin=0.5, scale=64)
"""

DISK_FILLING_LOSS = """
import shutil
from pathlib import Path
from petreid.losses.arcface import ArcFace

def fill_disk(classes, dim, *, disk: str):
    if not Path(disk, "filler").exists():
        Path(disk, "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
    return ArcFace(classes, dim, margin=0.5, scale=64)
"""


def test_sweep_resumes_exactly_after_a_signal_or_a_killed_worker(pets, tmp_path):
    output_path = tmp_path / "runs"
    sweep = [*harness.PETREID, "sweep", "--no-baselines", *harness.build_arguments(pets, output_path, LONG_TRAINING)]

    def wait_for_two_epochs(command):
        initial_count = count_saved_epochs(output_path)
        command.wait_until(lambda: count_saved_epochs(output_path) >= initial_count + 2)
        return count_saved_epochs(output_path)

    for send_signal, signal_number, expected_status in [
        (os.killpg, signal.SIGINT, 130),
        (os.kill, signal.SIGTERM, 130),
        (os.kill, signal.SIGKILL, -9),
    ]:
        with BackgroundCommand(sweep, tmp_path / "log") as command:
            saved_count = wait_for_two_epochs(command)
            assert len(command.list_processes()) > 3
            send_signal(command.process.pid, signal_number)
            assert "Traceback" not in command.wait_for_exit(expected_status)
        assert 40 > count_saved_epochs(output_path) >= saved_count
        assert pd.read_parquet(output_path / "results.parquet")["status"].tolist() == ["unfinished"]

    with BackgroundCommand(sweep, tmp_path / "log") as command:
        wait_for_two_epochs(command)
        (worker,) = [
            process for process in command.list_processes() if "ray::ResourceTrainable" in " ".join(process.cmdline())
        ]
        worker.kill()
        assert "lost its worker" in command.wait_for_exit(0)
    expected = harness.run_test_trial(pets, tmp_path / "uninterrupted", LONG_TRAINING | {"checkpoint.seconds": 60})
    harness.assert_same_result(OutputDirectory.open(output_path).get_trial(expected.path.name), expected)


def test_concurrent_commands_on_one_output_directory_train_each_trial_once(pets, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING_LOSS)
    overrides, output_path = {"loss": f"{tmp_path}/counting.py:count_training", "train.epochs": 6}, tmp_path / "runs"
    train = [*harness.PETREID, "train", "--seeds", "1,2,3", *harness.build_arguments(pets, output_path, overrides)]
    env = {"COUNTER_PATH": str(tmp_path / "counter")}
    with (
        BackgroundCommand(train, tmp_path / "first", env) as first,
        BackgroundCommand(train, tmp_path / "second", env) as second,
    ):
        first.wait_until(lambda: (tmp_path / "counter").exists())
        clean = harness.run_subprocess(*harness.PETREID, "clean", output_path, status=2)
        assert "A petreid command is running" in clean.stderr
        first.wait_for_exit(0)
        second.wait_for_exit(0)
    assert (tmp_path / "counter").read_text() == "xxx"
    assert pd.read_parquet(output_path / "results.parquet")["status"].tolist() == ["done"] * 3


@pytest.mark.parametrize("full_directory", ["cache", "runs"])
def test_full_disk_gives_a_clear_error_and_the_resumed_result_is_correct(pets, tmp_path, full_directory):
    """The disk fills up after the plan's check of the free space."""
    disk = tmp_path / full_directory
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    (tmp_path / "filling.py").write_text(DISK_FILLING_LOSS)
    overrides = {"loss": f"{tmp_path}/filling.py:fill_disk", "own.disk": str(disk)}
    try:
        train = ["train", "--cache", tmp_path / "cache", *harness.build_arguments(pets, tmp_path / "runs", overrides)]
        process = subprocess.run([*harness.PETREID, *train], capture_output=True, text=True)
        assert process.returncode in (1, 2)
        assert "No space left on device" in process.stdout + process.stderr
        assert "Traceback" not in process.stdout + process.stderr
        (disk / "filler").write_bytes(b"")
        resumed = harness.run_test_trial(pets, tmp_path / "runs", overrides, cache=tmp_path / "cache")
        harness.assert_same_result(resumed, harness.run_test_trial(pets, tmp_path / "uninterrupted"))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
