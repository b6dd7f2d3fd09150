import shutil
from pathlib import Path

import optuna
import pytest

from petreid import InputError, Range, Search
from petreid.store.file_io import read_settings
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import Epoch
from petreid.sweep import runner
from petreid.sweep.executors.local import InProcessExecutor
from petreid.sweep.search.searcher import Point, compute_pruning_thresholds, rank_points
from petreid.training.checkpoint import TrainingState
from tests import harness

SPACE = {"train.lr": Range(1e-5, 1e-1, log=True), "arcface.margin": Range(0.1, 0.6), "circle.margin": [0.1, 0.25]}
SETTINGS = {"method": "vit", "train.epochs": 3, "train.steps": 1}


def run_search(pets, output_path, settings=None, **fields):
    return Search("find", SPACE, **{"seeds": [1, 2], "finalists": 2} | fields).run(
        data=pets,
        out=output_path,
        preset="demo",
        settings=harness.MINIMAL_SETTINGS | SETTINGS | (settings or {}),
        threads=1,
    )


def load_histories(output_path):
    storage = f"sqlite:///{output_path}/search/find.db"
    return [optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)]


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(runner, "LocalRayExecutor", InProcessExecutor)


def test_search_on_ray_confirms_the_finalists_and_writes_the_winner(tmp_path):
    results = run_search((), tmp_path, trials=4)
    (history,) = load_histories(tmp_path)
    assert [set(point.params) for point in history.trials] == [{"train.lr", "arcface.margin"}] * 4

    trained = results[results["method"] == "vit"]
    searched = trained[trained["seed"] == 1].set_index("train.lr")["val_map"]
    assert [searched[point.params["train.lr"]] for point in history.trials] == [point.value for point in history.trials]
    confirmed = trained[trained["train.lr"].isin(trained["train.lr"][trained["seed"] == 2])]
    means = confirmed.groupby("train.lr")["val_map"].mean()
    assert len(means) == 3  # Two finalists and the base.

    train = [*harness.PETREID, "train", "--out", tmp_path, "--seeds", "2", "--dry-run"]
    output = harness.run_subprocess(*train, "--settings", tmp_path / "search" / "find_winner.toml").stdout
    best = confirmed[confirmed["train.lr"].isin(means.index[means == means.max()])]
    assert "1 already done" in output
    assert any(trial in output for trial in best["trial"])


def test_search_on_few_animals_names_no_winner_and_recomputes_a_damaged_point(pets, tmp_path, capsys, without_ray):
    results = run_search(pets, tmp_path, trials=3, finalists=1)
    assert "No winner" in capsys.readouterr().out
    assert read_settings(tmp_path / "search" / "find_winner.toml")["train.lr"] == 1e-3

    explored = results[results["method"] == "vit"].drop_duplicates("train.lr", keep=False)
    embeddings_path = (
        OutputDirectory.open(tmp_path).get_trial(explored["trial"].iloc[0]).path / "embeddings.safetensors"
    )
    content = embeddings_path.read_bytes()
    embeddings_path.write_bytes(content[:100])
    assert set(run_search(pets, tmp_path, trials=3, finalists=1)["status"]) == {"done"}
    assert embeddings_path.stat().st_size == len(content)


def test_search_resumes_to_the_same_total_prunes_late_and_keeps_five_models(pets, tmp_path, monkeypatch, without_ray):
    save_checkpoint, save_counter = TrainingState.save_checkpoint, iter(range(99))

    def interrupt_third_trial(state, path):
        save_checkpoint(state, path)
        if next(save_counter) == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingState, "save_checkpoint", interrupt_third_trial)
        run_search(pets, tmp_path, {"checkpoint.seconds": 0}, trials=14)
    interrupted_params = [point.params for point in load_histories(tmp_path)[0].trials]
    run_search(pets, tmp_path, trials=14)
    results = run_search(pets, tmp_path, trials=14)

    points = load_histories(tmp_path)[0].trials
    assert (len(interrupted_params), len(points)) == (3, 14)
    assert [point.params for point in points[:3]] == interrupted_params
    pruned = results[results["status"] == "pruned"]
    assert len(pruned) == sum(point.state.name == "PRUNED" for point in points) > 0
    assert (pruned["epochs"] == 2).all()
    assert pruned["val_map"].isna().all()

    directory = OutputDirectory.open(tmp_path)
    searched = results[(results["seed"] == 1) & (results["status"] == "done") & (results["train.lr"] != 1e-3)]
    kept = searched[[directory.get_trial(trial).model_path.exists() for trial in searched["trial"]]]
    assert len(searched) > len(kept) == 5
    assert sorted(kept["val_map"]) == sorted(searched["val_map"])[-5:]


