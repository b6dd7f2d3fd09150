import shutil
from itertools import pairwise

import pytest

from petreid.config.overrides import DEFAULTS
from petreid.config.sections import TrainSettings
from petreid.training.trial_data import group_training_rows
from tests import harness

DVE = {"dve.weight": 0.2}
ALTERNATIVE_VALUES = {
    "method": "vit",
    "backbone": "vit_small_patch14_reg4_dinov2.lvd142m",
    "clip": "resnet18.a1_in1k",
    "image_size": 48,
    "precision": "bf16",
    "loss": "circle",
    "parts.norms": "before",
    "train.steps": 3,
    "train.select": "rank1",
    "train.max_photos": 2,
    "augment.views": 3,
    "augment.erase": 0.25,
    "picture.aspect": 2,
    "picture.normalise": "half",
    "picture.positions": "bilinear",
    "prompt.pooling": "mean",
    "stage2.i2t": 1,
    "stage2.t2i": 1,
    "whitening.emphasis": 1,
    "join.backbones": "resnet18.a1_in1k",
}
SEPARATELY_TESTED_PREFIXES = ("prompt.weight", "weights", "backbone", "crop", "detector.", "split.")
UNUSED_PREFIXES = ("triplet.", "circle.", "multi_similarity.", "cache.", "checkpoint.")
METHODS_BY_PREFIXES = {
    ("prompt.", "stage2."): {
        "method": "indivaid",
        "clip": "vit_base_patch32_clip_quickgelu_224.openai",
        "image_size": 64,
    },
    ("join.", "whitening."): {"method": "joined"},
}


def get_alternative_value(key, value):
    if key in ALTERNATIVE_VALUES:
        return ALTERNATIVE_VALUES[key]
    return (not value) if isinstance(value, bool) else value + 1 if isinstance(value, int) else value / 2


def test_trial_id_depends_on_exactly_the_effective_settings(pets):
    base = harness.plan_test_trial(pets, DVE | {"train.epochs": 5}).job
    values = DEFAULTS | base.record.settings
    unused_prefixes = (*UNUSED_PREFIXES, *(prefix for prefixes in METHODS_BY_PREFIXES for prefix in prefixes))
    for key in (key for key in DEFAULTS if not key.startswith(SEPARATELY_TESTED_PREFIXES)):
        overrides = DVE | {"train.epochs": 5, key: get_alternative_value(key, values[key])}
        trial_id = harness.plan_test_trial(pets, overrides).job.trial
        assert (trial_id == base.trial) == key.startswith(unused_prefixes), key


@pytest.mark.parametrize("prefixes", METHODS_BY_PREFIXES, ids=str)
def test_trial_id_depends_on_method_specific_settings(pets, prefixes):
    method = METHODS_BY_PREFIXES[prefixes]
    base = harness.plan_test_trial(pets, method).job
    for key, value in base.record.settings.items():
        if key.startswith(prefixes):
            overrides = method | {key: get_alternative_value(key, value)}
            assert harness.plan_test_trial(pets, overrides).job.trial != base.trial, key
    assert {key for key in DEFAULTS if key.startswith(prefixes)} - base.record.settings.keys() <= {"prompt.weight"}


@pytest.mark.parametrize(
    ("base", "unused"),
    [
        ({}, {"dve.block": 9, "dve.exchange": True, "detector.margin": 0.5}),
        ({"method": "vit"}, {"clip": "no such model", "neck.clip_dim": 7}),
        ({"method": "zero_shot"}, {"seed": 1, "parts.count": 99, "train.lr": 1, "dve.weight": 1}),
        ({"train.frozen_epochs": 2}, {"train.backbone_lr": 1}),
        ({}, {"split.queries": "all"}),
    ],
)
def test_trial_id_ignores_settings_without_an_effect(pets, base, unused):
    assert harness.plan_test_trial(pets, base).job.trial == harness.plan_test_trial(pets, base | unused).job.trial


def test_trial_id_depends_on_photo_content_and_labels_but_not_paths(pets, tmp_path):
    copy, trial = shutil.copytree(pets, tmp_path / "moved"), harness.plan_test_trial(pets).job.trial
    assert harness.plan_test_trial(copy).job.trial == trial
    assert harness.plan_test_trial(copy, {"split.seed": 5}).job.trial != trial
    photo = min(copy.glob("train/pet 3/*"))
    photo.rename(copy / "train" / "pet 4" / "relabelled.jpg")
    assert harness.plan_test_trial(copy).job.trial != trial


def test_max_photos_selects_nested_training_sets(pets):
    table = harness.plan_test_trial(pets).table
    training_sets = [
        group_training_rows(table, TrainSettings(max_photos=max_photos)) for max_photos in (1, 2, 3, "all")
    ]
    assert [{len(rows) for rows in rows_by_label} for rows_by_label in training_sets] == [{1}, {2}, {3}, {4}]
    for smaller, larger in pairwise(training_sets):
        assert all(set(subset) < set(superset) for subset, superset in zip(smaller, larger, strict=True))
