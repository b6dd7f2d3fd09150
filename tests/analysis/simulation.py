"""In-memory studies with known true effects, for measuring the error rates of verdicts."""

import numpy as np

from petreid.analysis.loading import StudyResults
from petreid.analysis.trials import Trial
from petreid.store.records import DataRecord, StudyRecord, TrialRecord
from tests.analysis.fake_sweep import BASE, make_dve_settings

DATA = DataRecord(name="simulated", synthetic=True, cohort="c", split="s", skipped=0)


def simulate_study(rng, effects, seeds=3, seed_noise=0.005, animal_noise=0.05, query_noise=0.05, animals=96):
    """Simulate the base, and one DVE row per true effect in `effects`.

    `animal_noise` is the std of a zero-mean interaction between row and animal. A seed has the same error on the
    validation and test splits. Each animal has two queries.
    """
    animal = np.repeat(np.arange(animals), 2)
    difficulty = {split: rng.normal(0, 0.1, animals) for split in ("val", "test")}
    trials = []
    for index, effect in enumerate([0, *effects]):
        interaction = {split: rng.normal(0, animal_noise, animals) for split in difficulty}
        for seed in range(seeds):
            level, metrics, scores = 0.6 + effect + rng.normal(0, seed_noise), {}, {}
            for split in difficulty:
                ap = level + (difficulty[split] + interaction[split])[animal] + rng.normal(0, query_noise, len(animal))
                first = np.where(ap > 0.5, 1, 2)
                scores |= {f"{split}_ap": ap, f"{split}_first": first, f"{split}_animal": animal}
                metrics |= {
                    f"{split}_map": ap.mean(),
                    f"{split}_rank1": (first == 1).mean(),
                    f"{split}_queries": len(ap),
                }
            settings = (make_dve_settings(index, 0.2) if index else BASE) | {"seed": seed}
            fields = {"trial": f"{index}-{seed}", "status": "done", "settings": settings, "metrics": metrics}
            trials.append(Trial(TrialRecord(**fields, recipe=1, data=DATA), directory=None))
            vars(trials[-1])["scores"] = scores
    return StudyResults(StudyRecord(name="simulated", cohort="c", base=BASE, trials=[], updated=0), trials)
