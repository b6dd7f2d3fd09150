"""Time `pareto.py`, from start to exit, on the paper's two studies and on 10,000 trials."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
from timing import time_command

from petreid.config.overrides import DEFAULTS, drop_replicate_keys
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import DataRecord, Epoch, StudyRecord, TrialRecord

SCRIPT = Path(__file__).parents[1] / "analysis" / "pareto.py"
BASE_SETTINGS = drop_replicate_keys(DEFAULTS)
DATA = DataRecord(name="generated", synthetic=True, cohort="cohort", split="split", skipped=0)
EPOCHS = [
    Epoch(
        epoch=n, frozen=n <= 10, lr=1e-3 / n, losses={"total": 9 / n, "id": 8 / n}, val_map=0.9, val_rank1=1, seconds=9
    )
    for n in range(1, 41)
]
QUERY_ANIMALS = {"val": np.arange(230) % 19, "test": np.arange(104) % 96}
"""The animal index of each query, with MPDD's query and animal counts."""


def add_study(directory: OutputDirectory, name: str, points: list[tuple[float, int]]) -> None:
    """Write a trial for each DVE weight and seed, without the fsync that a real trial does."""
    rng = np.random.default_rng(0)
    trial_ids = []
    for weight, seed in points:
        metrics, arrays = {}, {}
        for split, animal in QUERY_ANIMALS.items():
            ap = rng.beta(6, 1, len(animal))
            first_rank = np.where(ap > 0.6, 1, 2)
            arrays |= {f"{split}_ap": ap, f"{split}_first": first_rank, f"{split}_animal": animal}
            metrics |= {
                f"{split}_map": ap.mean(),
                f"{split}_rank1": (first_rank == 1).mean(),
                f"{split}_queries": len(ap),
            }
            metrics |= {f"{split}_other{n}": 0.5 for n in range(15)}
        trial_ids.append(f"{weight}-{seed}")
        settings = BASE_SETTINGS | {"dve.weight": weight, "seed": seed}
        record = TrialRecord(
            trial=trial_ids[-1], status="done", settings=settings, recipe=1, data=DATA, metrics=metrics
        )
        record.epochs, record.seconds = EPOCHS, rng.uniform(100, 200)
        path = directory.get_trial(trial_ids[-1]).path
        path.mkdir(parents=True, exist_ok=True)
        (path / "record.json").write_text(record.model_dump_json(indent=1))
        safetensors.numpy.save_file(arrays, path / "scores.safetensors")
    directory.add_study(
        StudyRecord(name=name, cohort=DATA.cohort, base=BASE_SETTINGS, trials=trial_ids, updated=time.time())
    )


def time_pareto(name: str, directory: OutputDirectory, *options: str) -> dict[str, float]:
    measurement = time_command(SCRIPT, directory.path, *options)
    return {f"{name}_seconds": measurement.seconds, f"{name}_cpu_seconds": measurement.cpu_seconds}


def run_benchmark() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temp_directory:
        default, large = (OutputDirectory.create(Path(temp_directory, name)) for name in ("default", "large"))
        seeded_points = list(itertools.product((0.0, 0.2, 0.3, 0.4), (7, 42, 123)))
        add_study(default, "dve_grid", [*seeded_points[:6], *((1 + n / 10, 42) for n in range(14))])
        add_study(default, "multiseed", seeded_points)
        add_study(large, "search", [(n / 1000, seed) for n in range(2500) for seed in range(4)])
        return (
            time_pareto("pareto_default", default)
            | time_pareto("pareto_10000", large)
            | time_pareto("pareto_10000_three_objectives", large, "--objective", "rank1,map,time")
        )


if __name__ == "__main__":
    for name, value in run_benchmark().items():
        print(f"{name}: {value:.2f}")
