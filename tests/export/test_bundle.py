import shutil
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import petreid
from petreid.errors import InputError
from petreid.evaluation.calibration import Calibration
from petreid.export.bundle import export_model
from tests import harness
from tests.cropping.small_sam import save_small_sam

EMBED_SCRIPT = """
import sys, numpy, petreid
sys.modules["ray"] = None
numpy.save(sys.argv[1], petreid.load_model(sys.argv[2]).embed(sys.argv[3:]))
"""


def test_export_reproduces_trial_embeddings_without_cache_network_or_ray(trials, output_directory, tmp_path):
    trial = trials["dual_stream"]
    export_model(output_directory, tmp_path / "model", trial=trial.path.name)
    description_path = tmp_path / "model" / "model.json"
    description_path.write_text(description_path.read_text().replace('"path": "', '"path": "/not/on/this/machine'))
    empty_caches = {name: str(tmp_path / "empty") for name in ("HF_HOME", "HF_HUB_CACHE", "PETREID_CACHE")}
    photos = harness.list_query_photos(trial)[:20]
    arguments = [sys.executable, "-c", EMBED_SCRIPT, tmp_path / "rows.npy", tmp_path / "model", *photos]
    harness.run_subprocess(*arguments, env=empty_caches | {"HF_HUB_OFFLINE": "1"})
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), trial.read_arrays("embeddings")["query"][:20], atol=1e-4)


def test_export_defaults_to_best_trial_and_writes_model_card_and_calibration(trials, output_directory, tmp_path):
    best_trial = max(trials.values(), key=lambda trial: trial.read_record().metrics["val_map"])
    export_model(output_directory, tmp_path)
    assert petreid.load_model(tmp_path).key == petreid.load_model(best_trial.path).key
    model_card = (tmp_path / "README.md").read_text()
    metrics = best_trial.read_record().metrics
    assert all(text in model_card for text in (best_trial.path.name, f"{100 * metrics['val_map']:.1f}", "synthetic"))
    (impostors,) = Calibration.from_directory(tmp_path).impostors
    assert impostors.pairs == metrics["val_impostors"]
    assert (tmp_path / "weights.safetensors").stat().st_mode == (tmp_path / "model.json").stat().st_mode


def test_export_never_overwrites_other_files(trials, output_directory, model_directory, tmp_path):
    export_model(output_directory, model_directory, trial=trials["whitened"].path.name)
    with pytest.raises(InputError, match="another model"):
        export_model(output_directory, model_directory, trial=trials["dual_stream"].path.name)
    (tmp_path / "README.md").write_text("user notes")
    with pytest.raises(InputError, match="other files"):
        export_model(output_directory, tmp_path)
    assert (tmp_path / "README.md").read_text() == "user notes"
    with pytest.raises(InputError, match="Did you mean"):
        export_model(output_directory, tmp_path / "new", trial=trials["whitened"].path.name[:6])


def test_export_includes_segmenter(pets, tmp_path):
    sam_path = save_small_sam(tmp_path / "sam")
    changes = {"method": "zero_shot", "crop": "silhouette", "detector.model": "none", "detector.segmenter": sam_path}
    trial = harness.run_test_trial(pets, tmp_path / "runs", changes)
    export_model(tmp_path / "runs", tmp_path / "model")
    shutil.rmtree(sam_path)
    model, photos = petreid.load_model(tmp_path / "model"), harness.list_query_photos(trial)
    np.testing.assert_allclose(model.embed(photos), trial.read_arrays("embeddings")["query"], atol=1e-4)
    assert not np.allclose(model.embed(photos), model.embed(photos, crop=False), atol=1e-2)


def test_exported_model_embeds_pil_image_like_its_file(model_directory, holdout_photos, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(holdout_photos[0][0]).convert("RGBA").save(path := tmp_path / "rotated.png", exif=exif)
    model = petreid.load_model(model_directory)
    np.testing.assert_array_equal(model.embed(Image.open(path)), model.embed(path))


def test_exported_model_rejects_mismatched_weights(trials, model_directory, tmp_path):
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    shutil.copy(trials["dual_stream"].model_path / "weights.safetensors", tmp_path)
    with pytest.raises(InputError, match="do not fit"):
        petreid.load_model(tmp_path)


def test_int8_export_is_quantized_and_close_to_its_trial(trials, output_directory, tmp_path):
    trial = trials["whitened"]
    export_model(output_directory, tmp_path, trial=trial.path.name, int8=True)
    model = petreid.load_model(tmp_path)
    assert model.settings.precision == "int8"
    similarities = (model.embed(harness.list_query_photos(trial)) * trial.read_arrays("embeddings")["query"]).sum(1)
    assert similarities.mean() > 0.9
