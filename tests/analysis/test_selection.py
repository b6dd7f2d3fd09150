import pytest

from petreid import InputError
from petreid.analysis.loading import load_studies
from petreid.analysis.selection import best_trial, select_winner
from tests.analysis.fake_sweep import BASE, SEEDS, WHITENED, FakeSweep, make_dve_settings
from tests.analysis.text import collapse_whitespace


def test_selection_uses_only_validation_scores(directory, sweep):
    for seed in SEEDS:
        sweep.add_trial(BASE, seed, level=0.8, test_level=0.4)
        sweep.add_trial(make_dve_settings(3, 0.2), seed, level=0.6, test_level=0.9)
        sweep.add_trial(BASE | {"split.refit": True}, seed, level=0.95)
    sweep.add_trial(make_dve_settings(6, 0.2), 42, level=0.95, status="pruned")
    sweep.record_study("grid")
    (study,) = load_studies(directory.path)
    assert select_winner(study) is study.base
    assert best_trial(directory.path).get_value("val_map") == max(study.base.get_values("val_map").values())


def test_best_trial_prefers_real_data_and_may_be_untrained(directory, sweep):
    sweep.add_trial(BASE, 42, level=0.6)
    whitened = sweep.add_trial(WHITENED, level=0.7)
    sweep.add_trial(make_dve_settings(3, 0.2), 42, level=0.9, model_kept=False)
    sweep.record_study("real")
    demo = FakeSweep(directory, "demo", synthetic=True)
    demo.add_trial(BASE, 42, level=0.95)
    demo.record_study("later")
    assert best_trial(directory.path).model == directory.get_trial(whitened.trial).model_path


def add_study_with_a_leading_row(directory, animal_count, fold_count=1):
    sweep, shared = FakeSweep(directory, animal_count=animal_count), {"split.folds": fold_count}
    for fold in range(fold_count):
        settings = shared | ({"split.fold": fold} if fold_count > 1 else {})
        sweep.add_trial(BASE | settings, 42, level=0.5)
        sweep.add_trial(make_dve_settings(3, 0.2) | settings, 42, level=0.8)
    sweep.record_study("grid", BASE | shared)
    return load_studies(directory.path)[0]


@pytest.mark.parametrize(
    ("animal_count", "fold_count", "remedy"),
    [(3, 1, "split.folds=5"), (9, 1, "split.folds=5"), (3, 3, "Add animals"), (10, 1, None), (2, 5, None)],
)
def test_winner_needs_ten_validation_animals_over_all_folds(directory, capsys, animal_count, fold_count, remedy):
    study = add_study_with_a_leading_row(directory, animal_count, fold_count)
    selected_weight, message = best_trial(directory.path).record.settings["dve.weight"], capsys.readouterr().err
    if remedy:
        assert (select_winner(study), selected_weight) == (None, 0)
        assert f"No winner: {animal_count * fold_count} validation animals" in message
        assert remedy in message
    else:
        assert (select_winner(study).label, selected_weight, message) == ("dve.weight=0.2", 0.2, "")


def test_no_command_names_a_winner_on_three_validation_animals(directory, run_cli):
    add_study_with_a_leading_row(directory, 3)
    run_cli("report")
    pages = [run_cli("summary").out, run_cli("pareto").out]
    pages += [(directory.path / name).read_text("utf-8") for name in ("report.html", "pareto.html")]
    for text in map(collapse_whitespace, pages):
        assert "No winner: 3 validation animals" in text
        assert "Validation: 3 animals; chance is 10.0 mAP and 2.5 Rank-1." in text
        assert not [phrase for phrase in ("Best on", "0.2 dominates", "runs dve.weight=0.2") if phrase in text]


def test_single_setting_needs_no_validation_animals_to_be_selected(directory, capsys):
    sweep = FakeSweep(directory, animal_count=2)
    record = sweep.add_trial(BASE, 42)
    sweep.record_study("train")
    assert (best_trial(directory.path).record.trial, capsys.readouterr().err) == (record.trial, "")


@pytest.mark.parametrize("name", ["record.json", "scores.safetensors"])
def test_damaged_best_trial_is_not_replaced_by_the_second_best(directory, name):
    add_study_with_a_leading_row(directory, 10)
    path = best_trial(directory.path).model.with_name(name)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=f"{name} is truncated or damaged"):
        best_trial(directory.path)
