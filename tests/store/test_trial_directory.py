"""Real trials that are scored on several test sets, or whose files are damaged, as the commands see them."""

import json
import os
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image, ImageOps

from petreid import Study
from petreid.analysis.loading import load_studies
from petreid.store.audit_results import read_audit
from petreid.store.output_directory import OutputDirectory
from petreid.store.trial_directory import TrialDirectory
from petreid.training import trial as trial_module
from tests import harness
from tests.analysis.text import collapse_whitespace

DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:-40] + bytes(32) + content[-8:],
}
TRIAL_FILES = ["record.json", "embeddings.safetensors", "model/model.json", "model/weights.safetensors"]


def run_study(root, out, *test_names):
    data = [f"{root / 'training'},use=train", *(f"{root / name},use=test" for name in test_names)]
    settings = harness.MINIMAL_SETTINGS | {"method": "whitened"}
    return Study("train").run(
        data=data, out=out, preset="demo", settings=settings, baselines=False, threads=1, ray=False
    )


@pytest.fixture(scope="module")
def root(pets, tmp_path_factory):
    """Training photos, the test sets `north` and `south`, and in `runs` a trial that was scored on `north`."""
    directory = tmp_path_factory.mktemp("sets")
    shutil.copytree(pets / "train", directory / "training")
    shutil.copytree(pets / "test", directory / "north")
    for path in sorted(shutil.copytree(pets / "test", directory / "south").glob("*/*")):
        ImageOps.invert(Image.open(path)).rotate(90).save(path)
    run_study(directory, directory / "runs", "north")
    return directory


@pytest.fixture
def output(root, tmp_path):
    directory = OutputDirectory.open(shutil.copytree(root / "runs", tmp_path / "runs"))
    (record,) = directory.read_records()
    return SimpleNamespace(
        path=directory.path, directory=directory, record=record, trial=directory.get_trial(record.trial)
    )


def damage_file(path, kind="truncated"):
    path.write_bytes(DAMAGE[kind](path.read_bytes()))


def read_results(output):
    return pd.read_parquet(output.directory.results_path)


def test_each_test_set_keeps_its_scores_arrays_and_audits(root, output, run_cli, monkeypatch):
    north_embeddings = (output.trial.path / "embeddings.safetensors").read_bytes()
    run_cli("audit", "reranking", output.path)
    monkeypatch.delattr(trial_module, "save_model")
    (south_map,) = run_study(root, output.path, "south")["test_map"]
    run_cli("audit", "reranking", output.path)

    expected = [output.record.metrics["test_map"], south_map]
    assert expected[0] != expected[1]
    assert read_results(output)["test_map"].tolist() == expected
    assert read_audit(output.directory, "reranking").query("condition == 'original'")["test_map"].tolist() == expected
    assert [study.trials[0].scores["test_ap"].mean() for study in load_studies(output.path)] == pytest.approx(expected)
    summary = collapse_whitespace(run_cli("summary", output.path).out)
    for name, score in zip(("north", "south"), expected, strict=True):
        assert f"whitened (base) {name} 1 {100 * score:.1f}" in summary

    monkeypatch.delattr(trial_module, "make_method")
    assert run_study(root, output.path, "north")["test_map"].tolist() == expected[:1]
    assert (output.trial.path / "embeddings.safetensors").read_bytes() == north_embeddings
    assert read_results(output)["test_map"].tolist() == expected[::-1]


@pytest.mark.parametrize("method_name", ["write_record", "write_arrays"])
def test_interrupted_rescoring_loses_no_evaluation(root, output, monkeypatch, method_name):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrialDirectory, method_name, interrupt)
        run_study(root, output.path, "south")
    trial = load_studies(output.path)[0].trials[0]
    assert trial.scores["test_ap"].mean() == pytest.approx(output.record.metrics["test_map"])
    monkeypatch.delattr(trial_module, "make_method")
    assert run_study(root, output.path, "north")["test_map"].tolist() == [output.record.metrics["test_map"]]


def test_evaluation_of_replaced_weights_is_shown_and_not_reused(root, output):
    damage_file(output.trial.model_path / "weights.safetensors")
    run_study(root, output.path, "south")
    assert [(study.trials[0].done, study.trials[0].record.model_kept) for study in load_studies(output.path)] == [
        (True, False),
        (True, True),
    ]
    run_study(root, output.path, "north")
    assert [study.trials[0].record.model_kept for study in load_studies(output.path)] == [True, True]


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [*((f"trials/*/{name}", kind) for name in TRIAL_FILES for kind in DAMAGE), ("splits/*.parquet", "truncated")],
)
def test_damaged_file_is_named_not_done_and_recomputed(root, output, run_cli, tmp_path, pattern, kind):
    (path,) = output.path.glob(pattern)
    for command, status in [
        (["status"], 0),
        (["summary"], 2 * (path.name == "record.json")),
        (["collect"], 0),
        (["export", "--out", tmp_path / "model"], 2),
        (["audit", "reranking"], 2),
    ]:
        path.write_bytes(DAMAGE[kind]((root / "runs" / path.relative_to(output.path)).read_bytes()))
        assert f"{path} is truncated or damaged" in run_cli(*command, output.path, status=status).err
    assert "done" not in read_results(output)["status"].tolist()

    assert run_study(root, output.path, "north")["test_map"].tolist() == [output.record.metrics["test_map"]]
    assert not run_cli("export", output.path, "--out", tmp_path / "model").err


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("trials/*/scores.safetensors", ["summary"]),
        ("trials/*/model/seen_photos.json", ["audit", "reranking"]),
        ("results.parquet", ["status"]),
        ("petreid.json", ["status"]),
    ],
)
def test_damaged_derived_file_is_named_and_recomputed_without_a_model(output, run_cli, pattern, command):
    (path,) = output.path.glob(pattern)
    content = path.read_bytes()
    damage_file(path)
    assert f"{path} is truncated or damaged" in run_cli(*command, output.path).err
    assert path.read_bytes() == content
    assert load_studies(output.path)[0].trials[0].done


