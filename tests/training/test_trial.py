import shutil
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from timm.optim import AdafactorBigVision

from petreid.config.recipe import VERSION
from petreid.config.registry import BASELINES
from petreid.training import trainer
from petreid.training.checkpoint import TrainingState
from petreid.training.context import TrialContext
from petreid.training.trainer import create_training_state, run_epochs
from tests import harness

GOLDEN_LOSSES = {2: [43.878, 32.317, 45.926, 34.41]}
"""By recipe version. If this curve changes, so would users' results: increment the version, and add its curve."""


def test_loss_curve_matches_the_golden_values(tmp_path):
    rng = np.random.default_rng(0)
    for animal in range(10):
        (directory := tmp_path / "photos" / str(animal)).mkdir(parents=True)
        pattern = rng.uniform(0, 200, (4, 4, 3))
        for photo in range(4):
            pixels = (pattern + rng.uniform(0, 55, pattern.shape)).astype(np.uint8).repeat(10, 0).repeat(10, 1)
            Image.fromarray(pixels).save(directory / f"{photo}.bmp")
    trial = harness.run_test_trial(
        tmp_path / "photos",
        tmp_path / "runs",
        {"dve.weight": 0.2, "train.epochs": 4, "train.frozen_epochs": 2, "train.lr": 3e-3},
    )
    losses = [epoch.losses["total"] for epoch in trial.read_record().epochs]
    assert losses == pytest.approx(GOLDEN_LOSSES[VERSION], rel=5e-3)


CHANGES = [
    {},
    {"image_size": 48},
    {"precision": "bf16", "train.frozen_epochs": 2},
    {"backbone": "resnet18.a1_in1k", "parts.count": 1},
    {"clip": "resnet18.a1_in1k"},
    {"parts.count": 3},
    {"parts.norms": "before"},
    {"augment.views": 3},
    {"augment.views": "unlimited"},
    {"augment.flip": False},
    {"augment.crop": 0.4},
    {"augment.jitter": 0.4},
    {"seed": 1},
]


@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_cache_warmed_under_other_settings_gives_the_same_result_as_no_cache(pets, tmp_path, changes):
    changes = {"train.frozen_epochs": 2} | changes
    base = harness.run_test_trial(pets, tmp_path / "warm", {"train.frozen_epochs": 2})
    warm = harness.run_test_trial(pets, tmp_path / "warm", changes)
    harness.assert_same_result(
        warm, harness.run_test_trial(pets, tmp_path / "cold", changes | {"cache.max_gb": 0}, cache=tmp_path / "none")
    )
    assert not [path for path in (tmp_path / "none").rglob("*") if path.is_file()]
    assert warm == base or harness.read_curves(warm) != harness.read_curves(base)


def test_changed_test_photos_are_rescored_without_retraining(pets, tmp_path, monkeypatch):
    other = shutil.copytree(pets, tmp_path / "elsewhere")
    for path in sorted(other.glob("test/*/*")):
        ImageOps.invert(Image.open(path)).save(path)
    first, fresh = harness.run_test_trial(pets, tmp_path / "a"), harness.run_test_trial(other, tmp_path / "b")
    assert first.path.name == fresh.path.name
    assert harness.read_curves(first) == harness.read_curves(fresh)
    first_weights, fresh_weights = ((trial.model_path / "weights.safetensors").read_bytes() for trial in (first, fresh))
    assert first_weights == fresh_weights
    assert not np.allclose(first.read_arrays("embeddings")["query"], fresh.read_arrays("embeddings")["query"])

    monkeypatch.delattr(trainer, "StepRunner")
    harness.assert_same_result(harness.run_test_trial(other, tmp_path / "a"), fresh)


@pytest.mark.parametrize("stop_after", [1, 2, 3])
def test_resumed_trial_matches_an_uninterrupted_one(pets, tmp_path, monkeypatch, stop_after):
    changes = {"dve.weight": 0.2, "train.epochs": 4, "train.frozen_epochs": 2, "checkpoint.seconds": 0}
    changes |= {"cache.max_gb": 0}  # So that no trial branches from another's frozen epochs.
    save, saved = TrainingState.save_checkpoint, []

    def save_and_interrupt(state, path):
        save(state, path)
        saved.append(len(state.epochs))
        if saved[-1] == stop_after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingState, "save_checkpoint", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            harness.run_test_trial(pets, tmp_path / "a", changes)
        resumed = harness.run_test_trial(pets, tmp_path / "a", changes)
    assert saved == [1, 2, 3, 4]
    assert not resumed.checkpoint_path.exists()
    harness.assert_same_result(resumed, harness.run_test_trial(pets, tmp_path / "b", changes))


