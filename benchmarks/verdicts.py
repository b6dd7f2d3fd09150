"""Estimate the false positive rate and the power of the verdicts in seeded simulations.

Each study has a base and three other rows, on 96 test animals. Results are percentages of 1,000 studies.
"""

import sys
from pathlib import Path

import numpy as np

from petreid.analysis.comparison import compare_rows

sys.path.append(str(Path(__file__).parents[1]))
from tests.analysis.simulation import simulate_study

STUDY_COUNT = 1000
NULL_CONDITIONS = {
    "seeds_alone": {"animal_noise": 0, "query_noise": 0},
    "animals_alone": {"seed_noise": 0, "query_noise": 0},
    "mostly_seeds": {"seed_noise": 0.02},
    "both": {},
}


def estimate_verdict_rate(effect: float, verdicts: set[str], **conditions: float) -> float:
    """Return the percentage of studies in which a row gets one of `verdicts`, if the first row has a true `effect`."""
    rng = np.random.default_rng(0)
    studies = (simulate_study(rng, [effect, 0, 0], **conditions) for _ in range(STUDY_COUNT))
    families = (compare_rows(study)[study.base][: 1 if effect else None] for study in studies)
    return 100 * np.mean([any(comparison.verdict in verdicts for comparison in family) for family in families])


def run_benchmark() -> dict[str, float]:
    false_rates = {
        f"false_{name}": estimate_verdict_rate(0, {"better", "worse"}, **conditions)
        for name, conditions in NULL_CONDITIONS.items()
    }
    return false_rates | {
        f"found_{points}_points_with_{seeds}_seeds": estimate_verdict_rate(points / 100, {"better"}, seeds=seeds)
        for points in (3, 6)
        for seeds in (3, 5)
    }


if __name__ == "__main__":
    for name, value in run_benchmark().items():
        print(f"{name}: {value:.1f}")
