import json
import re
import shutil
import sys

import numpy as np
import pandas as pd

import petreid
from petreid.config.settings import Settings
from tests import harness


def test_export_index_and_search_commands_find_animal(run_cli, output_directory, source_directory, tmp_path):
    model_directory, gallery_path = tmp_path / "model", tmp_path / "gallery"
    photo = source_directory / "[red]Rex" / "0.jpg"
    (source_directory / "pet 2").rename(photo.parent)
    assert "Match thresholds" in run_cli("export", output_directory, "--out", model_directory).out
    output = run_cli("index", source_directory, "--gallery", gallery_path, "--model", model_directory)
    assert "21 photos of 7 animals" in output.out
    shutil.rmtree(model_directory)
    output = run_cli("search", photo, "--gallery", gallery_path, "--html", tmp_path / "a.html")
    assert "Likely match: [red]Rex" in output.out
    assert (tmp_path / "a.html").exists()

    process = harness.run_subprocess(
        sys.executable, "-X", "importtime", "-m", "petreid", "search", photo, "--gallery", gallery_path, "--json"
    )
    result = json.loads(process.stdout)
    assert (result["verdict"], result["matches"][0]["identity"]) == ("likely match", "[red]Rex")
    assert result["matches"][0]["score"] > result["threshold"]
    assert not re.findall(r"\| +(pandas|scipy|ray|transformers)$", process.stderr, re.MULTILINE)
    assert [line for line in process.stderr.splitlines() if not line.startswith(("import time:", "Warning:"))] == []


def test_index_defaults_to_pretrained_backbone(run_cli, holdout_photos, tmp_path):
    table = pd.DataFrame({"path": [holdout_photos[0][0], holdout_photos[1][0]], "identity": ["Rex", "Max"]})
    table.to_csv(tmp_path / "pets.csv")
    assert "uncalibrated" in run_cli("index", tmp_path / "pets.csv", "--gallery", tmp_path / "gallery").out
    result = petreid.Gallery(tmp_path / "gallery").search(holdout_photos[1][0])
    assert (result.verdict, [match.identity for match in result.matches]) == ("uncalibrated", ["Max", "Rex"])
    settings = petreid.load_model(tmp_path / "gallery").settings
    assert (settings.method, settings.backbone) == ("zero_shot", Settings().backbone)


def test_embed_writes_one_row_per_photo_and_never_overwrites_other_tables(
    run_cli, model_directory, source_directory, holdout_photos, tmp_path
):
    embeddings_path = tmp_path / "rows.parquet"
    run_cli("embed", model_directory, holdout_photos[9][0], "--out", embeddings_path)
    run_cli("embed", model_directory, source_directory, holdout_photos[9][0], "--out", embeddings_path)
    rows = pd.read_parquet(embeddings_path)
    assert (len(rows), rows["identity"].nunique(), rows["identity"].isna().sum()) == (22, 7, 1)
    expected = petreid.load_model(model_directory).embed(rows["path"])
    np.testing.assert_allclose(np.stack(rows["embedding"]), expected, atol=1e-4)
    rows[["path", "identity"]].to_parquet(embeddings_path)
    output = run_cli("embed", model_directory, embeddings_path, "--out", embeddings_path, status=2)
    assert "something other than embeddings" in output.err


def test_bad_input_prints_one_line_and_writes_no_files(
    run_cli, gallery_path, source_directory, model_directory, tmp_path
):
    (empty_directory := tmp_path / "empty").mkdir()
    new_directory = empty_directory / "new"
    for arguments, message in [
        (["search", tmp_path / "lost.jpg", "--gallery", gallery_path], "lost.jpg cannot be read"),
        (["search", source_directory / "pet 0" / "0.jpg", "--gallery", empty_directory], "no gallery"),
        (["index", empty_directory, "--gallery", new_directory, "--model", model_directory], "no photos"),
        (["index", source_directory, "--gallery", new_directory, "--model", source_directory], "not a petreid model"),
        (["export", empty_directory, "--out", new_directory], "no petreid results"),
    ]:
        (line,) = run_cli(*arguments, status=2).err.splitlines()
        assert message in line
    assert not list(empty_directory.iterdir())


def test_embed_output_inside_source_is_not_read_as_labels(run_cli, model_directory, source_directory, holdout_photos):
    run_cli("embed", model_directory, source_directory, "--out", source_directory / "rows.parquet")
    shutil.copy(holdout_photos[0][5], source_directory / "pet 0" / "new.jpg")
    output = run_cli("embed", model_directory, source_directory, "--out", source_directory / "rows.parquet")
    assert "22 embeddings" in output.out
