"""Trials with equal frozen epochs train them once, and get the results of separate runs."""

from unittest.mock import patch

import pytest
import torch

from petreid.config.overrides import DEFAULTS
from petreid.training.prefix import compute_prefix_key
from petreid.training.step import StepRunner
from petreid.training.trainer import create_training_state, run_epochs
from tests import harness
from tests.training.test_step import TINY_ENCODERS

DVE = TINY_ENCODERS | {"train.epochs": 3, "train.frozen_epochs": 2, "dve.block": 0, "dve.weight": 0.1}
INDIVAID = TINY_ENCODERS | {"method": "indivaid", "prompt.epochs": 2, "train.epochs": 1, "prompt.batch": 8}


def run_and_count_frozen_steps(pets, directory, changes):
    phases, run_step = [], StepRunner.run_step

    def record_phase(runner, batch):
        phases.append(runner._state.method.tuned)
        return run_step(runner, batch)

    with patch.object(StepRunner, "run_step", record_phase):
        trial = harness.run_test_trial(pets, directory / "runs", changes, cache=directory / "cache")
    return trial, phases.count(False)


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (DVE, {"dve.weight": 0.7, "dve.detach": True, "train.backbone_lr": 1e-3, "train.patience": 1}),
        (DVE | {"prompt.weight": 0.2}, {"prompt.weight": 0.9, "dve.weight": 0.3}),
        (INDIVAID, {"stage2.i2t": 1, "stage2.i2tce": 0, "triplet.margin": 0.1, "stage2.warmup_epochs": 3}),
        (INDIVAID, {"batch.p": 4, "augment.erase": 0, "train.epochs": 2, "train.steps": 1, "train.backbone_lr": 1e-3}),
    ],
    ids=["dve", "prompts", "stage 2 losses", "stage 2 schedule"],
)
def test_branch_equals_a_separate_run(pets, tmp_path, base, changes):
    first, _ = run_and_count_frozen_steps(pets, tmp_path / "shared", base)
    branch, branch_step_count = run_and_count_frozen_steps(pets, tmp_path / "shared", base | changes)
    separate, separate_step_count = run_and_count_frozen_steps(pets, tmp_path / "separate", base | changes)
    assert branch_step_count == 0 < separate_step_count
    assert harness.read_curves(branch) != harness.read_curves(first)
    harness.assert_same_result(branch, separate)


def test_prefix_key_depends_on_every_numeric_setting_of_the_frozen_epochs(pets):
    recipe = harness.plan_test_trial(pets, DVE).job.recipe
    ignored_keys = []
    for key, value in recipe.get_effective_settings().items():
        section_name, _, name = key.partition(".")
        if name and section_name != "split" and isinstance(DEFAULTS[key], int | float):
            section = getattr(recipe.settings, section_name)
            changed = not value if isinstance(value, bool) else value + (1 if isinstance(value, int) else 0.01)
            settings = recipe.settings.model_copy(update={section_name: section.model_copy(update={name: changed})})
            if compute_prefix_key(recipe.model_copy(update={"settings": settings})) == compute_prefix_key(recipe):
                ignored_keys.append(key)
    assert ignored_keys == ["dve.weight", "dve.detach", "train.backbone_lr", "train.patience"]


def test_shared_epochs_train_as_weighted_ones_do(pets):
    """The oracle applies `dve.weight` from the first step. Only Adam's epsilon tells the two apart."""
    shared, weighted = (create_training_state(harness.make_test_method(pets, DVE)) for _ in range(2))
    weighted.method.is_in_prefix = False
    for state in (shared, weighted):
        state.optimizer.param_groups[0]["eps"] = 1e-16
    for actual, expected in zip(run_epochs(shared), run_epochs(weighted), strict=True):
        assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    torch.testing.assert_close(shared.method.dve.state_dict(), weighted.method.dve.state_dict())


def test_truncated_prefix_is_trained_and_stored_again(pets, tmp_path):
    run_and_count_frozen_steps(pets, tmp_path, DVE)
    (path,) = tmp_path.rglob("prefixes/*")
    path.write_bytes(path.read_bytes()[:1000])
    assert run_and_count_frozen_steps(pets, tmp_path, DVE | {"dve.weight": 0.2})[1] > 0
    assert run_and_count_frozen_steps(pets, tmp_path, DVE | {"dve.weight": 0.3})[1] == 0
