"""The dual-stream paper's PetFace protocol: dog faces, with one query and one gallery photo of each test dog."""

from petreid import Study
from petreid.cli import run_study

study = Study(
    "petface",
    base={"arcface.margin": 0.3, "train.lr": 1e-4, "train.warmup_epochs": 8, "train.epochs": 48},
    points=[
        {"batch.p": 10, "batch.k": 4, "train.min_photos": 4},
        {"batch.p": 20, "batch.k": 2, "train.min_photos": 2},
    ],
    sources=[{"name": "PetFace", "species": "dog", "queries": "one", "gallery": "one"}],
    published="14,716 test dogs, and trains on 3,040 dogs (16,335 photos) or on 11,471 (41,073)",
)

if __name__ == "__main__":
    run_study(study)
