"""`petreid embed` on the animals that an exported model was trained on."""

import shutil

import pytest
from PIL import Image, ImageOps

from petreid import export_model
from petreid.data.loading import read_photos
from petreid.store.cache import Cache
from tests import harness


@pytest.fixture(scope="module")
def model_path(pets, tmp_path_factory):
    """An existing directory, into which the trial's own record of seen photos is copied first."""
    trial = harness.run_test_trial(pets, tmp_path_factory.mktemp("runs"), {"method": "whitened"})
    export_model(trial.path.parents[1], path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture
def embed_photos(model_path, run_cli, tmp_path):
    """Embed the directory `photos`, and return the warnings."""
    return lambda: run_cli("embed", model_path, tmp_path / "photos", "--out", tmp_path / "embeddings.parquet").err


@pytest.fixture
def photos(pets, tmp_path):
    return shutil.copytree(pets / "test", tmp_path / "photos")


def test_unseen_animals_give_no_warning(photos, embed_photos):
    assert not embed_photos()


@pytest.mark.parametrize("transform", [lambda image: image, ImageOps.mirror])
def test_resized_copies_under_another_name_are_reported(pets, photos, embed_photos, transform):
    (photos / "Rex").mkdir()
    for path in (pets / "train" / "pet 5").iterdir():
        transform(ImageOps.scale(Image.open(path), 0.75)).save(photos / "Rex" / path.name, quality=80)
    warnings = embed_photos()
    assert "used near-copies of" in warnings
    assert "of 1 animal (Rex)" in warnings


def test_other_photos_under_the_same_name_are_reported(photos, embed_photos):
    table = read_photos([], Cache.from_directory()).table
    (photos / "Pet 5").mkdir()
    shutil.copy(list(table.groupby("identity"))[5][1]["path"].max(), photos / "Pet 5")
    assert "used the names of 1 animal (Pet 5)" in embed_photos()


def test_unlabeled_training_photo_is_reported(pets, tmp_path, embed_photos):
    shutil.copytree(pets / "train" / "pet 5", tmp_path / "photos")
    assert "used 4 of these photos." in embed_photos()


def test_export_does_not_need_the_photos(pets, tmp_path):
    trial = harness.run_test_trial(shutil.copytree(pets, tmp_path / "pets"), tmp_path / "runs", {"method": "whitened"})
    shutil.rmtree(tmp_path / "pets")
    export_model(trial.path.parents[1], tmp_path / "model")
    assert '"perceptual_hashes":[]' in (tmp_path / "model" / "seen_photos.json").read_text()
