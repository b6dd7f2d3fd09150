"""Run the benchmarks and print their metrics. In a comparison, a ratio above 1 means that petreid was faster."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from inputs import write_random_hub_cache
from sweep_comparison import BENCHMARK_DIRECTORY, SweepComparison
from timing import time_command

GRID_COMMAND = [BENCHMARK_DIRECTORY.parent / "sweeps" / "dve_grid.py"]
MULTISEED_COMMAND = [BENCHMARK_DIRECTORY.parent / "sweeps" / "multiseed.py"]
SMALL_GRID_COMMAND = ["-m", "petreid", "sweep", "--vary", "dve.weight=0.1,0.5", "--vary", "dve.block=3,9"]
DEFAULT_ANIMAL_COUNTS = {"train": 20, "val": 6, "test": 4}
SMALL_ANIMAL_COUNTS = {"train": 10, "val": 2, "test": 2}
COMPARISONS = {
    "dve_grid": SweepComparison(GRID_COMMAND, DEFAULT_ANIMAL_COUNTS, epoch_counts=(2, 2)),
    "multiseed": SweepComparison(MULTISEED_COMMAND, DEFAULT_ANIMAL_COUNTS, epoch_counts=(3, 3)),
    "large_photos": SweepComparison(GRID_COMMAND, SMALL_ANIMAL_COUNTS, epoch_counts=(1, 1), large_photos=True),
    "vit_b": SweepComparison(
        SMALL_GRID_COMMAND,
        SMALL_ANIMAL_COUNTS | {"train": 4},
        epoch_counts=(1, 1),
        preset="paper",
        settings={"batch.p": 4},
    ),
}
QUICK_COMPARISONS = {
    "dve_grid": SweepComparison(GRID_COMMAND, SMALL_ANIMAL_COUNTS, epoch_counts=(1, 1)),
    "multiseed": SweepComparison(MULTISEED_COMMAND, SMALL_ANIMAL_COUNTS, epoch_counts=(2, 2)),
}
GPU_COMPARISONS = {
    "dve_grid": SweepComparison(GRID_COMMAND, None, epoch_counts=(10, 15), preset="paper"),
    "multiseed": SweepComparison(MULTISEED_COMMAND, None, epoch_counts=(10, 15), preset="paper"),
}
"""The paper's schedule up to its earliest possible stop."""
SCRIPTS = ["step", "commands", "sweeps", "data", "evaluation", "analysis", "matching"]
"""The modules that have a `run_benchmark` function. Each runs in a separate process."""
SCRIPTS += ["cropping"] * ("PETREID_TEST_DATA" in os.environ)


def collect_metrics(name, comparisons, directory):
    if name in SCRIPTS:
        code = f"import json, {name}; print(json.dumps({name}.run_benchmark()))"
        stdout = time_command("-c", code, cwd=BENCHMARK_DIRECTORY).stdout
        return {f"{name}_{key}": value for key, value in json.loads(stdout.splitlines()[-1]).items()}
    comparison = comparisons[name]
    results = {name: comparison.compare_sweeps(directory / name)}
    if comparison is COMPARISONS["dve_grid"]:
        results["search"] = comparison.compare_search()
    if comparison is COMPARISONS["vit_b"]:
        results["fast"] = comparison.compare_fast_preset()
    return {prefix + suffix: value for prefix, metrics in results.items() for suffix, value in metrics.items()}


def prepare_weights(presets, directory, *, offline):
    if offline:
        write_random_hub_cache(directory / "hub", presets)
        os.environ.update(HF_HUB_CACHE=str(directory / "hub"), HF_HUB_OFFLINE="1")
        return
    for preset in presets:
        time_command("-m", "petreid", "fetch", "--preset", preset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Run only these, from {', '.join([*COMPARISONS, *SCRIPTS])}.")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--quick", action="store_true", help="Run only the two sweeps, shortened: under ten minutes.")
    sizes.add_argument("--gpu", action="store_true", help="Run the two sweeps at paper scale, in 8 GB, and `step`.")
    parser.add_argument("--offline", action="store_true", help="Use random weights instead of downloads.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the metrics here, after each benchmark.")
    arguments = parser.parse_args()
    comparisons = GPU_COMPARISONS if arguments.gpu else QUICK_COMPARISONS if arguments.quick else COMPARISONS
    available_names = [*comparisons, *(["step"] if arguments.gpu else [] if arguments.quick else SCRIPTS)]
    if unknown_names := set(arguments.names) - set(available_names):
        parser.error(f"names must be among {', '.join(available_names)}, got {min(unknown_names)}")

    names, metrics = arguments.names or available_names, {}
    presets = {comparisons[name].preset for name in names if name in comparisons}
    if arguments.offline and set(names) & set(SCRIPTS):  # Online, a script downloads only what it needs.
        presets.add("paper")
    with tempfile.TemporaryDirectory() as directory:
        prepare_weights(presets, Path(directory), offline=arguments.offline)
        for name in names:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(directory, f"{name}_kernels"))  # Compiling is timed too.
            for key, value in collect_metrics(name, comparisons, Path(directory)).items():
                metrics[key] = value
                print(f"{key:48}{value:12.3f}", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(metrics, indent=1))


if __name__ == "__main__":
    main()
