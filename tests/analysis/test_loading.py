import pytest

from petreid.analysis.loading import load_studies
from petreid.errors import InputError
from petreid.store.output_directory import OutputDirectory
from tests.analysis.fake_sweep import BASE, FakeSweep


def test_load_studies_separates_data_and_recipe_versions_even_with_together(directory):
    for options in ({"data": "demo", "synthetic": True}, {}, {"recipe": 2}):
        sweep = FakeSweep(directory, **options)
        sweep.add_dve_grid_study()
        sweep.add_multiseed_study()
    assert len(load_studies(directory.path)) == 6
    studies = load_studies(directory.path, together=True)
    assert [study.title for study in studies] == [
        "dve_grid + multiseed on demo (synthetic)",
        "dve_grid + multiseed on dogs, recipe version 1",
        "dve_grid + multiseed on dogs, recipe version 2",
    ]
    for study in studies:
        assert len({(trial.record.data.cohort, trial.record.recipe) for trial in study.trials}) == 1
        assert len(study.base.runs) == 3


def test_load_studies_disambiguates_the_titles_of_two_presets(directory, sweep):
    for backbone in ("tiny", "large"):
        sweep.add_trial(BASE | {"backbone": backbone}, 42)
        sweep.record_study("multiseed", BASE | {"backbone": backbone})
    titles = [study.title for study in load_studies(directory.path)]
    assert titles == ["multiseed on dogs, backbone=tiny", "multiseed on dogs, backbone=large"]


def test_load_studies_merges_directories_and_deduplicates_trials(tmp_path):
    statuses = {"a": {7: "done", 42: "done", 1: "failed"}, "b": {42: "done", 1: "done", 7: "unfinished"}}
    for name, status_by_seed in statuses.items():
        sweep = FakeSweep(OutputDirectory.create(tmp_path / name))
        for seed, status in status_by_seed.items():
            sweep.add_trial(BASE, seed, status=status)
        sweep.record_study("multiseed")
    (study,) = load_studies(tmp_path / "a", tmp_path / "b", tmp_path / "a")
    assert list(study.base.runs) == [1, 7, 42]
    assert len(study.trials) == 3


def test_rows_separate_trials_with_equal_settings_and_different_code(directory, sweep):
    sweep.add_trial(BASE, 7, code={"loss": "old"})
    sweep.add_trial(BASE, 42, code={"loss": "new"})
    sweep.record_study("custom")
    (study,) = load_studies(directory.path)
    assert [len(row.runs) for row in study.rows] == [1, 1]
    assert list(study.base.runs) == [42]


def test_load_studies_removes_a_trial_from_its_study_when_its_cohort_changes(directory, sweep):
    rescored, _ = sweep.add_trial(BASE, 7), sweep.add_trial(BASE, 42)
    sweep.record_study("multiseed")
    directory.get_trial(rescored.trial).write_record(
        rescored.model_copy(update={"data": rescored.data.model_copy(update={"cohort": "new"})})
    )
    assert {study.record.name: len(study.trials) for study in load_studies(directory.path)} == {
        "other trials": 1,
        "multiseed": 1,
    }


def test_load_studies_rejects_an_empty_directory_and_an_unknown_study(directory, sweep):
    with pytest.raises(InputError, match="no trials"):
        load_studies(directory.path)
    sweep.add_multiseed_study()
    with pytest.raises(InputError, match="Did you mean 'multiseed'"):
        load_studies(directory.path, study="multised")
