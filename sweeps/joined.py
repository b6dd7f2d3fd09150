"""Which blocks and whitening are best for these animals? A search on cached features, evaluated on five folds.

Run it with --preset fast or --preset best. After one pass over the photos, each point takes seconds.
"""

from petreid import Range, Search
from petreid.cli import run_search

search = Search(
    "joined",
    base={"method": "joined", "split.folds": 5},
    space={
        "join.blocks": [1, 2, 4, 6, 8, 12],
        "join.runs": [1, 2],
        "whitening.shrink": Range(0.5, 32.0, log=True),
        "whitening.power": Range(0.4, 1.5),
        "whitening.emphasis": Range(0.0, 2.0),
    },
    trials=20,
)

if __name__ == "__main__":
    run_search(search)
