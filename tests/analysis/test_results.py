import pandas as pd

from petreid.analysis.results import write_results
from tests.analysis.fake_sweep import BASE, ZERO_SHOT, make_dve_settings


def test_write_results_has_one_row_per_trial_with_studies_settings_and_scores(directory, sweep):
    sweep.add_dve_grid_study()
    sweep.add_multiseed_study()
    write_results(directory)
    frame = pd.read_parquet(directory.results_path).set_index("trial")
    assert len(frame) == 2 + 3 + 15 + 2 + 6
    for record in directory.read_records():
        row = frame.loc[record.trial]
        assert all(row[key] == value for key, value in record.settings.items())
        assert (row["val_map"], row["test_rank1"]) == (record.metrics["val_map"], record.metrics["test_rank1"])
        assert row["own_seconds"] == 9
    shared = frame[frame["studies"].map(lambda names: list(names) == ["dve_grid", "multiseed"])]
    assert len(shared) == 2 + 3 + 3
    assert frame.loc[frame["dve.weight"] == 0, "dve.block"].isna().all()


def test_write_results_stores_mixed_and_missing_values(directory, sweep):
    sweep.add_trial(ZERO_SHOT)
    sweep.add_trial(BASE | {"train.steps": 20, "own.sizes": [1, 2]}, 2**63 - 1)
    sweep.add_trial(make_dve_settings(3, 0.2), 1, status="failed", error="out of memory")
    write_results(directory)
    frame = pd.read_parquet(directory.results_path)
    assert set(frame["seed"].dropna()) == {1, 2**63 - 1}
    assert set(frame["train.steps"].dropna()) == {"20", "auto"}
    assert list(frame["own.sizes"].dropna()) == ["[1, 2]"]
    assert list(frame.loc[frame["status"] == "failed", "error"]) == ["out of memory"]


def test_write_results_has_the_public_columns_without_trials(directory):
    write_results(directory)
    expected = {"trial", "studies", "status", "seed", "val_map", "best_epoch", "seconds", "dve.block"}
    assert expected <= set(pd.read_parquet(directory.results_path))