def test_trial_interrupted_during_scoring_keeps_the_peak_memory_of_its_training(pets, tmp_path, monkeypatch):
    changes = {"checkpoint.seconds": 0}
    with monkeypatch.context() as patch:
        patch.setattr(TrialContext, "measure_peak_memory_gb", lambda context: 99.0)
        patch.setattr("petreid.training.trial.score_trial", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            harness.run_test_trial(pets, tmp_path, changes)
    assert harness.run_test_trial(pets, tmp_path, changes).read_record().peak_memory_gb == 99.0


def test_early_stopping_counts_from_the_unfreeze_and_restores_the_best_epoch(pets, tmp_path, monkeypatch):
    scores, epoch_embeddings, score = iter([0.5, 0.9, 0.1, 0.1, 0.1, 0.9, 0.2, 1.0]), [], trainer.score_validation

    def score_with_scripted_map(embeddings, rows):
        epoch_embeddings.append(embeddings)
        scored = score(embeddings, rows)
        scored.metrics["val_map"] = next(scores)
        return scored

    monkeypatch.setattr(trainer, "score_validation", score_with_scripted_map)
    changes = {"train.epochs": 20, "train.frozen_epochs": 5, "train.patience": 2}
    trial = harness.run_test_trial(pets, tmp_path, changes, cache=tmp_path / "cache")
    record = trial.read_record()
    assert (len(record.epochs), record.best_epoch, record.before_unfreeze) == (7, 2, True)
    np.testing.assert_array_equal(trial.read_arrays("embeddings")["val"], epoch_embeddings[1])


def test_refit_keeps_its_last_epoch_and_has_no_validation_score(pets, tmp_path):
    record = harness.run_test_trial(pets, tmp_path, {"split.refit": True}).read_record()
    assert (record.best_epoch, record.metrics.get("val_map")) == (2, None)
    assert record.metrics["test_map"] > 0


@pytest.mark.parametrize("loss", ["triplet", "circle", "multi_similarity"])
def test_pairwise_loss_decreases_in_training(pets, tmp_path, loss):
    changes = {"loss": loss, "train.epochs": 6, "train.frozen_epochs": 6, "train.steps": 10}
    first, *_, last = harness.run_test_trial(pets, tmp_path, changes).read_record().epochs
    assert last.losses["total"] < 0.8 * first.losses["total"]


def test_training_improves_on_zero_shot_on_the_demo_set(tmp_path):
    changes = dict.fromkeys(harness.MINIMAL_SETTINGS)  # None restores the demo preset's value.
    zero_shot, trained = (
        harness.run_test_trial((), tmp_path, changes | {"method": method}).read_record()
        for method in ("zero_shot", "vit")
    )
    assert trained.data.synthetic
    assert trained.metrics["val_map"] > zero_shot.metrics["val_map"] + 0.05


def test_whitening_improves_on_zero_shot_on_real_dogs(real_data, tmp_path):
    trials = [
        harness.run_test_trial(real_data / "MPDD", tmp_path, {"image_size": 64, "method": method})
        for method in BASELINES
    ]
    zero_shot, whitened = (trial.read_record().metrics["val_map"] for trial in trials)
    assert whitened > zero_shot + 0.05 > 0.5


def test_checkpoint_restores_factored_optimizer_state(pets, tmp_path):
    """A plug-in's optimizer may keep state whose shape differs from its parameter's."""
    states = []
    for _ in range(2):
        method = harness.make_test_method(pets, {"method": "vit", "train.frozen_epochs": 0})
        method.make_optimizer = partial(AdafactorBigVision, method.parameters(), momentum=None)
        states.append(create_training_state(method))
    saved, restored = states
    next(run_epochs(saved))
    saved.save_checkpoint(tmp_path / "checkpoint.safetensors")
    restored.load_checkpoint(tmp_path / "checkpoint.safetensors")
    torch.testing.assert_close(restored.optimizer.state_dict()["state"], saved.optimizer.state_dict()["state"])
