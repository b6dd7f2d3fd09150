import numpy as np
import pytest
from scipy import stats

from petreid.analysis.bootstrap import compute_difference, resample_animals, sample_seed_noise
from tests.analysis.simulation import simulate_study


def test_margin_equals_the_t_margin_over_animals_with_only_animal_noise():
    study = simulate_study(np.random.default_rng(0), [0.02], seed_noise=0, query_noise=0, animals=12)
    row_scores, base_scores = (row.done[0].scores["test_ap"][::2] for row in reversed(study.rows))
    low, high = stats.ttest_rel(row_scores, base_scores).confidence_interval(0.95)
    difference = compute_difference(study.rows[1], study.base, "test_map")
    assert difference.compute_margin() == pytest.approx((high - low) / 2, rel=0.07)


def test_resample_animals_matches_a_naive_loop():
    rng = np.random.default_rng(1)
    row = simulate_study(rng, [], seeds=1, animals=30).base
    scores = row.done[0].scores
    scores["test_animal"] = rng.geometric(0.15, 60)
    scores["test_first"][:5], scores["test_ap"][:5] = 0, np.nan
    matched = scores["test_first"] > 0
    ap_by_animal = [
        scores["test_ap"][matched & (scores["test_animal"] == label)] for label in set(scores["test_animal"][matched])
    ]
    expected = [
        np.concatenate([ap_by_animal[i] for i in rng.integers(len(ap_by_animal), size=len(ap_by_animal))]).mean()
        for _ in range(2000)
    ]
    actual = resample_animals(row, [0], "test_map")
    assert actual.animal_count == len(ap_by_animal)
    assert stats.ks_2samp(actual.scores, expected).pvalue > 0.01


def test_sample_seed_noise_follows_students_t():
    values = {7: 0.70, 42: 0.72, 123: 0.77}
    assert stats.kstest(sample_seed_noise(values) / stats.sem(list(values.values())), stats.t(2).cdf).pvalue > 0.01
