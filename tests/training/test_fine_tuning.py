import math

import pytest
import torch

from petreid.training import trainer
from petreid.training.step import StepRunner
from tests import harness

DVE = {"dve.weight": 0.2, "dve.block": 3}


def list_blocks_with_dve_gradients(method, epoch):
    method.losses(method.start_epoch(epoch)[0])["dve"].backward()
    assert method.dve.head[0].weight.grad.abs().sum() > 0
    blocks = method.backbone.network.blocks
    return [
        index
        for index, block in enumerate(blocks)
        if any(parameter.grad is not None and parameter.grad.any() for parameter in block.parameters())
    ]


@pytest.mark.parametrize("recompute", [0, 0.5])
@pytest.mark.parametrize("block", [0, 3, 9])
def test_dve_gradients_reach_only_the_blocks_up_to_the_dve_block(pets, block, recompute):
    method = harness.make_test_method(pets, DVE | {"dve.block": block}, recompute=recompute)
    StepRunner(trainer.create_training_state(method))
    assert list_blocks_with_dve_gradients(method, epoch=1) == list(range(block + 1))


def test_dve_gives_no_gradient_to_a_frozen_or_detached_backbone(pets):
    assert list_blocks_with_dve_gradients(harness.make_test_method(pets, DVE), epoch=0) == []
    assert list_blocks_with_dve_gradients(harness.make_test_method(pets, DVE | {"dve.detach": True}), epoch=1) == []


def test_warped_forward_pass_stops_at_the_dve_block(pets):
    method, called_blocks = harness.make_test_method(pets, DVE), []
    for index, block in enumerate(method.backbone.network.blocks):
        block.attn.register_forward_hook(lambda *_, index=index: called_blocks.append(index))
    method.losses(method.start_epoch(1)[0])
    assert called_blocks == [*range(12), *range(4)]


@pytest.mark.parametrize("changes", [{}, {"method": "resnet", "backbone": "resnet18.a1_in1k", "dve.block": 2}])
def test_detached_dve_does_not_change_the_identity_loss_or_the_embeddings(pets, tmp_path, changes):
    changes = changes | {"train.epochs": 1, "train.frozen_epochs": 0}
    base, detached = (harness.run_test_trial(pets, tmp_path, dve | changes) for dve in ({}, DVE | {"dve.detach": True}))
    assert base.read_record().epochs[0].losses["total"] == detached.read_record().epochs[0].losses["identity"]
    assert (base.read_arrays("embeddings")["val"] == detached.read_arrays("embeddings")["val"]).all()


def test_training_on_cached_features_matches_training_on_images(pets):
    changes = {"train.epochs": 3, "train.frozen_epochs": 3, "augment.views": "unlimited"}
    cached, uncached = harness.make_test_method(pets, changes), harness.make_test_method(pets, changes)
    uncached.context.fetch_features = lambda views, names: {
        name: uncached.context.feature_caches[name].encoder(uncached.context.renderer.render_views(views))
        for name in names
    }
    for actual, expected in zip(
        trainer.run_epochs(trainer.create_training_state(cached)),
        trainer.run_epochs(trainer.create_training_state(uncached)),
        strict=True,
    ):
        assert actual.losses == pytest.approx(expected.losses, rel=1e-4)
        assert actual.val_map == pytest.approx(expected.val_map)


def test_backbone_is_updated_only_after_the_unfreeze_and_at_backbone_lr(pets):
    method = harness.make_test_method(pets, {"train.steps": 1, "train.lr": 1e-2, "train.backbone_lr": 1e-4})
    weights = [method.head.bottleneck[0].weight, method.backbone.network.blocks[5].mlp.fc1.weight]
    initial_weights = [weight.detach().clone() for weight in weights]
    max_updates = [
        [(weight - initial).abs().max().item() for weight, initial in zip(weights, initial_weights, strict=True)]
        for _ in trainer.run_epochs(trainer.create_training_state(method))
    ]
    # The size of Adam's first step equals the learning rate.
    assert max_updates[0] == [pytest.approx(1e-2, rel=0.01), 0]
    assert max_updates[1][1] == pytest.approx(1e-4, rel=0.01)


def test_unfreezing_a_cnn_does_not_change_its_output(pets):
    method = harness.make_test_method(pets, {"method": "resnet", "backbone": "resnet18.a1_in1k"}).train()
    views = method.start_epoch(0)[0].views
    uncached = method.backbone(method.context.renderer.render_views(views))
    torch.testing.assert_close(
        uncached, method.context.fetch_features(views, ["backbone"])["backbone"], atol=1e-4, rtol=1e-4
    )


def test_rate_is_a_linear_warm_up_then_cosine_decay(pets):
    method = harness.make_test_method(pets, {"train.epochs": 100, "train.warmup_epochs": 5})
    assert [method.rate(epoch) for epoch in range(6)] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1])
    assert method.rate(99) == pytest.approx((1 + math.cos(math.pi * 94 / 95)) / 2)


def test_recomputation_does_not_change_the_losses(pets):
    plain, checkpointed = (
        list(trainer.run_epochs(trainer.create_training_state(harness.make_test_method(pets, DVE, recompute=n))))
        for n in (0, 0.5)
    )
    assert [epoch.losses for epoch in plain] == [epoch.losses for epoch in checkpointed]


def test_bf16_applies_only_to_the_encoders(pets):
    method, dtypes = harness.make_test_method(pets, DVE | {"precision": "bf16"}), []
    method.backbone.network.blocks[0].mlp.fc1.register_forward_hook(lambda *call: dtypes.append(call[-1].dtype))
    losses = method.losses(method.start_epoch(1)[0])
    assert set(dtypes) == {torch.bfloat16}
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
