"""Loading a weights file fails if any tensor is missing, unexpected or of the wrong shape."""

import json
import shutil

import pytest
import safetensors
import safetensors.torch
import timm
import torch

from petreid import InputError, load_model
from petreid.store.output_directory import OutputDirectory
from petreid.training.job import ResourceAllocation
from petreid.training.trial import run_trial
from tests import harness

FINE_TUNED = {"method": "vit", "train.select": "map", "train.frozen_epochs": 0}


def rename_prefix(old, new):
    return lambda tensors: {key.replace(old, new, 1): tensor for key, tensor in tensors.items()}


def drop_prefix(prefix):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}


def set_tensor(key):
    return lambda tensors: tensors | {key: torch.zeros(3)}


def modify_tensors(path, edit):
    with safetensors.safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    safetensors.torch.save_file(edit(tensors), path, metadata)


@pytest.fixture(scope="module")
def trained(pets, tmp_path_factory):
    return harness.run_test_trial(pets, tmp_path_factory.mktemp("trained"), FINE_TUNED)


@pytest.mark.parametrize("lists_encoders", [True, False], ids=["current", "version 0.1"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (rename_prefix("backbone.network.", "backbone.model."), r"unexpected tensors \(backbone.model"),
        (rename_prefix("head.bottleneck", "head.layers"), r"missing tensors \(head.bottleneck.*unexpected"),
        (drop_prefix("backbone."), "missing tensors"),
        (drop_prefix("backbone.network.norm.bias"), r"1 missing tensor \(norm.bias\)"),
        (set_tensor("clip.network.cls_token"), "1 unexpected tensor"),
        (set_tensor("head.bottleneck.1.bias"), r"has shape \(3,\), expected \(32,\)"),
    ],
)
def test_load_model_rejects_mismatched_tensors(trained, tmp_path, edit, message, lists_encoders):
    directory = shutil.copytree(trained.model_path, tmp_path / "copy")
    modify_tensors(directory / "weights.safetensors", edit)
    if not lists_encoders:
        description = json.loads((directory / "model.json").read_text())
        del description["stored_encoders"]
        (directory / "model.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=message):
        load_model(directory)


def test_rescoring_retrains_a_model_that_lost_its_fine_tuned_backbone(trained, pets, tmp_path):
    output_directory = shutil.copytree(trained.path.parents[1], tmp_path / "runs")
    job = harness.plan_test_trial(pets, FINE_TUNED, output_directory).job.model_copy(
        update={"scoring": "other test images"}
    )
    modify_tensors(output_directory / "trials" / job.trial / "model/weights.safetensors", drop_prefix("backbone."))
    record = run_trial(job, ResourceAllocation(threads=1))
    assert (record.status, record.metrics) == ("done", trained.read_record().metrics)
    weights_path = output_directory / "trials" / job.trial / "model/weights.safetensors"
    assert weights_path.read_bytes() == (trained.model_path / weights_path.name).read_bytes()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (rename_prefix("method.criterion", "method.loss"), "1 missing tensor (criterion.prototypes)"),
        (drop_prefix("method.backbone."), "missing tensors (backbone.network."),
        (drop_prefix("best.backbone."), "missing tensors (backbone.network."),
        (set_tensor("optimizer.0.exp_avg"), "1 unexpected tensor (optimizer.0.exp_avg)"),
        (set_tensor("scheduler.step"), "1 unexpected tensor (scheduler.step)"),
    ],
)
def test_resuming_fails_on_a_mismatched_checkpoint(trained, pets, tmp_path, edit, message):
    def interrupt_trial(epoch):
        raise KeyboardInterrupt

    shutil.copytree(trained.path.parents[1], tmp_path / "runs", ignore=shutil.ignore_patterns("trials"))
    job = harness.plan_test_trial(pets, FINE_TUNED | {"checkpoint.seconds": 0}, tmp_path / "runs").job
    with pytest.raises(KeyboardInterrupt):
        run_trial(job, ResourceAllocation(threads=1), interrupt_trial)
    checkpoint = OutputDirectory(job.output_directory).get_trial(job.trial).checkpoint_path
    modify_tensors(checkpoint, edit)
    record = run_trial(job, ResourceAllocation(threads=1))
    assert record.status == "failed"
    assert message in record.error
    assert checkpoint.exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (drop_prefix("blocks.3.mlp.fc1.bias"), r"1 missing tensor \(blocks.3.mlp.fc1.bias\)"),
        (set_tensor("blocks.3.ls1.gamma"), r"1 unexpected tensor \(blocks.3.ls1.gamma\)"),
        (set_tensor("reg_token"), r"1 unexpected tensor \(reg_token\)"),
        (set_tensor("decoder.weight"), None),
    ],
)
def test_pretrained_weights_must_match_the_encoder_but_may_have_a_training_head(pets, tmp_path, edit, message):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(edit(timm.create_model(harness.TINY_BACKBONE).state_dict()), path)
    settings = {"method": "zero_shot", "weights": str(path)}
    if message is None:
        assert harness.plan_test_trial(pets, settings).job.recipe.encoders["backbone"].source.weights.path == str(path)
    else:
        with pytest.raises(InputError, match=message):
            harness.plan_test_trial(pets, settings)


def test_pretrained_weights_may_lack_the_head(pets, tmp_path):
    """ConvNeXt keeps a normalization layer in its head even without a classifier."""
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(drop_prefix("head.")(timm.create_model("test_convnext").state_dict()), path)
    settings = {"method": "zero_shot", "backbone": "test_convnext", "weights": str(path)}
    assert harness.run_test_trial(pets, tmp_path / "runs", settings).read_record().status == "done"
