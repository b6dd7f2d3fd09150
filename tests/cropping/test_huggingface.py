"""The real DETR and SAM on a few real photos. benchmarks/cropping.py runs DETR on all of them."""

import json

import numpy as np
import pytest

from petreid.config.sections import DetectorSettings
from petreid.cropping.detection_cache import DetectionCache
from petreid.cropping.detector import Box
from petreid.cropping.huggingface import MASK_SIZE

DOG, NO_PET = "coco/000000000074.jpg", "coco/000000000071.jpg"


@pytest.fixture
def directory(real_data):
    return real_data / "pet_boxes"


@pytest.fixture
def dog_box(directory):
    return Box(*json.loads((directory / "boxes.json").read_text())[DOG][0]["xyxy_rel"])


def test_detr_detects_the_dog_and_no_animal_in_a_photo_of_a_train(directory, dog_box, make_table, cache):
    table, detections = make_table(directory / DOG, directory / NO_PET), DetectionCache(DetectorSettings(), cache)
    detections.prepare_boxes(table)
    dog, train = map(detections.get_detection, table.itertuples())
    assert dog.box.compute_iou(dog_box) > 0.8
    assert (dog.animal_count, train.animal_count) == (1, 0)


def test_sam_segments_the_dog_in_its_box(directory, dog_box, make_table, cache):
    table, detections = make_table(directory / DOG, box=dog_box), DetectionCache(DetectorSettings(model="none"), cache)
    detections.prepare_silhouettes(table)
    silhouette = detections.get_silhouette(next(table.itertuples()))
    y, x = np.argwhere(silhouette).T / MASK_SIZE
    assert Box(x.min(), y.min(), x.max(), y.max()).compute_iou(dog_box) > 0.8
    assert 0.3 < silhouette.mean() / dog_box.area < 0.8
