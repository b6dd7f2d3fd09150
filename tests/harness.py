"""Helpers that run real but minimal trials: a pretrained ViT-Tiny on synthetic photos at 32 pixels."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from petreid.cli import main
from petreid.config.presets import apply_preset
from petreid.store.cache import Cache
from petreid.store.output_directory import OutputDirectory
from petreid.sweep.options import Options
from petreid.sweep.planner import Planner
from petreid.sweep.study import Study
from petreid.training.context import TrialContext
from petreid.training.job import ResourceAllocation
from petreid.training.trainer import make_method

ROOT = Path(__file__).parents[1]
PETREID = [sys.executable, "-m", "petreid"]
TINY_BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MINIMAL_SETTINGS = {
    "backbone": TINY_BACKBONE,
    "clip": TINY_BACKBONE,
    "image_size": 32,
    "precision": "fp32",
    "parts.count": 2,
    "neck.dim": 32,
    "neck.clip_dim": 16,
    "batch.p": 3,
    "batch.k": 2,
    "train.epochs": 2,
    "train.frozen_epochs": 1,
    "train.steps": 2,
}


def plan_test_trial(data, changes=None, out="unused"):
    planner = Planner(Options(data=data, out=out), "fp32", Cache.from_directory())
    return planner.plan_trials([apply_preset("demo", MINIMAL_SETTINGS | (changes or {}))])[0]


def make_test_method(data, changes=None, **allocation):
    planned = plan_test_trial(data, changes)
    return make_method(
        TrialContext(
            planned.job.recipe,
            planned.table,
            Cache.from_directory(),
            ResourceAllocation(threads=1, **allocation),
        )
    )


def run_test_trial(data, out, changes=None, **options):
    """Run one trial as `petreid train` does, and return its `TrialDirectory`."""
    run_options = Options(
        data, out, "demo", MINIMAL_SETTINGS | (changes or {}), baselines=False, threads=1, ray=False, **options
    )
    (trial_id,) = Study("train").run(**vars(run_options))["trial"]
    return OutputDirectory.open(out).get_trial(trial_id)


def read_curves(trial):
    return [epoch.model_dump(exclude={"seconds"}) for epoch in trial.read_record().epochs]


def assert_same_result(trial, other):
    assert trial.read_record().status == other.read_record().status == "done"
    assert read_curves(trial) == read_curves(other)
    assert trial.read_record().metrics == other.read_record().metrics
    for split, embeddings in trial.read_arrays("embeddings").items():
        np.testing.assert_array_equal(embeddings, other.read_arrays("embeddings")[split])


def build_arguments(data, out, changes=None, without=()):
    """Return the command-line options of a minimal sweep, omitting the setting keys in `without`."""
    settings = {key: value for key, value in (MINIMAL_SETTINGS | (changes or {})).items() if key not in without}
    set_options = [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]
    return ["--data", str(data), "--out", str(out), "--preset", "demo", "--threads", "1", *set_options]


def run_subprocess(*command, status=0, env=None, **options):
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=900, env=os.environ | (env or {}), **options
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process


def run_in_process(*command):
    """Run a `petreid` command or a script without the startup time of a subprocess, and return its exit status."""
    program, *arguments = map(str, command)
    with patch("sys.argv", [program, *arguments]), patch("signal.signal"), pytest.raises(SystemExit) as raised:
        main() if program == "petreid" else runpy.run_path(program, run_name="__main__")
    return raised.value.code


def list_query_photos(trial):
    table = OutputDirectory(trial.path.parents[1]).read_split(trial.read_record())
    return table["path"][table["split"] == "query"].tolist()
