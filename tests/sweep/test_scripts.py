"""Dry runs of the scripts in sweeps/."""

import runpy

import pytest

from petreid import InputError, Study
from petreid.sweep.options import Options
from tests import harness
from tests.data.datasets import write_animal_photos

SMALL_MODEL = {key: harness.MINIMAL_SETTINGS[key] for key in ("clip", "image_size", "parts.count")}


def load_definition(script, name="study"):
    return runpy.run_path(str(harness.ROOT / "sweeps" / f"{script}.py"))[name]


def plan_script(script, tmp_path, name="study", **options):
    study = load_definition(script, name)
    return study.run(out=tmp_path / "runs", preset="demo", settings=SMALL_MODEL, dry_run=True, **options)


@pytest.mark.parametrize(
    ("script", "trial_count"), [("dve_grid", 20), ("multiseed", 12), ("losses", 12), ("fewshot", 21), ("own_loss", 3)]
)
def test_study_script_plans_its_trials_and_the_baselines(tmp_path, script, trial_count):
    plan = plan_script(script, tmp_path)
    assert len(plan) == trial_count + 2
    assert {"zero_shot", "whitened"} < set(plan["method"])


def test_search_script_plans_its_budget(tmp_path, capsys):
    plan_script("search", tmp_path, "search")
    assert "20 points left" in capsys.readouterr().out
    assert not (tmp_path / "runs").exists()


def test_dve_grid_and_multiseed_have_six_trials_and_the_baselines_in_common(tmp_path):
    assert len(set(plan_script("dve_grid", tmp_path)["trial"]) & set(plan_script("multiseed", tmp_path)["trial"])) == 8


def test_body_benchmark_matches_the_published_counts(tmp_path, real_data, capsys):
    write_animal_photos(tmp_path / "cats", range(506), photos=2)
    plan_script("body_benchmark", tmp_path, data=[str(tmp_path / "cats"), str(real_data / "MPDD")])
    output = capsys.readouterr().out
    assert "train 1740 (449), val 150 (75), query 181 (173), gallery 598 (173)" in output
    assert "The paper has 449 training animals" in output
    with pytest.raises(InputError, match="--data cats --data dogs"):
        plan_script("body_benchmark", tmp_path)


def test_petface_keeps_one_query_and_one_gallery_photo_of_each_dog(tmp_path, capsys):
    write_animal_photos(tmp_path / "dogs" / "train", range(30), photos=4)
    write_animal_photos(tmp_path / "dogs" / "test", range(30, 39), photos=4)
    plan = plan_script("petface", tmp_path, data=str(tmp_path / "dogs"))
    assert "query 9 (9), gallery 9 (9)" in capsys.readouterr().out
    assert plan[["arcface.margin", "train.lr", "train.warmup_epochs"]].dropna().values.tolist() == [[0.3, 1e-4, 8]] * 2


def list_runs(script, **options):
    study = load_definition(script)
    return [
        (run.build_settings(run_options), run_options) for run, run_options in study.split_by_source(Options(**options))
    ]


def test_indivaid_runs_each_data_set_separately_with_its_published_schedule(tmp_path):
    for name in ("mpdd", "seals", "island", "mainland"):
        (tmp_path / name).mkdir()
    data = [f"{tmp_path}/{source}" for source in ("mpdd", "mainland,use=train", "seals", "island,use=test")]
    runs = list_runs("indivaid", data=data)
    source_names = [[source.name for source in options.sources] for _, options in runs]
    assert source_names == [["mpdd"], ["seals"], ["mainland", "island"]]
    schedules = [(settings[-1].train.epochs, settings[-1].train.backbone_lr) for settings, _ in runs]
    assert schedules == [(30, 8e-6), (60, 5e-6), (60, 5e-6)]
    assert list_runs("indivaid", data=data, preset="small")[0][0][-1].train.epochs == 10
    with pytest.raises(InputError, match="walruses does not exist"):
        list_runs("indivaid", data=[*data, tmp_path / "walruses"])


@pytest.mark.parametrize(("script", "trial_count"), [("indivaid", 31), ("indivaid_losses", 40)])
def test_indivaid_scripts_plan_ten_seeds_and_the_default_baselines(tmp_path, script, trial_count):
    study = load_definition(script)
    plan = study.run(out=tmp_path / "runs", preset="demo", dry_run=True)
    assert len(plan) == trial_count + 2
    assert plan.set_index("method").loc["whitened", ["backbone", "picture.aspect"]].tolist() == [
        harness.TINY_BACKBONE,
        1,
    ]


def test_best_preset_has_the_same_baselines_as_the_paper_preset():
    expected = Study("s").build_baseline_settings(Options(preset="paper"))
    assert Study("s").build_baseline_settings(Options(preset="best")) == expected
