"""A writer of output directories from generated trial records, with known true effects."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from PIL import Image

from petreid.config.overrides import DEFAULTS
from petreid.evaluation.scoring import score_trial
from petreid.hashing import compute_hash, derive_seed
from petreid.store.audit_results import METRICS, REFERENCE, update_audit
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import DataRecord, Epoch, StudyRecord, TrialRecord

BASE = {key: DEFAULTS[key] for key in ("method", "backbone", "loss", "dve.weight", "train.lr", "train.steps")}
ZERO_SHOT = {"method": "zero_shot", "backbone": BASE["backbone"]}
WHITENED = ZERO_SHOT | {"method": "whitened"}
SEEDS = (7, 42, 123)

# Names that a page would interpret as markup if it did not escape them.
MARKUP_DATA_NAME = "<b>pets</b> & 'co'"
MARKUP_IDENTITY = "<i>rex</i>"
MARKUP_METHOD = "</script><u>%{x}</u>"

_TIMESTAMPS = itertools.count()


def make_dve_settings(block, weight):
    return BASE | {"dve.block": block, "dve.weight": weight}


@dataclass
class FakeSweep:
    """Writes trials in which a query's AP is the true `level` plus per-animal, per-seed and per-query noise."""

    directory: OutputDirectory
    data: str = "dogs"
    synthetic: bool = False
    recipe: int = 1
    animal_count: int = 40
    queries_per_animal: int = 2
    epoch_count: int = 6
    seed_noise: float = 0.005
    pending_trial_ids: list = field(default_factory=list)

    def add_trial(self, settings, seed=None, level=0.7, test_level=None, **overrides):
        settings = settings if seed is None else settings | {"seed": seed}
        trial_id = compute_hash(settings, self.data, self.recipe)[:16]
        rng = np.random.default_rng(derive_seed(trial_id))
        metrics, arrays = {}, {}
        for split, mean in (("val", level), ("test", level if test_level is None else test_level)):
            if split == "val" and settings.get("split.refit"):
                continue
            animal = np.repeat(np.arange(self.animal_count), self.queries_per_animal)
            difficulty = np.random.default_rng(derive_seed(self.data, split)).normal(0, 0.08, self.animal_count)
            seed_error = 0 if seed is None else rng.normal(0, self.seed_noise)
            ap = (mean + seed_error + difficulty[animal] + rng.normal(0, 0.03, len(animal))).clip(0.01, 1)
            first = np.ceil((0.62 / ap) ** 6).astype(np.int64)
            far = np.logspace(-4, 0, 30)
            arrays |= {f"{split}_ap": ap, f"{split}_first": first, f"{split}_animal": animal}
            arrays |= {f"{split}_roc_far": far, f"{split}_roc_tar": far ** ((1 - mean) / 3)}
            metrics |= {f"{split}_map": ap.mean(), f"{split}_queries": len(ap), f"{split}_unmatched": 0}
            metrics |= {
                f"{split}_animals": self.animal_count,
                f"{split}_chance_map": 0.1,
                f"{split}_chance_rank1": 0.025,
            }
            metrics |= {f"{split}_rank{k}": (first <= k).mean() for k in (1, 5, 10)}
            metrics |= {f"{split}_tar_1e2": 0.01 ** ((1 - ap.mean()) / 3), f"{split}_tar_1e3": None}
        epochs = [
            Epoch(
                epoch=epoch,
                frozen=epoch <= 2,
                lr=3e-4,
                losses={"total": 10 / epoch},
                val_map=metrics["val_map"] - 0.1 / epoch**2 if "val_map" in metrics else None,
                val_rank1=metrics.get("val_rank1"),
                seconds=1,
            )
            for epoch in range(1, 1 + (0 if seed is None else self.epoch_count))
        ]
        split_key = compute_hash(self.data, settings.get("split.fold"))
        data = DataRecord(
            name=self.data, synthetic=self.synthetic, cohort=compute_hash(self.data), split=split_key, skipped=0
        )
        fields = {"trial": trial_id, "status": "done", "settings": settings, "recipe": self.recipe, "data": data}
        fields |= {"scoring": compute_hash(self.data)}
        fields |= {"epochs": epochs, "best_epoch": len(epochs) or None, "before_unfreeze": False if epochs else None}
        fields |= {"seconds": 10.0, "cache_seconds": 1.0, "peak_memory_gb": 1.0, "versions": {"torch": "2.11"}}
        record = TrialRecord(**fields | overrides | {"metrics": metrics | overrides.get("metrics", {})})
        self.directory.get_trial(trial_id).write_record(record)
        self.directory.get_trial(trial_id).write_arrays("scores", arrays)
        self.pending_trial_ids.append(trial_id)
        return record

    def add_baselines(self):
        self.add_trial(ZERO_SHOT, level=0.55)
        self.add_trial(WHITENED, level=0.65)

    def record_study(self, name, base=BASE, **overrides):
        """Record the trials added since the last study as one."""
        study = StudyRecord(
            name=name,
            cohort=compute_hash(self.data),
            base=base,
            trials=self.pending_trial_ids,
            updated=next(_TIMESTAMPS),
            **overrides,
        )
        self.directory.add_study(study)
        self.pending_trial_ids = []
        return study

    def add_dve_grid_study(self, gain=0.0):
        """Add the paper's grid, in which only (3, 0.2) has a true effect, of size `gain`."""
        self.add_baselines()
        for seed in SEEDS:
            self.add_trial(BASE, seed)
        for point in itertools.product((3, 6, 9), (0.05, 0.1, 0.2, 0.5, 1.0)):
            for seed in SEEDS if point == (3, 0.2) else (42,):
                self.add_trial(make_dve_settings(*point), seed, level=0.7 + gain * (point == (3, 0.2)))
        return self.record_study("dve_grid")

    def add_multiseed_study(self, gain=0.0):
        self.add_baselines()
        for seed in SEEDS:
            self.add_trial(BASE | {"method": "resnet", "backbone": "resnet50"}, seed, level=0.5)
            self.add_trial(BASE | {"method": "vit"}, seed)
            self.add_trial(BASE, seed)
            self.add_trial(make_dve_settings(3, 0.2), seed, level=0.7 + gain)
        return self.record_study("multiseed")

    def add_search_study(self, trial_count=12):
        """Add a search in which the learning rate matters, and every third trial is pruned."""
        rng = np.random.default_rng(0)
        for index in range(trial_count):
            lr = float(10 ** rng.uniform(-5, -3))
            settings = BASE | {"train.lr": lr, "loss": ("arcface", "triplet")[index % 2]}
            self.add_trial(
                settings, 42, 0.7 - abs(np.log10(lr) + 4) / 10, status="pruned" if index % 3 == 2 else "done"
            )
        self.add_trial(BASE, 42)
        self.add_baselines()
        return self.record_study("search", search={"val_map arcface": {"train.lr": 0.9, "loss": 0.1}})

    def add_audit(self, audit, record, score_drops):
        """Store an audit in which each condition lowers the trial's scores by its value in `score_drops`."""
        common = {"trial": record.trial, "scoring": record.scoring, "cohort": record.data.cohort, "crop": "none"}
        common |= {"method": record.settings["method"], "seed": record.settings.get("seed"), "test_queries": 80}
        rows = [
            common | {"condition": name, "detail": ""} | {key: record.metrics[key] - drop for key in METRICS}
            for name, drop in ({REFERENCE: 0} | score_drops).items()
        ]
        update_audit(self.directory, audit, pd.DataFrame(rows))

    def add_photos(self, record, identity="rex", groups=False):
        """Add test photos and embeddings to a trial, and score them with `score_trial`."""
        rng = np.random.default_rng(0)
        rows = []
        for animal, index in itertools.product(range(8), range(5)):
            path = self.directory.path.parent / "photos" / f"{animal}-{index}.png"
            path.parent.mkdir(exist_ok=True)
            Image.new("RGB", (60, 40), (30 * animal, 50 * index, 120)).save(path)
            row = {"path": str(path), "digest": path.stem, "identity": f"{identity}{animal}", "source": self.data}
            row |= {"species": None, "group": f"visit{index // 2}" if groups else None, "day": None}
            rows += [row | {"split": split} for split in ("query", "gallery")]
        table = pd.DataFrame(rows)
        self.directory.get_split_path(record.data.split).parent.mkdir(exist_ok=True)
        table.to_parquet(self.directory.get_split_path(record.data.split))
        vectors = (rng.normal(size=(8, 1, 16)) + rng.normal(size=(8, 5, 16))).reshape(40, 16).astype(np.float32)
        embeddings = {"val": vectors[:0], "query": vectors, "gallery": vectors}
        scored, trial = score_trial(table, embeddings), self.directory.get_trial(record.trial)
        trial.write_arrays("embeddings", embeddings)
        test_arrays = {name: array for name, array in scored.arrays.items() if name.startswith("test")}
        trial.write_arrays("scores", {**trial.read_arrays("scores"), **test_arrays})
