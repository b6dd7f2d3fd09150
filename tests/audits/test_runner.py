"""The audit commands, run on the trials of a real background study."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from petreid import InputError, load_model, load_photo, rerank, retrieval_metrics
from petreid.analysis.trials import Trial
from petreid.audits.context import AuditContext
from petreid.audits.corruptions import CorruptionAudit
from petreid.store.audit_results import read_audit
from petreid.store.cache import Cache
from petreid.store.output_directory import OutputDirectory
from tests import harness

SCRIPT = harness.ROOT / "sweeps" / "background.py"
SETTINGS = ["method=vit", "train.epochs=2", "train.frozen_epochs=2", "image_size=48", "detector.margin=0"]


@pytest.fixture(scope="module")
def study_output(tmp_path_factory, background_biased_table, fast_mask_settings):
    output_directory = tmp_path_factory.mktemp("runs")
    settings = [f"--set={setting}" for setting in (*SETTINGS, *fast_mask_settings)]
    options = ["--data", background_biased_table, "--out", output_directory, "--preset=demo", "--seeds=1,2", "--no-ray"]
    assert harness.run_in_process(SCRIPT, *options, *settings) == 0
    return output_directory


@pytest.fixture
def directory(study_output, tmp_path):
    return OutputDirectory.open(shutil.copytree(study_output, tmp_path / "runs"))


def find_record(directory, method="vit", crop="none"):
    records = directory.read_records()
    return next(record for record in records if (record.settings["method"], record.settings["crop"]) == (method, crop))


def read_test_splits(directory, record):
    table = directory.read_split(record)
    return table[table["split"] == "query"], table[table["split"] == "gallery"]


def test_background_audit_detects_a_score_that_comes_from_the_background(directory):
    results = read_audit(directory, "background")
    trained = results[results["method"] == "vit"]
    assert trained.groupby(["crop", "condition"])["seed"].nunique().tolist() == [2] * 12
    scores = results[results["method"] == "zero_shot"].set_index("condition")["test_map"]
    assert min(scores["original"], scores["erased"]) > 0.75 > 0.5 > scores["box_mask"]


def test_background_audit_scores_a_model_trained_on_crops_on_uncropped_photos(directory):
    record = find_record(directory, crop="soft")
    model, (query, gallery) = (
        load_model(directory.get_trial(record.trial).model_path),
        read_test_splits(directory, record),
    )
    embeddings = (model.embed(rows["path"].tolist(), crop=False) for rows in (query, gallery))
    expected = retrieval_metrics(*embeddings, query["identity"], gallery["identity"]).map
    results = read_audit(directory, "background").set_index(["trial", "condition"])
    assert results["test_map"][record.trial, "original"] == pytest.approx(expected)
    assert expected != record.metrics["test_map"]


def test_background_audit_prints_stored_results_without_loading_a_model(run_cli, directory, monkeypatch):
    monkeypatch.delattr(AuditContext, "model")
    output = run_cli("audit", "background", directory.path).out
    scores = 100 * read_audit(directory, "background").query("crop == 'soft' and condition == 'box_mask'")["test_map"]
    line = next(line for line in output.splitlines() if "crop=soft" in line)
    assert f"{scores.mean():.1f} ± {scores.std(ddof=1):.1f}" in line


@pytest.mark.parametrize("crop", ["none", "soft"])
def test_corruption_audit_corrupts_only_the_queries(run_cli, directory, crop):
    record = find_record(directory, crop=crop)
    output = run_cli("audit", "corruptions", directory.path, "--trial", record.trial).out

    model, (query, gallery) = (
        load_model(directory.get_trial(record.trial).model_path),
        read_test_splits(directory, record),
    )
    images = (load_photo(path).crop((96, 0, 160, 64) if crop == "soft" else None) for path in query["path"])
    dark = [Image.fromarray(np.asarray(image.resize((48, 48))) // 2) for image in images]
    embeddings = model.embed(dark, crop=False), model.embed(gallery["path"].tolist())
    results = read_audit(directory, "corruptions")
    scores = results[results["trial"] == record.trial].set_index("condition")["test_map"]
    assert (len(results), set(results["seed"])) == (20, {1, 2})
    assert scores["original"] == record.metrics["test_map"]
    assert scores["dark"] == pytest.approx(retrieval_metrics(*embeddings, query["identity"], gallery["identity"]).map)

    by_seed = 100 * results.pivot(index="seed", columns="condition", values="test_map")
    for condition, change in by_seed.drop(columns="original").sub(by_seed["original"], axis=0).items():
        marker = "~" if abs(change.mean()) <= 2 * by_seed["original"].std() else " "
        line = next(line for line in output.splitlines() if line.startswith(condition))
        assert f"{marker}{change.mean():+z.1f} ± {change.std():.1f}" in line


def test_reranking_audit_matches_rerank_for_each_k1(run_cli, directory):
    record = find_record(directory, crop="soft")
    (query, gallery), stored = (
        read_test_splits(directory, record),
        directory.get_trial(record.trial).read_arrays("embeddings"),
    )
    for k1 in (20, 3):
        run_cli("audit", "reranking", directory.path, "--k1", k1)
        ranked = gallery["identity"].to_numpy()[rerank(stored["query"], stored["gallery"], k1=k1)]
        is_match = ranked == query["identity"].to_numpy()[:, None]
        results = read_audit(directory, "reranking").set_index(["trial", "condition"])
        expected = (is_match.cumsum(axis=1) / np.arange(1, len(gallery) + 1))[is_match].mean()
        assert results["test_map"][record.trial, "reranked"] == pytest.approx(expected)
        assert len(results) == 2 * len(directory.read_records())


def test_verification_audit_prints_the_recorded_metrics(run_cli, directory):
    record = find_record(directory, "zero_shot")
    output = run_cli("audit", "verification", directory.path, "--trial", record.trial).out
    assert f"{100 * record.metrics['test_auc']:.1f}" in output
    assert "whitened" not in output


def test_read_audit_drops_results_with_an_outdated_scoring_key(directory):
    record = find_record(directory)
    directory.get_trial(record.trial).write_record(record.model_copy(update={"scoring": "other photos"}))
    trial_ids = {other.trial for other in directory.read_records()}
    assert set(read_audit(directory, "background")["trial"]) == trial_ids - {record.trial}


def test_audit_rejects_a_photo_that_changed_since_scoring(run_cli, directory, tmp_path):
    path = directory.get_split_path(find_record(directory).data.split)
    table = pd.read_parquet(path)
    Image.new("RGB", (64, 64)).save(tmp_path / "edited.png")
    table.loc[(table["split"] == "query").idxmax(), "path"] = str(tmp_path / "edited.png")
    table.to_parquet(path)
    assert re.search(
        r"changed or moved, such as .*edited\.png", run_cli("audit", "corruptions", directory.path, status=2).err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["corruptions", "--trial", "abc"], "no finished trial 'abc'"),
        (["reranking", "--study", "backgrund"], "Did you mean 'background'"),
        (["background", "--set", "train.lr=1"], "train.lr has no effect"),
    ],
)
def test_audit_rejects_invalid_options(run_cli, directory, arguments, message):
    assert re.search(message, run_cli("audit", *arguments, directory.path, status=2).err)


def test_background_study_requires_data(capsys):
    assert harness.run_in_process(SCRIPT) == 2
    assert "--data" in capsys.readouterr().err


def test_audit_rejects_a_trial_whose_weights_a_search_deleted(directory):
    record = find_record(directory).model_copy(update={"model_kept": False})
    with pytest.raises(InputError, match=f"deleted the weights of trial {record.trial}"):
        CorruptionAudit().evaluate_trial(AuditContext(Trial(record, directory), Cache.from_directory()))