def test_damaged_audit_and_study_are_named_and_recomputed(root, output, run_cli):
    expected = run_cli("audit", "reranking", output.path).out
    (study_path,), audit_path = output.path.glob("studies/*"), output.path / "audits/reranking.parquet"
    damage_file(audit_path)
    damage_file(study_path)
    messages = run_cli("report", output.path).err
    assert str(study_path) in messages
    assert str(audit_path) in messages
    run_study(root, output.path, "north")
    assert run_cli("audit", "reranking", output.path).out.endswith(expected)


def test_missing_or_damaged_arrays_are_recomputed_without_training(root, output, monkeypatch, capsys):
    (path := output.trial.path / "embeddings.safetensors").unlink()
    monkeypatch.delattr(trial_module, "save_model")
    assert run_study(root, output.path, "north")["status"].tolist() == ["done"]
    assert f"{path} is missing" in capsys.readouterr().err
    assert path.exists()


def test_export_verifies_weights_whose_modification_time_is_unchanged(output, run_cli, tmp_path):
    status = (path := output.trial.model_path / "weights.safetensors").stat()
    damage_file(path, "zeroed")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert str(path) in run_cli("export", output.path, "--out", tmp_path / "model", status=2).err


def test_copied_files_are_intact_and_get_new_stamps(output):
    os.utime(path := output.trial.model_path / "weights.safetensors", ns=(0, 0))
    assert load_studies(output.path)[0].trials[0].done
    assert output.trial.read_record().stamps[path.name].mtime_ns == 0


@pytest.mark.parametrize("state", ["writable", "locked", "without embeddings"])
def test_source_scores_of_version_0_1_are_recomputed_or_dropped(root, tmp_path, state):
    (expected,) = run_study(root, tmp_path, "north", "south").to_dict("records")
    trial = OutputDirectory.open(tmp_path).get_trial(expected["trial"])
    record = json.loads((trial.path / "record.json").read_text())
    del record["stamps"], record["earlier_evaluations"]
    metrics = {
        name: value for name, value in record["metrics"].items() if "animals" not in name and "chance" not in name
    }
    record["metrics"] = metrics | {"test_map/north": 0.001}
    (trial.path / "record.json").write_text(json.dumps(record))
    pd.DataFrame([record["metrics"]]).to_parquet(tmp_path / "results.parquet")
    if state == "without embeddings":
        (trial.path / "embeddings.safetensors").unlink()
        expected["test_map/north"] = None

    lock = trial.get_lock()
    if state == "locked":
        lock.acquire()
    (loaded,) = load_studies(tmp_path)[0].trials
    lock.release()

    (row,) = pd.read_parquet(tmp_path / "results.parquet").to_dict("records")
    for name in ("test_map/north", "test_map", "val_animals", "test_chance_map"):
        assert loaded.get_value(name) == row.get(name) == expected[name]
    assert (trial.read_record().metrics["test_map/north"] == 0.001) == (state != "writable")


def test_deleted_marker_is_written_again(root, output):
    (output.path / "petreid.json").unlink()
    assert run_study(root, output.path, "north")["test_map"].tolist() == [output.record.metrics["test_map"]]
    (output.path / "petreid.json").unlink()
    assert load_studies(output.path)[0].trials[0].done


def test_switching_test_sets_keeps_user_files_beside_archived_arrays(root, output):
    run_study(root, output.path, "south")
    (notes_path := output.trial.path / "evaluations" / output.record.scoring / "notes.txt").write_text("mine")
    run_study(root, output.path, "north")
    assert list(notes_path.parent.iterdir()) == [notes_path]


def test_export_stops_if_a_model_has_lost_its_record(root, output, run_cli, tmp_path):
    arguments = harness.build_arguments(f"{root / 'training'},use=train", output.path, {"method": "zero_shot"})
    run_cli("train", *arguments, "--data", f"{root / 'north'},use=test")
    (output.trial.path / "record.json").unlink()
    assert "record.json is missing" in run_cli("export", output.path, "--out", tmp_path / "model", status=2).err
