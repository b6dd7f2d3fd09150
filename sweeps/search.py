"""Which settings are best? Optuna searches on validation at one seed, and confirms the finalists at other seeds."""

from petreid import Range, Search
from petreid.cli import run_search

search = Search(
    "search",
    space={
        "train.lr": Range(1e-4, 1e-2, log=True),
        "train.backbone_lr": Range(1e-6, 3e-4, log=True),
        "neck.dropout": Range(0.0, 0.3),
        "dve.weight": [0.0, 0.05, 0.2, 1.0],
        "dve.block": [3, 6, 9],
        # Each loss's settings are searched only with that loss: see --losses.
        "arcface.margin": Range(0.1, 0.6),
        "triplet.margin": Range(0.05, 0.6),
        "circle.margin": Range(0.1, 0.5),
        "multi_similarity.beta": Range(10.0, 80.0),
    },
    objectives=["val_map"],
    trials=20,
    seeds=[42, 7, 123],
)

if __name__ == "__main__":
    run_search(search)
