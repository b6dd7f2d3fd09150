from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from petreid.analysis import frames
from petreid.analysis.comparison import compare_rows
from petreid.analysis.loading import load_studies
from tests.analysis.fake_sweep import BASE, SEEDS, make_dve_settings
from tests.analysis.simulation import simulate_study


def list_verdicts(study):
    return [comparison.verdict for comparison in compare_rows(study)[study.base]]


def test_interval_equals_the_paired_t_interval_with_only_seed_noise():
    study = simulate_study(np.random.default_rng(0), [0.02], animal_noise=0, query_noise=0)
    (comparison,) = compare_rows(study)[study.base]
    row_values, base_values = (list(row.get_values("test_map").values()) for row in reversed(study.rows))
    assert (comparison.low, comparison.high) == pytest.approx(
        stats.ttest_rel(row_values, base_values).confidence_interval(0.95)
    )


def test_interval_keeps_the_sign_of_a_bound_that_rounds_to_zero():
    study = simulate_study(np.random.default_rng(0), [-0.02])
    (comparison,) = compare_rows(study)[study.base]
    assert replace(comparison, low=-0.04, high=-0.0002).interval == "-4.0 to -0.0"
    assert replace(comparison, low=-0.04, high=0.0002).interval == "-4.0 to +0.0"


@pytest.mark.parametrize(
    ("noise_levels", "min_rate"),
    [
        ({"animal_noise": 0, "query_noise": 0}, 0.02),
        ({"seed_noise": 0, "query_noise": 0}, 0.02),
        ({"seed_noise": 0.02}, 0.005),
        ({}, 0),
    ],
    ids=["seeds", "animals", "mostly seeds", "both"],
)
def test_compare_rows_controls_the_family_wise_error_rate(noise_levels, min_rate):
    rng = np.random.default_rng(0)
    has_false_verdict = [
        set(list_verdicts(simulate_study(rng, [0] * 3, animals=40, **noise_levels))) != {"within noise"}
        for _ in range(300)
    ]
    assert min_rate <= np.mean(has_false_verdict) <= 0.075


def test_compare_rows_detects_true_effects():
    rng = np.random.default_rng(0)
    expected = ["better", "worse", "within noise"]
    is_correct = [list_verdicts(simulate_study(rng, [0.08, -0.08, 0])) == expected for _ in range(60)]
    assert np.mean(is_correct) > 0.85


def test_compare_rows_pairs_a_single_seed_and_marks_it_not_replicated(directory, sweep):
    base = {seed: sweep.add_trial(BASE, seed).metrics for seed in SEEDS}
    variant = sweep.add_trial(make_dve_settings(3, 0.2), 42, level=0.9).metrics
    sweep.add_baselines()
    sweep.record_study("grid")
    (study,) = load_studies(directory.path)
    frame = frames.comparisons(study).set_index(["setting", "reference"])
    comparison = frame.loc["dve.weight=0.2", "dve.weight=0"]
    assert comparison["verdict"] == "not replicated"
    assert np.isnan(comparison["low"])
    assert comparison["difference"] == pytest.approx(variant["test_map"] - base[42]["test_map"])
    assert comparison["rank1_queries"] == pytest.approx(80 * (variant["test_rank1"] - base[42]["test_rank1"]))
    assert frame.loc["dve.weight=0", "zero_shot"]["verdict"] == "better"
    assert frame.loc["whitened", "zero_shot"]["verdict"] == "better"


def test_compare_rows_handles_disjoint_seeds(directory, sweep):
    for seed in SEEDS:
        sweep.add_trial(BASE, seed)
        sweep.add_trial(make_dve_settings(3, 0.2), seed + 1, level=0.85)
    sweep.record_study("grid")
    assert list_verdicts(*load_studies(directory.path)) == ["better"]


def test_compare_rows_marks_identical_results_within_noise():
    study = simulate_study(np.random.default_rng(0), [0], seed_noise=0, animal_noise=0, query_noise=0)
    assert list_verdicts(study) == ["within noise"]


def test_compare_rows_gives_no_verdict_without_per_query_scores(directory, sweep):
    sweep.add_multiseed_study()
    for path in directory.path.glob("trials/*/scores.safetensors"):
        path.unlink()
    assert set(list_verdicts(*load_studies(directory.path))) == {"not judged"}
