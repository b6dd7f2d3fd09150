import numpy as np
import pytest

from petreid.analysis.loading import load_studies
from petreid.analysis.pareto import Objective
from petreid.analysis.significance import run_dominance_tests
from tests.analysis.fake_sweep import BASE, SEEDS, make_dve_settings
from tests.analysis.simulation import simulate_study
from tests.analysis.text import collapse_whitespace

ACCURACY_OBJECTIVES = [Objective("val_rank1", maximize=True), Objective("val_map", maximize=True)]


def test_dominance_test_never_confirms_single_seeds_although_they_often_dominate():
    rng = np.random.default_rng(0)
    results = [run_dominance_tests(simulate_study(rng, [0] * 15, seeds=1), ACCURACY_OBJECTIVES)[0] for _ in range(150)]
    dominance_rate = np.mean([bool(result.dominating) for result in results])
    assert 0.8 < dominance_rate < 0.97
    assert np.mean([result.null_probability for result in results]) == pytest.approx(dominance_rate, abs=0.05)
    assert not any(result.confirmed for result in results)


def test_dominance_test_rarely_confirms_noise_and_usually_confirms_a_true_effect():
    rng = np.random.default_rng(0)

    def measure_confirmation_rate(effects, study_count, **noise_levels):
        studies = (simulate_study(rng, effects, **noise_levels) for _ in range(study_count))
        return np.mean([bool(run_dominance_tests(study, ACCURACY_OBJECTIVES)[0].confirmed) for study in studies])

    assert measure_confirmation_rate([0] * 4, 150, seed_noise=0.02) <= 0.05
    assert measure_confirmation_rate([0.1, 0, 0, 0], 40) > 0.85


def test_dominance_test_can_confirm_an_untrained_row(sweep):
    for seed in SEEDS:
        sweep.add_trial(BASE, seed, level=0.55)
    sweep.add_trial({"method": "joined"}, level=0.7)
    sweep.record_study("methods")
    (result,) = run_dominance_tests(load_studies(sweep.directory.path)[-1], ACCURACY_OBJECTIVES)
    assert [row.settings["method"] for row in result.confirmed] == ["joined"]


@pytest.mark.parametrize(("gain", "answer"), [(0, "No."), (0.1, "Yes: dve.block=3 weight=0.2.")])
def test_pareto_command_says_whether_dve_dominates_the_base(sweep, run_cli, gain, answer):
    sweep.add_dve_grid_study(gain)
    assert f"Does any DVE setting dominate the base, beyond noise? {answer}" in collapse_whitespace(
        run_cli("pareto").out
    )


def test_dve_test_is_inconclusive_with_models_from_before_the_unfreeze(sweep, run_cli):
    for seed in SEEDS:
        sweep.add_trial(BASE, seed, before_unfreeze=True)
        sweep.add_trial(make_dve_settings(3, 0.2), seed, before_unfreeze=True)
    sweep.record_study("grid")
    assert "beyond noise? These trials cannot tell" in collapse_whitespace(run_cli("pareto").out)
