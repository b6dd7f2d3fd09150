from typing import get_args

import numpy as np
import optuna
import pytest

from petreid import InputError, Range, Search
from petreid.config.overrides import DEFAULTS
from petreid.config.settings import Settings
from petreid.sweep.options import Options
from petreid.sweep.search.history import SearchHistory
from petreid.sweep.search.spec import SearchSpec
from tests import harness

PLUGIN_SOURCE = """
from __future__ import annotations

def Real(classes, dim, *, size: float = 1, optional: float | None = None, either: int | float = 1): ...
def Whole(classes, dim, *, size: int = 1): ...
"""


def build_family_space(space, fixed=None):
    spec = SearchSpec("test", space, {}, [{}], ["val_map"], [1], 1, 1, 1, Options(preset="demo"))
    return spec.build_family_space(fixed or {})


def sample_values(tmp_path, key, interval, fixed=None):
    space = build_family_space({key: interval}, fixed)
    history = SearchHistory(tmp_path / "absent.db", "test", space, ["val_map"], 0, dry_run=True)
    return [history.sample_point()[1][key] for _ in range(8)]


@pytest.fixture
def plugin_path(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    return tmp_path / "plugin.py"


@pytest.mark.parametrize(
    ("key", "interval", "expected_type"),
    [
        ("whitening.power", Range(0, 1), float),
        ("whitening.emphasis", Range(0, 2), float),
        ("arcface.scale", Range(16, 64, log=True), float),
        ("batch.k", Range(2.0, 8.0), int),
        ("batch.k", Range(np.int64(2), np.int64(8)), int),
        ("train.steps", Range(1e1, 1e3, log=True), int),
    ],
)
def test_type_of_setting_decides_what_is_sampled(tmp_path, key, interval, expected_type):
    values = sample_values(tmp_path, key, interval)
    assert {type(value) for value in values} == {expected_type}
    assert all(interval.low <= value <= interval.high for value in values) and len(set(values)) > 2


def test_every_numeric_setting_gets_the_type_of_its_annotation():
    numeric_keys = [key for key, value in DEFAULTS.items() if type(value) in (int, float) and value >= 1]
    for key in (key for key in numeric_keys if "." in key and not key.startswith("split.")):
        section, name = key.split(".")
        annotation = Settings.model_fields[section].annotation.model_fields[name].annotation
        for bound in (int(DEFAULTS[key]), float(int(DEFAULTS[key]))) if not get_args(annotation) else ():
            space = build_family_space({key: Range(bound, bound), "loss": ["arcface"]})
            assert type(space[key].low) is annotation, key


@pytest.mark.parametrize(
    ("plugin_name", "key", "interval", "expected_type"),
    [
        ("Real", "own.size", Range(0, 1), float),
        ("Real", "own.optional", Range(0, 1), float),
        ("Real", "own.either", Range(0, 1), float),
        ("Whole", "own.size", Range(1.0, 9.0), int),
    ],
)
def test_annotation_of_plugin_decides_what_is_sampled(tmp_path, plugin_path, plugin_name, key, interval, expected_type):
    values = sample_values(tmp_path, key, interval, {"loss": f"{plugin_path}:{plugin_name}"})
    assert {type(value) for value in values} == {expected_type}


def test_searched_plugins_decide_the_type_unless_they_disagree(plugin_path):
    space = {"own.size": Range(0, 1), "loss": ["arcface", f"{plugin_path}:Real"]}
    assert type(build_family_space(space)["own.size"].low) is float
    with pytest.raises(InputError, match="integer in one plug-in and a float in another"):
        build_family_space(space | {"loss": [f"{plugin_path}:Real", f"{plugin_path}:Whole"]})


@pytest.mark.parametrize("interval", [Range(1.5, 4), Range(2, 4.5)])
def test_integer_setting_rejects_fractional_bound(interval):
    with pytest.raises(InputError, match=r"batch\.k .*integer"):
        build_family_space({"batch.k": interval})


@pytest.mark.parametrize("bounds", [("0", "1"), (0, float("inf")), (float("nan"), 1), (None, 1)])
def test_range_rejects_bounds_that_are_not_finite_numbers(bounds):
    with pytest.raises(InputError, match="finite numbers"):
        Range(*bounds)


def test_ranges_of_the_right_type_keep_the_repr_that_names_stored_histories():
    space = {"arcface.scale": Range(16, 64.0), "batch.k": Range(2, 8), "neck.relu": [True, False]}
    assert repr(build_family_space(space)) == repr(space)


def test_search_with_integer_bounds_shares_the_history_of_float_bounds(pets, tmp_path):
    for trial_count, interval in enumerate([Range(0, 1), Range(0.0, 1.0)], 1):
        search = Search("power", {"whitening.power": interval}, {"method": "whitened"}, trials=trial_count, seeds=[1])
        search.run(data=pets, out=tmp_path, preset="demo", settings=harness.MINIMAL_SETTINGS, ray=False, threads=1)
    points = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/search/power.db").trials
    assert [0 < point.params["whitening.power"] < 1 for point in points] == [True, True]
