"""How many photos per animal does training need? All rows have the same validation and test animals."""

from petreid import Study, grid
from petreid.cli import run_study

study = Study(
    "fewshot",
    points=[
        # The paper's two regimes, and the single-photo one that it does not test. Each batch has 40 photos.
        {"batch.p": 10, "batch.k": 4, "train.min_photos": 4},
        {"batch.p": 20, "batch.k": 2, "train.min_photos": 2},
        {"batch.p": 40, "batch.k": 1, "train.min_photos": 1},
        *grid({"batch.p": [20], "batch.k": [2], "train.max_photos": [1, 2, 3, 5]}),
    ],
    seeds=[7, 42, 123],
)

if __name__ == "__main__":
    run_study(study)