def test_search_gives_each_family_the_same_budget_with_two_objectives_and_folds(pets, tmp_path, without_ray):
    families, frozen = [{"loss": "arcface"}, {"loss": "circle"}], {"train.frozen_epochs": 3, "split.folds": 2}
    results = run_search(
        pets, tmp_path, frozen, trials=2, finalists=1, families=families, objectives=["val_map", "val_rank1"]
    )
    for history in load_histories(tmp_path):
        assert len(history.trials) == 2
        for point in history.trials:
            folds = results[(results["train.lr"] == point.params["train.lr"]) & (results["seed"] == 1)]
            folds = folds[folds["loss"] == history.study_name.split()[1]]
            assert point.values == pytest.approx(folds[["val_map", "val_rank1"]].mean().tolist())
            assert sorted(folds["split.fold"]) == [0, 1]
    assert set(results["loss"][results["seed"] == 2]) == {"arcface", "circle"}


def test_search_starts_a_new_history_after_a_plugin_is_edited(pets, tmp_path, without_ray):
    loss, output_path = (
        shutil.copy(harness.ROOT / "sweeps" / "cosface.py", tmp_path / "plugin.py"),
        tmp_path / "my runs",
    )
    for edit in ("", "# An edit.\n"):
        loss.write_text(loss.read_text() + edit)
        run_search(
            pets, output_path, {"train.frozen_epochs": 3}, trials=1, seeds=[1], families=[{"loss": f"{loss}:CosFace"}]
        )
    assert [len(history.trials) for history in load_histories(output_path)] == [1, 1]


def test_search_starts_no_trial_after_the_time_budget(pets, tmp_path, without_ray):
    point_counts = []
    for _ in range(2):
        run_search(pets, tmp_path, {"train.frozen_epochs": 3}, trials=1000, minutes=0.03, seeds=[1])
        point_counts.append(len(load_histories(tmp_path)[0].trials))
    assert 0 < point_counts[0] == point_counts[1] < 1000


def test_pruning_thresholds_are_medians_and_start_after_the_unfreeze(pets):
    job = harness.plan_test_trial(pets, {"train.epochs": 6, "train.frozen_epochs": 2}).job
    record, recipe = job.record, job.recipe
    curves = [[0.1, 0.2, 0.3], [0.5, 0.1, 0.1, 0.9, 0.1], [0.1, 0.1, 0.4, 0.4, 0.4], [0.1, 0.1, 0.6, 0.6, 0.8]]
    empty_epoch = Epoch(epoch=0, frozen=False, lr=0, losses={}, val_map=0, val_rank1=0, seconds=0)
    peers = [
        record.model_copy(update={"epochs": [empty_epoch.model_copy(update={"val_map": score}) for score in curve]})
        for curve in curves
    ]
    assert compute_pruning_thresholds(peers, recipe) == pytest.approx({3: 0.45, 4: 0.5, 5: 0.6})
    assert compute_pruning_thresholds(peers[:3], recipe) == {}


def test_rank_points_puts_the_pareto_front_first():
    points = [Point(None, {}, [], scores) for scores in ([0.8, 0.8], [0.9, 0.85], [0.1, 0.99])]
    assert [point.scores[0] for point in rank_points(points)] == [0.9, 0.1, 0.8]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"objectives": ["test_map"]}, "Search.objectives .* got .'test_map'."),
        ({"trials": 0}, "Search.trials must be at least 1, got 0"),
        ({"minutes": 0}, "Search.minutes must be above 0, got 0"),
        ({"finalists": 0}, "Search.finalists must be at least 1, got 0"),
        ({"space": {}}, "Search.space must have at least one setting"),
        ({"space": {"seed": [1, 2]}}, "Search.space cannot include seed"),
    ],
)
def test_search_rejects_an_invalid_field(fields, message):
    with pytest.raises(InputError, match=message):
        Search("invalid", **{"space": SPACE} | fields)


@pytest.mark.parametrize(("arguments", "message"), [((2, 1), "low=2 and high=1"), ((0, 1, True), "log=True, got 0")])
def test_range_rejects_invalid_bounds(arguments, message):
    with pytest.raises(InputError, match=message):
        Range(*arguments)


def test_search_writes_the_winner_when_a_plugin_is_edited_during_confirmation(pets, tmp_path, monkeypatch, without_ray):
    plugin_path = Path(shutil.copy(harness.ROOT / "sweeps" / "cosface.py", tmp_path))
    run_pending_trials = runner.Runner.run_pending_trials

    def edit_and_run(*arguments):
        plugin_path.write_text(plugin_path.read_text() + "# Edited.\n")
        run_pending_trials(*arguments)

    monkeypatch.setattr(runner.Runner, "run_pending_trials", edit_and_run)
    run_search(pets, tmp_path / "runs", {"loss": f"{plugin_path}:CosFace"}, trials=1, seeds=[1])
    assert "cosface.py:CosFace" in (tmp_path / "runs" / "search" / "find_winner.toml").read_text()
