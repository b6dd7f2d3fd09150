"""The YOLO detector, with a YOLOv8n that a fixture trains. No test in this file may trigger a download."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
from PIL import ExifTags, Image

from petreid.config.sections import DetectorSettings
from petreid.cropping import yolo
from petreid.cropping.detection_cache import DetectionCache
from petreid.cropping.detector import Box
from petreid.data.schema import BOX_COLUMNS
from petreid.errors import InputError
from tests.cropping.train_yolo import CLASS_COLORS

CAT, DOG = Box(0.1, 0.2, 0.6, 0.8), Box(0.5, 0.1, 0.95, 0.7)

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="the yolo extra is not installed")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("yolo") / "Rex's best.pt"
    subprocess.run([sys.executable, Path(__file__).with_name("train_yolo.py"), path], check=True)
    return path


@pytest.fixture
def photos(tmp_path):
    """A red cat, a blue dog that is stored with an EXIF rotation, and an empty background."""
    (directory := tmp_path / "photos").mkdir()
    cat, dog, empty = (Image.new("RGB", (400, 300), "grey") for _ in range(3))
    cat.paste(CLASS_COLORS[0], CAT.to_pixels(cat.size))
    dog.paste(CLASS_COLORS[1], DOG.to_pixels(dog.size))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cat.save(directory / "1 <b>cat.png")
    dog.transpose(Image.Transpose.ROTATE_90).save(directory / "2 dog.jpg", exif=exif)
    empty.save(directory / "3 empty.png")
    return sorted(directory.iterdir())


def detect_in_blank_image(cache, **settings):
    return DetectionCache(DetectorSettings(**settings), cache).detect_subject(Image.new("RGB", (64, 64)))


def test_crop_command_caches_upright_boxes_and_writes_no_ultralytics_settings(weights, photos, tmp_path):
    (config := tmp_path / "config").mkdir()
    (photos[0].parent / "broken.jpg").touch()
    environment = os.environ | {"XDG_CONFIG_HOME": str(config), "YOLO_CONFIG_DIR": str(config)}
    settings = ["--set", f"detector.model={weights}", "--set", "detector.confidence=0.3"]
    command = [sys.executable, "-m", "petreid", "crop", "photos", "--cache", "cache", "--json", *settings]

    first, second = (
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )

    report = json.loads(first.stdout)
    assert (report["photos"], report["fallbacks"], report["several_animals"], len(report["skipped"])) == (3, 1, 0, 1)
    cat, dog, _ = (Box(*box) for box in pd.read_parquet(report["boxes"])[BOX_COLUMNS].to_numpy())
    assert min(cat.compute_iou(CAT), dog.compute_iou(DOG)) > 0.6
    sheet = Path(report["sheet"]).read_text()
    assert sheet.count("<figure>") == 3
    assert "&lt;b&gt;cat" in sheet
    assert ("Detecting animals" in first.stderr, second.stderr, second.stdout) == (True, "", first.stdout)
    assert not list(config.iterdir())
    assert {path.name for path in tmp_path.iterdir()} == {"cache", "config", "photos", "runs"}


def test_yolo_filters_classes_by_name_and_reads_published_weights_from_the_cache(weights, photos, make_table, cache):
    cache.get_path("yolo").mkdir(parents=True)
    shutil.copyfile(weights, cache.get_path("yolo", "cached.pt"))
    table = make_table(*photos)
    detections = DetectionCache(DetectorSettings(model="cached.pt", classes="DOG", confidence=0.3), cache)
    detections.prepare_boxes(table)
    assert [detections.get_detection(row).animal_count for row in table.itertuples()] == [0, 1, 0]
    assert "ultralytics" not in sys.modules


def test_yolo_rejects_an_unknown_class_with_a_suggestion(weights, cache):
    with pytest.raises(InputError, match=r"has no class 'dgo'\. Did you mean 'dog'"):
        detect_in_blank_image(cache, model=str(weights), classes="cat + dgo")


def test_detection_key_depends_on_the_weights_content_and_the_settings(weights, tmp_path, cache):
    def compute_key(model, **settings):
        return DetectionCache(DetectorSettings(model=str(model), **settings), cache).key

    copy = shutil.copyfile(weights, tmp_path / "copy.pt")
    assert compute_key(copy) == compute_key(weights)
    copy.write_bytes(b"other weights")
    assert (
        len(
            {
                compute_key(weights),
                compute_key(copy),
                compute_key(weights, classes="dog"),
                compute_key(weights, confidence=0.5),
            }
        )
        == 4
    )


def test_yolo_rejects_missing_and_corrupted_weights(tmp_path, cache):
    (tmp_path / "corrupted.pt").touch()
    for name, message in {
        "corrupted.pt": "empty, truncated or corrupted",
        "absent.pt": r"absent\.pt does not exist",
    }.items():
        with pytest.raises(InputError, match=message):
            detect_in_blank_image(cache, model=str(tmp_path / name))


def test_yolo_without_ultralytics_names_the_extra(cache, monkeypatch):
    monkeypatch.setattr(yolo, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"petreid\[yolo\]"):
        detect_in_blank_image(cache, model="unpublished.pt")
