from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from torch import nn

from petreid import Gallery, InputError, index_photos, load_model
from petreid.config.precision import supports_int8
from petreid.config.presets import apply_preset
from petreid.models.quantization import _ROTATION, Int8Linear, encode_separately, quantize_network
from petreid.store.cache import Cache
from petreid.sweep.resolution import RecipeResolver
from tests import harness

pytestmark = pytest.mark.skipif(not supports_int8() or torch.cuda.is_available(), reason="int8 needs an x86 CPU")
INT8 = {"method": "joined", "precision": "int8"}


def compute_relative_error(linear, inputs):
    with torch.no_grad():
        expected = linear(inputs)
        return ((Int8Linear(linear.weight, linear.bias)(inputs) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("seed", range(5))
def test_int8_linear_is_accurate_despite_outlier_channels_and_tokens(seed):
    torch.manual_seed(seed)
    linear, inputs = nn.Linear(256, 96, bias=bool(seed % 2)), torch.randn(2, 17, 256)
    inputs[..., torch.randint(256, (3,))] *= 30
    inputs *= 10 ** torch.randint(-3, 4, (2, 17, 1)).float()
    assert compute_relative_error(linear, inputs) < 0.02


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_linear_does_not_saturate_on_the_largest_products(sign):
    """After the rotation, every weight and every activation has the maximum magnitude."""
    linear, row = nn.Linear(64, 16, bias=False), (torch.ones(2, 32) @ _ROTATION.T).flatten()
    linear.weight.data[:] = sign * row
    assert compute_relative_error(linear, row.expand(8, 64)) < 0.01


def test_int8_linear_maps_zeros_to_its_bias():
    linear = nn.Linear(32, 8).requires_grad_(False)
    linear.weight[0] = 0
    torch.testing.assert_close(Int8Linear(linear.weight, linear.bias)(torch.zeros(3, 32)), linear.bias.expand(3, 8))


@pytest.fixture(scope="module")
def trial(pets, tmp_path_factory):
    return harness.run_test_trial(pets, tmp_path_factory.mktemp("runs"), INT8)


def test_int8_embedding_depends_on_neither_its_batch_nor_the_thread_count(trial, tmp_path):
    load_model(trial.path).save(tmp_path / "export")
    model, photos = load_model(tmp_path / "export"), harness.list_query_photos(trial)
    expected, thread_count = trial.read_arrays("embeddings")["query"], torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        np.testing.assert_allclose(model.embed(photos[::-1]), expected[::-1], atol=1e-5)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(thread_count)
    np.testing.assert_allclose(model.embed(photos[0]), expected[:1], atol=1e-5)


def test_int8_model_runs_in_fp32_on_another_cpu_with_the_same_key(trial, monkeypatch):
    model, photos = load_model(trial.path), harness.list_query_photos(trial)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    fallback = load_model(trial.path)
    assert (model.precision, fallback.precision, fallback.key) == ("int8", "fp32", model.key)
    similarities = (model.embed(photos) * fallback.embed(photos)).sum(1)
    assert 0.95 < similarities.min() <= similarities.max() < 1 - 1e-5


def test_int8_trial_shares_neither_its_id_nor_its_features_with_fp32(pets, trial, tmp_path):
    float_trial = harness.run_test_trial(pets, tmp_path, INT8 | {"precision": "fp32"})
    assert float_trial.path.name != trial.path.name
    assert not np.allclose(*(each.read_arrays("embeddings")["val"] for each in (trial, float_trial)), atol=1e-4)


def test_quantized_trained_model_is_saved_as_another_model(pets, tmp_path):
    trial = harness.run_test_trial(pets, tmp_path, {"method": "vit", "train.frozen_epochs": 0})
    model, photos = load_model(trial.path), harness.list_query_photos(trial)
    float_key, float_embeddings = model.key, model.embed(photos)
    model.quantize()
    model.save(tmp_path / "export")
    restored = load_model(tmp_path / "export")
    assert restored.key == model.key != float_key
    np.testing.assert_array_equal(restored.embed(photos), model.embed(photos))
    similarities = restored.embed(photos) @ float_embeddings.T
    assert similarities.argmax(1).tolist() == list(range(len(photos)))
    assert 0.99 < similarities.diagonal().mean() < 1 - 1e-6


def test_training_in_int8_is_rejected(pets):
    with pytest.raises(InputError, match="method=vit cannot train with precision=int8"):
        harness.plan_test_trial(pets, INT8 | {"method": "vit"})


@pytest.mark.parametrize(
    ("hardware", "changes", "expected"),
    [
        ("fp32", {}, "int8"),
        ("fp32", {"method": "zero_shot"}, "fp32"),
        ("bf16", {}, "bf16"),
        ("fp32", {"precision": "fp32"}, "fp32"),
        ("fp32", {"method": "vit"}, "fp32"),
        ("fp32", {"join.backbones": "resnet18.a1_in1k"}, "fp32"),
    ],
)
def test_auto_precision_is_int8_only_where_it_is_measured(hardware, changes, expected, monkeypatch):
    """The backbone is a ViT-Tiny in the role of a measured one, which avoids downloading a ViT-B."""
    monkeypatch.setattr("petreid.config.precision._INT8_REPOSITORIES", {f"timm/{harness.TINY_BACKBONE}"})
    settings = apply_preset("fast", {"backbone": harness.TINY_BACKBONE, "image_size": 32} | changes)
    assert RecipeResolver(hardware, Cache.from_directory()).resolve_recipe(settings).settings.precision == expected


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_vit", {"img_size": 64}),
        ("test_convnext", {}),
        ("test_resnet", {}),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": [1, 1], "num_heads": [1, 1]}),
    ],
)
def test_quantized_network_keeps_its_state_dict_and_approximates_its_output(name, arguments):
    torch.manual_seed(0)
    network, images = timm.create_model(name, num_classes=0, **arguments).eval(), torch.rand(2, 3, 64, 64)
    expected, keys = network(images).detach(), list(network.state_dict())
    assert torch.cosine_similarity(encode_separately(quantize_network(network), images), expected).min() > 0.999
    assert list(network.state_dict()) == keys
    assert torch.equal(encode_separately(deepcopy(network), images), encode_separately(network, images))


def test_gallery_keeps_the_precision_that_it_was_created_with(pets, tmp_path):
    model_path = harness.run_test_trial(pets, tmp_path / "runs", {"method": "zero_shot"}).path
    for name, int8 in (("fp32", False), ("int8", True)):
        index_photos(pets / "test", tmp_path / name, model=model_path, int8=int8)
        index_photos(pets / "train", tmp_path / name)
        assert load_model(tmp_path / name).settings.precision == name
        result = Gallery(tmp_path / name).search(next(pets.glob("train/*/*.jpg")), insist=True)
        assert result.matches[0].score == pytest.approx(1, abs=1e-5)
    with pytest.raises(InputError, match="in int8 is not the model"):
        index_photos(pets / "test", tmp_path / "fp32", int8=True)
