"""Benchmark a search of 100,000 photos: its time relative to the forward pass, its memory, and a cold start.

    python benchmarks/matching.py

The model is the pretrained ViT-B, and the gallery's embeddings are random. Times are wall-clock medians.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import psutil
import torch
from timing import time_command

from petreid.data.image_io import load_photo
from petreid.data.schema import BOX_COLUMNS
from petreid.data.synthetic import generate_demo_dataset
from petreid.export.bundle import Bundle
from petreid.matching import gallery_store
from petreid.matching.gallery import Gallery
from petreid.matching.gallery_store import MODEL_DIRECTORY, create_gallery_directory
from petreid.store.cache import Cache

PHOTO_COUNT = 100_000
PHOTOS_PER_ANIMAL = 4


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def write_gallery(directory: Path) -> int:
    """Write a gallery of random embeddings, and return their size in bytes."""
    bundle = Bundle.from_pretrained(Cache.from_directory())
    bundle.save_to_directory(create_gallery_directory(directory) / MODEL_DIRECTORY)
    embeddings = np.random.default_rng(0).standard_normal((PHOTO_COUNT, bundle.model.embedding_dim), np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    names = [f"animal {index // PHOTOS_PER_ANIMAL:06}" for index in range(PHOTO_COUNT)]
    paths = [f"/shelter/photos/{name}/{index}.jpg" for index, name in enumerate(names)]
    table = pd.DataFrame({"identity": names, "name": names, "path": paths, "digest": paths})
    gallery_store.write_entries(
        directory, table.reindex(columns=[*gallery_store.TEXT_COLUMNS, *BOX_COLUMNS]), embeddings, bundle.model.key
    )
    return embeddings.nbytes


def benchmark_warm_search(directory: Path, photo: Path, embedding_bytes: int) -> dict[str, float]:
    gallery, image = Gallery(directory), torch.rand(1, 3, 224, 224)

    @torch.inference_mode()
    def forward() -> object:
        return gallery.model(image.to(gallery.model.device)).cpu()

    forward()
    initial_rss = psutil.Process().memory_info().rss
    gallery.search(photo, insist=True)
    rss_growth = psutil.Process().memory_info().rss - initial_rss
    functions = {
        "forward": forward,
        "search": lambda: gallery.search(photo, insist=True),
        "reranked": lambda: gallery.search(photo, insist=True, rerank=True),
    }
    # Time each function in a separate loop: interleaving with the searches inflates the forward pass's time.
    times = {name: median(measure_seconds(function) for _ in range(9)) for name, function in functions.items()}
    return {
        "forward_seconds": times["forward"],
        "search_over_forward": times["search"] / times["forward"],
        "reranked_search_over_forward": times["reranked"] / times["forward"],
        "search_memory_over_embeddings": rss_growth / embedding_bytes,
    }


def run_benchmark() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temp_directory:
        directory, photo = Path(temp_directory, "gallery"), Path(temp_directory, "query.jpg")
        load_photo(min(generate_demo_dataset(Cache.from_directory()).rglob("*.jpg"))).resize((1600, 1200)).save(photo)
        metrics = benchmark_warm_search(directory, photo, write_gallery(directory))
        command = ["-m", "petreid", "search", photo, "--gallery", directory, "--insist"]
        cold_seconds = median(time_command(*command).seconds for _ in range(3))
        return metrics | {"cold_search_seconds": cold_seconds}


if __name__ == "__main__":
    for name, value in run_benchmark().items():
        print(f"{name:40} {value:.3f}")
