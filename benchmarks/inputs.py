"""Generate the benchmarks' inputs: photo tables, random photos, and random weights for offline runs."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from petreid.config.presets import apply_preset
from petreid.data.loading import read_photos
from petreid.store.cache import Cache

PHOTOS_PER_ANIMAL = {"train": 8, "val": 4, "test": 4}
LARGE_PHOTO_SIZE = (4000, 3000)


def write_photo_table(directory, animal_counts, *, large_photos=False):
    """Write a CSV with `animal_counts[split]` animals in each split, and return its path.

    The animals are MPDD's training dogs if `PETREID_TEST_DATA` is set, and synthetic otherwise.
    """
    data_directory = os.environ.get("PETREID_TEST_DATA")
    sources = [next(Path(data_directory, "MPDD").rglob("train"))] if data_directory else []
    table = read_photos(sources, Cache.from_directory(directory / "scan cache")).table
    groups = (rows for _, rows in table.groupby("identity") if len(rows) >= PHOTOS_PER_ANIMAL["train"])
    selected = pd.concat(
        next(groups)[: PHOTOS_PER_ANIMAL[split]].assign(split=split)
        for split, animal_count in animal_counts.items()
        for _ in range(animal_count)
    )[["path", "identity", "split"]]
    if large_photos:
        selected["path"] = [
            _write_large_photo(path, directory / f"{index}.jpg") for index, path in enumerate(selected["path"])
        ]
    selected.to_csv(directory / "photos.csv", index=False)
    return directory / "photos.csv"


def write_random_photos(directory, animal_count):
    """Write a directory of eight 640 x 480 photos for each animal, and return their paths."""
    rng, paths = np.random.default_rng(0), []
    for animal in range(animal_count):
        (directory / f"pet{animal}").mkdir(parents=True)
        pattern = rng.integers(0, 55, (24, 32, 3), np.uint8)
        for index in range(8):
            paths.append(directory / f"pet{animal}" / f"{index}.jpg")
            Image.fromarray(pattern + rng.integers(0, 200, pattern.shape, np.uint8)).resize((640, 480)).save(paths[-1])
    return paths


def locate_full_dataset(directory):
    """Return MPDD if `PETREID_TEST_DATA` is set, and otherwise generate as many photos in `directory`."""
    if data_directory := os.environ.get("PETREID_TEST_DATA"):
        return Path(data_directory, "MPDD")
    write_random_photos(directory / "photos", 150)
    return directory / "photos"


def write_random_hub_cache(directory, presets):
    """Fill a Hugging Face cache with the presets' encoders, with random weights, which do not affect timing."""
    import timm
    from safetensors.torch import save_file

    settings = [apply_preset(preset, {"method": method}) for preset in presets for method in ("vit", "resnet")]
    for name in {name for values in settings for name in (values.backbone, values.clip)}:
        network, commit = timm.create_model(name), "0" * 40
        repository = directory / f"models--{network.pretrained_cfg['hf_hub_id'].replace('/', '--')}"
        for path in (repository / "refs", repository / "snapshots" / commit):
            path.mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        file_name = "open_clip_model.safetensors" if name.endswith(".openai") else "model.safetensors"
        save_file(network.state_dict(), repository / "snapshots" / commit / file_name)


def _write_large_photo(source_path, output_path):
    """Upscale to 12 megapixels, and add noise so that the JPEG has about 3 MB, like a phone's."""
    width, height = LARGE_PHOTO_SIZE
    noise = np.tile(np.random.default_rng(0).integers(0, 14, (height // 10, width, 1), np.uint8), (10, 1, 1))
    pixels = np.asarray(Image.open(source_path).convert("RGB").resize(LARGE_PHOTO_SIZE, Image.Resampling.BILINEAR))
    Image.fromarray(np.minimum(pixels, 241) + noise).save(output_path, quality=90)
    return str(output_path)
