"""Saved models, exported models and galleries of the released commit load and give the same embeddings."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from petreid import Gallery, export_model, index_photos, load_model
from tests.compatibility import golden
from tests.compatibility.golden import EXPECTED, GOLDEN, TRIAL_IDS


def assert_matches_released_model(path, name):
    model = load_model(path)
    assert model.key == EXPECTED["cases"][name]["model_key"]
    embeddings = model.embed(sorted(GOLDEN.glob("photos/test/*/0.jpg")))
    np.testing.assert_allclose(embeddings, load_file(GOLDEN / "embeddings.safetensors")[name], atol=1e-4)


def approximate_floats(value):
    """Return a JSON value that compares equal to values whose floats differ by rounding only."""
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [approximate_floats(item) for item in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.fixture(scope="module")
def output_directory(root):
    return golden.copy_output_directory("runs", root / "runs", root)


@pytest.mark.parametrize("name", TRIAL_IDS)
def test_saved_model_keeps_key_and_embeddings(output_directory, name):
    assert_matches_released_model(output_directory / "trials" / TRIAL_IDS[name], name)


@pytest.mark.usefixtures("root")
@pytest.mark.parametrize("name", TRIAL_IDS)
def test_exported_model_keeps_key_and_embeddings_without_pretrained_files(name):
    assert_matches_released_model(GOLDEN / "exports" / name, name)


@pytest.mark.parametrize("name", TRIAL_IDS)
def test_export_model_writes_released_tensors(output_directory, tmp_path, name):
    export_model(output_directory, tmp_path / "model", trial=TRIAL_IDS[name])

    actual, expected = (
        load_file(path / "weights.safetensors") for path in (tmp_path / "model", GOLDEN / "exports" / name)
    )
    np.testing.assert_equal(actual, expected)


@pytest.mark.usefixtures("root")
def test_gallery_returns_released_search_result(tmp_path):
    gallery = Gallery(shutil.copytree(GOLDEN / "gallery", tmp_path / "gallery"))

    result = gallery.search(GOLDEN / "photos/test/pet01/0.jpg", false_alarms=0.9, insist=True).as_json()

    expected = EXPECTED["gallery_search"]
    for key in ("verdict", "threshold", "matches"):
        assert result[key] == approximate_floats(expected[key]), key
    assert result.keys() >= expected.keys()


def test_gallery_accepts_its_trial_and_embeds_only_new_photos(root, output_directory, tmp_path):
    gallery = shutil.copytree(GOLDEN / "gallery", tmp_path / "gallery")
    trial = output_directory / "trials" / TRIAL_IDS["whiten_mirror"]

    indexed = index_photos(root / "photos/train", gallery, model=trial)

    assert (indexed.added, indexed.removed, indexed.photos, indexed.animals) == (44, 0, 56, 14)
