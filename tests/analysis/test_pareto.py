import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from petreid.analysis import frames
from petreid.analysis.loading import load_studies
from petreid.analysis.pareto import find_nondominated
from tests.analysis.fake_sweep import BASE, make_dve_settings
from tests.analysis.text import collapse_whitespace


def load_fronts(directory, *objectives, **options):
    (study,) = load_studies(directory.path)
    return frames.fronts(study, objectives, **options).set_index("setting")


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(arrays(float, st.tuples(st.just(2), st.integers(1, 9), st.integers(1, 4)), elements=st.integers(0, 3)))
def test_find_nondominated_matches_a_naive_loop_including_ties(point_sets):
    expected = [[not any((b >= a).all() and (b > a).any() for b in points) for a in points] for points in point_sets]
    assert find_nondominated(point_sets).tolist() == expected


def test_find_nondominated_treats_rounding_error_as_a_tie():
    assert find_nondominated(np.array([[[0.1 + 0.2, 1], [0.3, 1]]])).all()


def test_fronts_never_mix_single_seeds_with_means(directory, sweep):
    sweep.add_dve_grid_study()
    sweep.add_trial(BASE | {"split.refit": True}, 42, level=0.99)
    sweep.add_trial(make_dve_settings(1, 0.2), 42, level=0.99, status="pruned")
    sweep.record_study("dve_grid")
    for split in ("val", "test"):
        points = load_fronts(directory, split=split)
        assert points["front"].value_counts().to_dict() == {"seed 42": 18, "seed mean": 4, "seed 7": 4, "seed 123": 4}
        trained = points.drop(["zero_shot", "whitened"])
        assert (trained["n"] == np.where(trained["front"] == "seed mean", 3, 1)).all()


def test_fronts_use_the_validation_split_by_default(directory, sweep, run_cli):
    sweep.add_trial(BASE, 42, level=0.8, test_level=0.5)
    sweep.add_trial(make_dve_settings(3, 0.2), 42, level=0.5, test_level=0.8)
    sweep.record_study("grid")
    assert load_fronts(directory)["dominated_by"].to_dict() == {"dve.weight=0": [], "dve.weight=0.2": ["dve.weight=0"]}
    assert "dve.weight=0 (base) dominates dve.weight=0.2." in collapse_whitespace(run_cli("pareto").out)
    on_test = collapse_whitespace(run_cli("pareto", "--split", "test").out)
    assert "dve.weight=0.2 dominates dve.weight=0 (base)." in on_test
    assert "fitted to the test set" in on_test
    assert "fitted to the test set" in collapse_whitespace(run_cli("pareto", "--objective", "test_map").out)


def test_time_objective_excludes_cache_seconds(directory, sweep):
    sweep.add_trial(BASE, 42, seconds=110, cache_seconds=100)
    sweep.add_trial(make_dve_settings(3, 0.2), 42, seconds=20, cache_seconds=0)
    sweep.record_study("grid")
    for name in ("time", "seconds"):
        assert load_fronts(directory, name)["on_front"].to_dict() == {"dve.weight=0": True, "dve.weight=0.2": False}
    assert load_fronts(directory, "time:max")["on_front"].to_dict() == {"dve.weight=0": False, "dve.weight=0.2": True}


def test_fronts_with_three_objectives_exclude_rows_with_a_missing_value(directory, sweep, run_cli):
    sweep.add_trial(BASE, 42, level=0.6, peak_memory_gb=1)
    sweep.add_trial(make_dve_settings(3, 0.2), 42, level=0.8, peak_memory_gb=2)
    sweep.add_trial(make_dve_settings(3, 0.5), 42, level=0.7, peak_memory_gb=3)
    sweep.add_trial(make_dve_settings(3, 1.0), 42, level=0.9, peak_memory_gb=None)
    sweep.record_study("grid")
    on_front = load_fronts(directory, "tar_1e2", "time", "memory")["on_front"].to_dict()
    assert on_front == {"dve.weight=0": True, "dve.weight=0.2": True, "dve.weight=0.5": False}
    assert "objective is missing: dve.weight=1." in collapse_whitespace(
        run_cli("pareto", "--objective", "tar_1e2,time,memory").out
    )
    assert "No finished trial has all these objectives" in run_cli("pareto", "--objective", "tar_1e3").out


def test_stability_is_one_for_a_clear_optimum_and_divided_between_equal_rows(directory, sweep):
    for seed in range(8):
        sweep.add_trial(BASE, seed, level=0.5)
        sweep.add_trial(make_dve_settings(3, 0.2), seed, level=0.7)
    sweep.add_trial(make_dve_settings(3, 0.5), 0, level=0.7)
    sweep.record_study("grid")
    stability = load_fronts(directory, "map").set_index("front", append=True)["stays"]
    assert (stability["dve.weight=0.2", "seed mean"], stability["dve.weight=0", "seed mean"]) == (1, 0)
    assert stability["dve.weight=0.2", "seed 0"] + stability["dve.weight=0.5", "seed 0"] == pytest.approx(1)
    assert 0 < stability["dve.weight=0.5", "seed 0"] < 1
