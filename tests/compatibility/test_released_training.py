"""Planning and training give what the released commit gave, and continue its unfinished work."""

import hashlib
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import optuna
import pandas as pd
import pytest

from petreid import Range, Search
from tests.compatibility import golden
from tests.compatibility.golden import EXPECTED, GOLDEN, TRIAL_IDS

CHECKPOINT = "checkpoint.safetensors"


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def get_modification_times(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.rglob("*.safetensors")}


@pytest.fixture(scope="module")
def fresh_run(root):
    """The golden study trained from scratch, with the tensor shapes of each trial's checkpoint after each epoch."""
    checkpoints, replace = {}, os.replace

    def replace_and_record(source, target):
        replace(source, target)
        if (path := Path(target)).name == CHECKPOINT:
            checkpoints.setdefault(path.parent.name, []).append(golden.read_tensor_shapes(path))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace_and_record)
        golden.run_study(root, root / "fresh")
    return SimpleNamespace(output_directory=root / "fresh", checkpoints=checkpoints)


def test_training_from_scratch_matches_released_trials(fresh_run, subtests):
    """Subtests, unlike parameters, stay on one xdist worker, so the study is trained once."""
    for name, trial_id in TRIAL_IDS.items():
        with subtests.test(name):
            assert trial_id in list_file_names(fresh_run.output_directory / "trials")
            golden.assert_matches_released_trial(fresh_run.output_directory, trial_id)

    for checkpoint in sorted(GOLDEN.glob(f"unfinished/*/*/{CHECKPOINT}")):
        with subtests.test(checkpoint.relative_to(GOLDEN).as_posix()):
            epoch_count = len(golden.read_json(checkpoint.with_name("record.json"))["epochs"])
            actual_shapes = fresh_run.checkpoints[checkpoint.parent.name][epoch_count - 1]
            assert actual_shapes == golden.read_tensor_shapes(checkpoint)

    with subtests.test("study record"):
        (expected_path,) = GOLDEN.glob("runs/studies/*.json")
        assert list_file_names(fresh_run.output_directory / "studies") == [expected_path.name]
        actual = golden.read_json(fresh_run.output_directory / "studies" / expected_path.name)
        expected = golden.read_json(expected_path)
        assert actual.keys() >= expected.keys()
        assert (actual["cohort"], set(actual["trials"])) == (expected["cohort"], set(expected["trials"]))

    with subtests.test("split"):
        # A split is named by a hash of its file, which holds absolute paths and library versions.
        (actual_path,) = fresh_run.output_directory.glob("splits/*.parquet")
        (expected_path,) = GOLDEN.glob("runs/splits/*.parquet")
        for path in (actual_path, expected_path):
            assert path.stem == hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        expected = pd.read_parquet(expected_path)
        expected["path"] = [golden.relocate_paths(path, fresh_run.output_directory.parent) for path in expected["path"]]
        pd.testing.assert_frame_equal(pd.read_parquet(actual_path)[expected.columns], expected, check_dtype=False)


def test_rerunning_released_study_trains_nothing(root, released_runs):
    modification_times = get_modification_times(released_runs)

    results = golden.run_study(root, released_runs)

    assert get_modification_times(released_runs) == modification_times
    assert list_file_names(released_runs / "studies") == list_file_names(GOLDEN / "runs/studies")
    expected = pd.read_parquet(GOLDEN / "runs/results.parquet").set_index("trial").sort_index()
    assert set(expected["status"]) == {"done"}
    pd.testing.assert_frame_equal(
        results.set_index("trial").sort_index()[expected.columns], expected, check_dtype=False
    )


@pytest.mark.parametrize(("phase", "trial_count"), [("frozen", 3), ("unfrozen", 6)])
def test_released_checkpoints_resume_to_uninterrupted_result(root, released_runs, phase, trial_count, subtests):
    unfinished_trials = sorted((GOLDEN / "unfinished" / phase).iterdir())
    assert len(unfinished_trials) == trial_count
    for trial in unfinished_trials:
        shutil.rmtree(released_runs / "trials" / trial.name)
        shutil.copytree(trial, released_runs / "trials" / trial.name)

    golden.run_study(root, released_runs)

    for trial in unfinished_trials:
        with subtests.test(trial.name):
            golden.assert_matches_released_trial(released_runs, trial.name)
            finished_epochs = golden.read_json(trial / "record.json")["epochs"]
            epochs = golden.read_record(released_runs, trial.name)["epochs"]
            assert 0 < len(finished_epochs) < len(epochs)
            for actual, expected in zip(epochs, finished_epochs, strict=False):
                assert actual["seconds"] == expected["seconds"], "a finished epoch was run again"
            assert not (released_runs / "trials" / trial.name / CHECKPOINT).exists()


def test_search_continues_released_history(root, tmp_path):
    output_directory = golden.copy_output_directory("search-runs", tmp_path / "runs", root)
    storage, study_name = f"sqlite:///{output_directory / 'search/shrink.db'}", "shrink 2e21addb"
    released_points = optuna.load_study(study_name=study_name, storage=storage).trials
    modification_times = get_modification_times(output_directory)
    space = {
        "whitening.shrink": Range(0.1, 10.0, log=True),
        "whitening.views": Range(1, 3),
        "embed.mirror": [False, True],
    }
    base = golden.relocate_settings(EXPECTED["base"], root) | {"method": "whitened"}

    search = Search("shrink", space, base, trials=4, seeds=[42], finalists=1)
    search.run(out=output_directory, **golden.get_run_options(root))

    assert optuna.get_all_study_names(storage) == [study_name]
    *earlier_points, new_point = optuna.load_study(study_name=study_name, storage=storage).trials
    assert earlier_points == released_points
    assert new_point.state == optuna.trial.TrialState.COMPLETE
    assert new_point.params not in [point.params for point in released_points]
    assert get_modification_times(output_directory).items() >= modification_times.items()
    released_directory = GOLDEN / "search-runs"
    assert len(list_file_names(output_directory / "trials")) == len(list_file_names(released_directory / "trials")) + 1
    assert list_file_names(output_directory / "studies") == list_file_names(released_directory / "studies")
