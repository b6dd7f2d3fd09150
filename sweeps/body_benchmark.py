"""The dual-stream paper's cat and dog benchmark. Pass --data CatIndividualImages --data MPDD, in that order."""

from petreid import Study
from petreid.cli import run_study

study = Study(
    "body_benchmark",
    points=[
        {"method": "resnet", "backbone": None, "weights": None},
        {"method": "vit"},
        {"method": "dual_stream"},
        {"method": "dual_stream", "dve.block": 3, "dve.weight": 0.2},
    ],
    seeds=[7, 42, 123],
    sources=[
        {"name": "cats", "species": "cat", "val": 75, "test": 77, "queries": "one"},
        # Train on all 95 training dogs. The paper validates on its test dogs, which leaks them into model selection.
        {"name": "dogs", "species": "dog", "val": 0},
    ],
    published="449 training animals, 75 validation cats, and 181 queries and 2,319 gallery photos of 173 test animals",
)

if __name__ == "__main__":
    run_study(study)
