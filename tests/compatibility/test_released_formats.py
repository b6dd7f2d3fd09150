"""Directories that released versions wrote. Never regenerate a fixture: add another."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from petreid import Gallery, index_photos, load_model
from petreid.analysis.results import write_results
from petreid.store.output_directory import OutputDirectory
from tests import harness


@pytest.fixture(params=["format-1"])
def released(request, tmp_path):
    return shutil.copytree(harness.ROOT / "tests" / "fixtures" / request.param, tmp_path / "old")


def test_write_results_reproduces_released_results(released):
    stored = pd.read_parquet(released / "runs" / "results.parquet")
    columns = ["trial", "status", "method", "seed", "val_map", "test_map", "test_rank1", "best_epoch"]
    pd.testing.assert_frame_equal(write_results(OutputDirectory.open(released / "runs"))[columns], stored[columns])
    assert "zero_shot" in harness.run_subprocess(*harness.PETREID, "summary", released / "runs").stdout


def test_released_models_reproduce_stored_embeddings(released):
    directory = OutputDirectory.open(released / "runs")
    assert len(directory.read_records()) == 2
    for record in directory.read_records():
        trial = directory.get_trial(record.trial)
        photos = [released / path for path in harness.list_query_photos(trial)]
        embeddings = load_model(trial.path).embed(photos)
        np.testing.assert_allclose(embeddings, trial.read_arrays("embeddings")["query"], atol=1e-3)


def test_released_gallery_reproduces_search_result_and_accepts_new_photos(released):
    expected = json.loads((released / "search.json").read_text())
    actual = Gallery(released / "gallery").search(released / "synthetic/test/pet0/0.jpg", false_alarms=0.9).as_json()
    assert (actual["threshold"], actual["basis"]) == (expected["threshold"], expected["basis"])
    assert {match["identity"]: match["score"] for match in actual["matches"]} == pytest.approx(
        {match["identity"]: match["score"] for match in expected["matches"]}, abs=1e-3
    )
    indexed = index_photos(released / "synthetic" / "train", released / "gallery")
    assert (indexed.added, indexed.animals) == (8, 6)
