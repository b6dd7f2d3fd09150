"""Training, embedding, indexing and searching decode a photo alike, and a stored model keeps its decoding."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from petreid import Gallery, index_photos, load_model, load_photo
from petreid.cropping.cropper import Cropper
from petreid.store.cache import Cache
from tests import harness
from tests.data.profiles import PROPHOTO, SRGB

ZERO_SHOT = {"method": "zero_shot"}


def convert_photos(source, destination, space):
    for path in source.rglob("*.jpg"):
        (output_path := destination / path.relative_to(source).with_suffix(".png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        space.convert_from_srgb(load_photo(path)).save(output_path, icc_profile=space.build_profile())
    return destination


@pytest.fixture(scope="module")
def photos(pets, tmp_path_factory):
    return convert_photos(pets, tmp_path_factory.mktemp("prophoto"), PROPHOTO)


@pytest.fixture(scope="module")
def trial(photos, tmp_path_factory):
    return harness.run_test_trial(photos, tmp_path_factory.mktemp("runs"), ZERO_SHOT)


@pytest.mark.parametrize(("space", "keeps_keys"), [(SRGB, True), (PROPHOTO, False)], ids=["srgb", "prophoto"])
def test_only_converted_photos_get_new_keys(pets, tmp_path, space, keeps_keys):
    planned = harness.plan_test_trial(convert_photos(pets, tmp_path, space), ZERO_SHOT)
    cropper = Cropper.from_recipe(planned.job.recipe, Cache.from_directory())
    assert {cropper.get_photo_key(row) == row.digest for row in planned.table.itertuples()} == {keeps_keys}


def test_trial_embeds_the_converted_photos(trial):
    images = list(map(load_photo, harness.list_query_photos(trial)))
    np.testing.assert_allclose(
        load_model(trial.path).embed(images), trial.read_arrays("embeddings")["query"], atol=1e-4
    )


@pytest.mark.parametrize("applies_profiles", [True, False])
def test_every_command_uses_the_decoding_of_the_stored_model(photos, trial, tmp_path, applies_profiles):
    load_model(trial.path).save(model_path := tmp_path / "model")
    if not applies_profiles:
        description = json.loads((model_path / "model.json").read_text())
        del description["recipe"]["color_profiles"]
        (model_path / "model.json").write_text(json.dumps(description))
        load_model(model_path).save(model_path := tmp_path / "copy")
    model, path = load_model(model_path), harness.list_query_photos(trial)[0]
    expected, other = model.embed(
        [load_photo(path, apply_profile=flag) for flag in (applies_profiles, not applies_profiles)]
    )
    assert expected @ other < 0.999
    assert (model.key == load_model(trial.path).key) == applies_profiles

    with Image.open(path) as image:
        np.testing.assert_allclose(model.embed([path, image]), [expected] * 2, atol=1e-4)
    unlabeled = shutil.copy(path, tmp_path)
    assert not harness.run_in_process("petreid", "embed", model_path, unlabeled, "--out", tmp_path / "rows.parquet")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "rows.parquet")["embedding"][0], expected, atol=1e-4)
    index_photos(photos / "test", tmp_path / "gallery", model=model_path)
    assert Gallery(tmp_path / "gallery").search(path, insist=True).matches[0].score == pytest.approx(1, abs=1e-4)
