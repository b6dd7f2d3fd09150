import numpy as np
import pytest

from petreid.sweep.costs import estimate_feature_costs
from tests import harness


@pytest.mark.parametrize("overrides", [{"neck.dim": 16}, {"parts.count": 1}, {"precision": "bf16"}])
def test_estimate_feature_costs_matches_the_features_that_a_second_trial_reuses(pets, tmp_path, overrides):
    variants, cached_row_counts = [{"method": "vit"}, {"method": "vit"} | overrides], []
    for settings in variants:
        harness.run_test_trial(pets, tmp_path / "runs", settings, cache=tmp_path / "cache")
        row_files = (tmp_path / "cache").glob("**/features/**/*.rows")
        cached_row_counts.append(sum(len(np.load(path)) for path in row_files))
    first, second = estimate_feature_costs([harness.plan_test_trial(pets, settings) for settings in variants])
    assert (first.size_bytes + second.size_bytes) / first.size_bytes == cached_row_counts[1] / cached_row_counts[0]
