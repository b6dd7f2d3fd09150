"""Measure the default detector's accuracy on the photos in `$PETREID_TEST_DATA/pet_boxes`.

The first run takes about two minutes on one core. Later runs read the boxes from the cache.
"""

import json
import os
from pathlib import Path

from petreid.config.sections import DetectorSettings
from petreid.cropping.detection_cache import DetectionCache
from petreid.cropping.detector import Box
from petreid.data.loading import read_any_photos
from petreid.store.cache import Cache


def run_benchmark() -> dict[str, float]:
    directory, cache = Path(os.environ["PETREID_TEST_DATA"], "pet_boxes").resolve(), Cache.from_directory()
    ground_truth = {
        str(directory / name): pets for name, pets in json.loads((directory / "boxes.json").read_bytes()).items()
    }
    table, _ = read_any_photos(list(ground_truth), cache)
    detection_cache = DetectionCache(DetectorSettings(), cache)
    detection_cache.prepare_boxes(table)
    boxes = {row.path: detection_cache.get_detection(row).box for row in table.itertuples()}
    return {
        "photos_with_a_pet": sum(map(bool, ground_truth.values())),
        "correct_boxes": sum(
            any(box.compute_iou(Box(*pet["xyxy_rel"])) > 0.5 for pet in ground_truth[path])
            for path, box in boxes.items()
            if box
        ),
        "photos_without_a_pet": sum(not pets for pets in ground_truth.values()),
        "false_positive_boxes": sum(not ground_truth[path] for path, box in boxes.items() if box),
    }


if __name__ == "__main__":
    for name, value in run_benchmark().items():
        print(f"{name:24} {value}")
