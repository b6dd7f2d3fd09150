"""Train a real YOLOv8n from scratch to detect red cats and blue dogs: ``python train_yolo.py WEIGHTS``."""

import shutil
import sys

import numpy as np
from PIL import Image

from petreid.cropping.yolo_process import configure_ultralytics

IMAGE_SIZE = 64
CLASS_COLORS = [(220, 30, 30), (30, 30, 220)]


def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise SystemExit(f"ultralytics attempted network access: {arguments}")


def write_dataset(directory, image_count):
    rng = np.random.default_rng(0)
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir()
    for index in range(image_count):
        size = rng.integers(20, 44, 2)
        corner = rng.integers(0, IMAGE_SIZE - size)
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), (int(rng.integers(90, 170)),) * 3)
        image.paste(CLASS_COLORS[index % 2], (*corner, *(corner + size)))
        image.save(directory / "images" / f"{index}.png")
        label = [index % 2, *(corner + size / 2) / IMAGE_SIZE, *size / IMAGE_SIZE]
        (directory / "labels" / f"{index}.txt").write_text(" ".join(map(str, label)))
    (directory / "pets.yaml").write_text(f"path: {directory}\ntrain: images\nval: images\nnames: [Cat, Dog]\n")


if __name__ == "__main__":
    sys.addaudithook(reject_network_access)
    with configure_ultralytics() as temporary_directory:
        from ultralytics import YOLO
        from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

        (USER_CONFIG_DIR / "Arial.ttf").touch()  # Without it, and with AMP, training downloads files.
        SETTINGS.update(raytune=False)
        write_dataset(temporary_directory, 96)
        model = YOLO("yolov8n.yaml")
        zeroed = dict.fromkeys(("mosaic", "hsv_h", "scale", "translate", "warmup_epochs", "workers"), 0)
        disabled = dict.fromkeys(("amp", "plots", "val", "pretrained"), False)
        schedule = {"epochs": 10, "batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 2e-3, "lrf": 0.1}
        model.train(
            data=temporary_directory / "pets.yaml",
            project=temporary_directory,
            imgsz=IMAGE_SIZE,
            device="cpu",
            **zeroed,
            **disabled,
            **schedule,
        )
        shutil.copyfile(model.trainer.last, sys.argv[1])
