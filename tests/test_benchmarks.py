"""The benchmarks run, and the baseline does the same work as petreid. No time is asserted."""

import json
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

from petreid.losses.arcface import ArcFace
from petreid.store.output_directory import OutputDirectory
from petreid.training.step import StepRunner
from tests import harness

BENCHMARK_DIRECTORY = harness.ROOT / "benchmarks"


@pytest.fixture(autouse=True)
def benchmarks_on_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)


def test_benchmark_scripts_define_run_benchmark():
    for name in import_module("run").SCRIPTS:
        assert callable(import_module(name).run_benchmark)


def test_baseline_trains_on_as_many_batches_as_petreid(pets, tmp_path):
    with patch.object(StepRunner, "run_step", autospec=True, side_effect=StepRunner.run_step) as step:
        record = harness.run_test_trial(pets, tmp_path, {"train.steps": "auto"}, cache=tmp_path / "cache").read_record()
    photos = pd.read_parquet(OutputDirectory.open(tmp_path).get_split_path(record.data.split))
    with torch.random.fork_rng(devices=[]):
        baseline = import_module("baseline_sweep").run_trial(
            record.settings, photos, torch.get_num_threads(), workers=0
        )

    expected = [len(call.args[1].views) for call in step.call_args_list]
    assert [size for epoch in baseline["epochs"] for size in epoch["batch_sizes"]] == expected != []
    require_equal_work = import_module("sweep_comparison").require_equal_work
    train_photo_count = sum(photos["split"] == "train")
    require_equal_work([record], [baseline], train_photo_count)
    baseline["epochs"][0]["batch_sizes"] *= 2
    with pytest.raises(SystemExit, match="batch_sizes"):
        require_equal_work([record], [baseline], train_photo_count)


def test_baseline_has_the_same_arcface_margin_and_scale():
    backbone = torch.nn.Identity()
    backbone.num_features = 8
    config = {"neck.dim": 16, "neck.dropout": 0, "dve.weight": 0, "arcface.margin": 0.3, "arcface.scale": 30}
    baseline = import_module("baseline_model").DualStream(config, backbone, clip=None, classes=5).arcface
    expected = ArcFace(5, 16, margin=0.3, scale=30)
    expected.prototypes.data = baseline.weight.data
    embeddings, labels = torch.randn(10, 16), torch.arange(10) % 5
    torch.testing.assert_close(baseline(embeddings, labels), expected(embeddings, labels))


def test_run_compares_petreid_with_baseline_on_ray(tmp_path, monkeypatch):
    run = import_module("run")
    settings = harness.MINIMAL_SETTINGS | {"dve.weight": 0.2}
    command = ["-m", "petreid", "sweep", "--no-ray"]  # Other tests cover petreid on Ray, which is slow to start.
    comparison = run.SweepComparison(command, {"train": 3, "val": 2, "test": 2}, (1, 1), "demo", settings=settings)
    monkeypatch.delenv("PETREID_TEST_DATA", raising=False)
    monkeypatch.setattr(run, "QUICK_COMPARISONS", {"smoke": comparison})
    monkeypatch.setattr("sys.argv", ["run.py", "--quick", "--json", str(tmp_path / "metrics.json")])

    run.main()

    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert {"smoke", "smoke_projected", "smoke_petreid_val_map", "smoke_baseline_val_map"} <= metrics.keys()
    assert np.isfinite(list(metrics.values())).all()
    assert [epoch["batch_sizes"] for epoch in comparison.baseline.trials[0]["epochs"]] == [[6, 6], [6, 6]]
