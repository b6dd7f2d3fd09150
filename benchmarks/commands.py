"""Time every command from start to exit, on 160 photos and on ten times as many, with the `small` preset's ViT-Tiny.

Then time `embed` and `index` with `fast`'s ViT-B against a plain timm loop. The argument `embed` runs only that.
"""

import json
import sys
import tempfile
from pathlib import Path

from inputs import write_random_photos
from timing import time_command

from petreid.config.presets import apply_preset

BENCHMARK_DIRECTORY = Path(__file__).parent
ANIMAL_COUNT = 20
VIT_B_ANIMAL_COUNT = 60


def time_baseline(preset, directory):
    settings = apply_preset(preset, {})
    script = BENCHMARK_DIRECTORY / "baseline_embedding.py"
    return time_command(script, settings.backbone, settings.image_size, "photos", cwd=directory)


def time_commands(directory, animal_count):
    """Time each command from an empty cache, except the audit, which reuses the trial's."""
    photos = write_random_photos(directory / "photos", animal_count)
    train_options = ["--preset", "small", "--set", "method=whitened"]
    commands = {
        "data": ["data", "photos", "--cache", "data"],
        "crop": ["crop", *photos[: animal_count // 10], "--cache", "crop", "--out", "crops"],
        "train_whitened": ["train", "--data", "photos", *train_options, "--cache", "train"],
        "audit_verification": ["audit", "verification"],
        "audit_reranking": ["audit", "reranking"],
        "audit_corruptions": ["audit", "corruptions", "--cache", "train"],
        **{name: [name] for name in ("status", "collect", "summary", "pareto", "report")},
        "export": ["export", "--out", "model"],
        "embed": ["embed", "model", "photos", "--out", "embeddings.parquet", "--cache", "embed"],
        "index": ["index", "photos", "--gallery", "gallery", "--model", "model", "--cache", "index"],
        "search": ["search", photos[0], "--gallery", "gallery", "--insist"],
    }
    measurements = {
        name: time_command("-m", "petreid", *arguments, cwd=directory) for name, arguments in commands.items()
    }
    return measurements | {"baseline_embedding": time_baseline("small", directory)}


def compare_vit_b_embedding():
    """Time whole commands on the same photos, each from an empty cache, at the default precision."""
    commands = {
        "fast": ["train", "--data", "photos", "--preset", "fast"],
        "embed": ["embed", "runs", "photos", "--out", "embeddings.parquet"],
        "index": ["index", "photos", "--gallery", "gallery", "--model", "runs"],
    }
    with tempfile.TemporaryDirectory() as directory:
        time_command("-m", "petreid", "fetch", "--preset", "fast", cwd=directory)
        photo_count = len(write_random_photos(Path(directory, "photos"), VIT_B_ANIMAL_COUNT))
        baseline = time_baseline("fast", directory)
        metrics = {"vit_b_photos": photo_count, "baseline_vit_b_seconds": baseline.seconds}
        for name, arguments in commands.items():
            measurement = time_command("-m", "petreid", *arguments, "--cache", f"{name}-cache", cwd=directory)
            metrics |= {
                f"{name}_vit_b_seconds": measurement.seconds,
                f"{name}_vit_b_speedup_over_timm": baseline.seconds / measurement.seconds,
                f"{name}_vit_b_cpu_time_speedup_over_timm": baseline.cpu_seconds / measurement.cpu_seconds,
            }
    return metrics


def run_benchmark():
    with tempfile.TemporaryDirectory() as temp_directory:
        time_command("-m", "petreid", "fetch", "--preset", "small", "--set", "crop=soft", cwd=temp_directory)
        metrics = {
            "import_seconds": time_command("-c", "import petreid", cwd=temp_directory).seconds,
            "help_seconds": time_command("-m", "petreid", "--help", cwd=temp_directory).seconds,
        }
        for size, animal_count in (("default", ANIMAL_COUNT), ("tenfold", 10 * ANIMAL_COUNT)):
            measurements = time_commands(Path(temp_directory, size), animal_count)
            for name, measurement in measurements.items():
                metrics |= {f"{name}_{size}_seconds": measurement.seconds, f"{name}_{size}_mb": measurement.peak_mb}
            metrics[f"embed_{size}_speedup_over_timm"] = (
                measurements["baseline_embedding"].seconds / measurements["embed"].seconds
            )
    return metrics | compare_vit_b_embedding()


if __name__ == "__main__":
    print(json.dumps(compare_vit_b_embedding() if sys.argv[1:] == ["embed"] else run_benchmark(), indent=1))
