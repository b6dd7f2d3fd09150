import pytest

from petreid import InputError, Study, grid
from petreid.sweep.options import Options
from tests import harness


def run_dry(study, pets, tmp_path, **options):
    overrides = options.pop("settings", {})
    return study.run(
        data=pets,
        out=tmp_path / "runs",
        preset="demo",
        settings=harness.MINIMAL_SETTINGS | overrides,
        dry_run=True,
        **options,
    )


def test_dry_run_lists_each_distinct_trial_and_writes_nothing(pets, tmp_path, capsys):
    study = Study("grid", grid({"dve.block": [3, 6], "dve.weight": [0, 0.1]}), seeds=[1, 2])
    trials = run_dry(study, pets, tmp_path)
    assert sorted(trials["method"]) == ["dual_stream"] * 6 + ["whitened", "zero_shot"]
    output = capsys.readouterr().out
    assert all(trial in output for trial in trials["trial"])
    assert "8 planned, 0 already done" in output
    assert not (tmp_path / "runs").exists()


def test_study_replicates_every_method_over_the_folds(pets, tmp_path):
    trials = run_dry(Study("folds"), pets, tmp_path, settings={"split.folds": 3})
    assert trials.groupby("method")["split.fold"].apply(sorted).tolist() == [[0, 1, 2]] * 3


def test_plan_reports_when_min_photos_removes_no_animal(pets, tmp_path, capsys):
    run_dry(Study("few", [{"train.min_photos": 4}]), pets, tmp_path)
    assert "train.min_photos=4 removed no animal" in capsys.readouterr().out


def test_build_settings_prefers_the_users_seeds():
    study = Study("pinned", [{"seed": 1}, {"dve.weight": 1}], seeds=[2, 3])
    assert [settings.seed for settings in study.build_settings(Options())] == [1, 2, 3]
    assert [settings.seed for settings in study.build_settings(Options(seeds=[9]))] == [9, 9]
    assert [settings.seed for settings in study.build_settings(Options(settings={"seed": "8"}))] == [8, 8]


@pytest.mark.parametrize(
    ("points", "settings"), [([{"dve.weight": 0.2}], {"dve.weight": 1}), ([{"split.seed": 1}], {}), ([], {})]
)
def test_build_settings_rejects_conflicting_split_or_empty_points(points, settings):
    with pytest.raises(InputError):
        Study("invalid", points).build_settings(Options(settings=settings))
