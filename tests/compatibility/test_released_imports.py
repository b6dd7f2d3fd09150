"""Every name that the released docs and scripts show still imports. Users have copied them: only add to this table."""

from importlib import import_module

import pytest

import petreid

PUBLIC_NAMES = [
    *("Gallery", "InputError", "Range", "Search", "Source", "Study", "export_model", "grid", "index_photos"),
    *("load_model", "load_photo", "rerank", "retrieval_metrics"),
]
DOCUMENTED_NAMES = {
    "petreid": PUBLIC_NAMES,
    "petreid.analysis.charts": ["charts"],
    "petreid.analysis.collect": ["collect"],
    "petreid.analysis.conclusion": ["conclusion"],
    "petreid.analysis.frames": ["comparisons", "fronts", "summary"],
    "petreid.analysis.loading": ["load_studies"],
    "petreid.analysis.report": ["write_report"],
    "petreid.analysis.saving": ["save_figures"],
    "petreid.analysis.selection": ["best_trial"],
    "petreid.cli": ["main", "run_script", "run_search", "run_study"],
    "petreid.cli.commands.audit": ["background"],
    "petreid.cli.commands.collect": ["command"],
    "petreid.cli.commands.pareto": ["command"],
    "petreid.cli.commands.report": ["command"],
    "petreid.cli.commands.summary": ["command"],
    "petreid.cli.studies": ["runs_trials"],
    "petreid.config.reference": [],  # The docs run it with `python -m`.
    "petreid.matching.sheet": ["write_sheet"],
    "petreid.sweep.options": ["Options"],
    "petreid.training.fine_tuning": ["FineTuning"],
}


@pytest.mark.parametrize("module_name", DOCUMENTED_NAMES)
def test_documented_module_defines_documented_names(module_name):
    module = import_module(module_name)
    assert [name for name in DOCUMENTED_NAMES[module_name] if not callable(getattr(module, name, None))] == []


def test_all_lists_released_names():
    assert set(petreid.__all__) >= set(PUBLIC_NAMES)
