"""Search the DVE grid's space with pruning, for `sweep_comparison.py`."""

from petreid import Search
from petreid.cli import run_search

if __name__ == "__main__":
    run_search(Search("dve", {"dve.block": [3, 6, 9], "dve.weight": [0.05, 0.1, 0.2, 0.5, 1.0]}, trials=100))
