"""Measure how reading and splitting scale with the file count: ``python benchmarks/data.py [FILES]``."""

import io
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from PIL import Image
from timing import MAX_RSS_UNITS_PER_MB

from petreid.config.sections import SplitSettings
from petreid.data.file_scan import TIMESTAMP_RESOLUTION_SECONDS
from petreid.data.loading import read_photos
from petreid.data.splits import split_photos, summarize_dataset
from petreid.store.cache import Cache

FILE_COUNT = 150_000
PHOTOS_PER_ANIMAL = 10
PIXEL_BYTES = 16 * 16 * 3


def run_benchmark(file_count: int = FILE_COUNT) -> dict[str, float]:
    """Measure ``petreid data`` on tiny photos, one near-copy per animal among them, excluding imports.

    Growth is from a fifth of the files to all.
    """
    with tempfile.TemporaryDirectory() as temp_directory:
        root, cache = Path(temp_directory, "photos"), Cache(Path(temp_directory, "cache"))
        _, _, idle_mb = _measure_in_subprocess(_write_photos(root, range(100)), cache)
        _measure_in_subprocess(_write_photos(root, range(100, file_count // 5)), cache)
        _, fifth_cpu_seconds, fifth_mb = _measure_in_subprocess(root, cache)
        cold_seconds, _, _ = _measure_in_subprocess(_write_photos(root, range(file_count // 5, file_count)), cache)
        seconds, cpu_seconds, peak_mb = _measure_in_subprocess(root, cache)
    return {
        "files": file_count,
        "new_files_per_second": 0.8 * file_count / cold_seconds,
        "warm_seconds": seconds,
        "warm_cpu_seconds": cpu_seconds,
        "warm_peak_mb": peak_mb,
        "cpu_growth_for_5x_files": cpu_seconds / fifth_cpu_seconds,
        "memory_growth_for_5x_files": (peak_mb - idle_mb) / max(1, fifth_mb - idle_mb),
    }


def _write_photos(root: Path, indices: range) -> Path:
    template = io.BytesIO()
    Image.new("RGB", (16, 16)).save(template, "BMP")
    header, pixels, rng = template.getvalue()[:-PIXEL_BYTES], b"", random.Random(indices.start)
    for index in indices:
        directory = root / f"{index // PHOTOS_PER_ANIMAL:06}"
        directory.mkdir(parents=True, exist_ok=True)
        is_near_copy = index % PHOTOS_PER_ANIMAL == 1 and index > indices.start
        pixels = pixels[:-1] + bytes([pixels[-1] ^ 1]) if is_near_copy else rng.randbytes(PIXEL_BYTES)
        (directory / f"{index}.bmp").write_bytes(header + pixels)
    time.sleep(TIMESTAMP_RESOLUTION_SECONDS)
    return root


def _measure_in_subprocess(root: Path, cache: Cache) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_loading, root, cache).result()


def _measure_loading(root: Path, cache: Cache) -> tuple[float, float, float]:
    """Read and split the photos. Return the wall-clock seconds, CPU seconds and peak megabytes."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    photos = read_photos([root], cache)
    summarize_dataset(photos, split_photos(photos, SplitSettings()))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAX_RSS_UNITS_PER_MB
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time, peak_mb


if __name__ == "__main__":
    for name, value in run_benchmark(*map(int, sys.argv[1:])).items():
        print(f"{name}: {value:,.1f}")
