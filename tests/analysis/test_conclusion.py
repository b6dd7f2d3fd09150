import pytest

from petreid import InputError
from petreid.analysis.conclusion import conclusion
from petreid.analysis.loading import load_studies
from tests.analysis.fake_sweep import BASE, SEEDS, make_dve_settings
from tests.analysis.text import collapse_whitespace


def test_conclusion_names_the_validation_winner_even_if_it_loses_on_test(directory, sweep):
    for seed in SEEDS:
        sweep.add_trial(BASE, seed)
        sweep.add_trial(make_dve_settings(3, 0.2), seed, level=0.8, test_level=0.55)
    sweep.record_study("grid")
    text = " ".join(conclusion(*load_studies(directory.path)))
    assert text.startswith("Best on validation is dve.weight=0.2")
    assert "below the base (worse, beyond noise)" in text
    assert "beyond noise? No." in text
    with pytest.raises(InputError, match="--metric"):
        conclusion(*load_studies(directory.path), "typo")


def test_ties_are_reported_for_the_front_and_the_winner(sweep, run_cli):
    perfect = {"val_map": 1.0, "val_rank1": 1.0}
    sweep.add_trial(BASE, 42, metrics=perfect)
    sweep.add_trial(make_dve_settings(3, 0.2), 42, metrics=perfect)
    sweep.add_trial(make_dve_settings(3, 0.5), 42)
    sweep.record_study("grid")
    assert "dve.weight=0 (base) and dve.weight=0.2 dominate dve.weight=0.5." in collapse_whitespace(
        run_cli("pareto").out
    )
    assert "It ties with dve.weight=0.2, so validation cannot choose" in collapse_whitespace(run_cli("summary").out)
