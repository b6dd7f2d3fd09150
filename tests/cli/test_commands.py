import re
import sys
from importlib.metadata import version

import pytest

from petreid.store.cache import measure_disk_usage
from tests import harness


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "--vary", "dve.blok=3,6"], "Did you mean 'dve.block'?"),
        (["sweep", "--vary", "dve.weight=0.1,much"], "dve.weight cannot be 'much'"),
        (["train", "--preset", "smal"], "Did you mean 'small'?"),
        (["train", "--set", "method=[red]"], "no method '[red]'"),
        (["train", "--seeds", "1-3"], "whole numbers"),
        (["train", "--data", "no/such/directory"], "no/such/directory"),
        (["train", "--settings", "missing.toml"], "missing.toml"),
        (["train", "--out", __file__], "is a file"),
        (["status", "nowhere"], "holds no petreid results"),
    ],
)
def test_bad_input_prints_one_line_and_exits_with_2_before_any_work(tmp_path, arguments, message):
    process = harness.run_subprocess(*harness.PETREID, *arguments, status=2, cwd=tmp_path)
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments", [["-c", "import petreid"], ["-m", "petreid", "--help"], ["sweeps/search.py", "--help"]]
)
def test_help_and_import_load_no_heavy_library(arguments):
    import_log = harness.run_subprocess(sys.executable, "-X", "importtime", *arguments, cwd=harness.ROOT).stderr
    assert not re.search(r"\| +(torch|ray|pandas)$", import_log, re.MULTILINE)


def test_status_counts_trials_and_clean_keeps_results(pets, tmp_path):
    output_directory, cache = tmp_path / "runs", tmp_path / "cache"
    trial = harness.run_test_trial(pets, output_directory, cache=cache)
    trial.checkpoint_path.write_bytes(b"left by a crash")
    (cache / "notes.txt").write_text("user notes")
    status = harness.run_subprocess(*harness.PETREID, "status", output_directory, "--cache", cache)
    assert re.search(r"train .* 1 +0 +0 +0 +0", status.stdout)

    clean_command = [*harness.PETREID, "clean", output_directory, "--cache", cache]
    assert "1 checkpoints" in harness.run_subprocess(*clean_command, input="").stdout
    assert measure_disk_usage(cache) == len("user notes")
    assert trial.checkpoint_path.exists()
    harness.run_subprocess(*clean_command, "--yes")
    assert not trial.checkpoint_path.exists()
    assert trial.read_record().status == "done"
    assert (trial.model_path / "weights.safetensors").exists()


def test_fetch_lists_weights_of_every_method():
    stdout = harness.run_subprocess(*harness.PETREID, "fetch", "--preset", "demo").stdout
    assert [name in stdout for name in ("vit_tiny", "clip", "resnet18")] == [True] * 3


def test_version_is_printed_and_help_summaries_are_not_truncated(run_cli):
    assert run_cli("--version").out == f"petreid {version('petreid')}\n"
    assert "...\n" not in run_cli("--help").out.partition("Commands:")[2]


def test_train_prints_model_path(pets, tmp_path, capsys):
    assert str(harness.run_test_trial(pets, tmp_path, {"method": "zero_shot"}).model_path) in capsys.readouterr().out
