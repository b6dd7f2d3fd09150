import shutil

import pytest
import safetensors.torch
import timm
import torch
from timm.models._hub import save_for_hf

from petreid import InputError, load_model
from petreid.models.backbones import build_network, get_frozen_encoder, wrap_encoder
from petreid.store.cache import Cache
from petreid.store.weights import locate_weights
from tests import harness

BACKBONES = {
    "resnet18.a1_in1k": {"image_size": 64, "patches": 4},
    "swin_tiny_patch4_window7_224.ms_in1k": {"image_size": 64, "patches": 4},
    "vit_small_patch14_reg4_dinov2.lvd142m": {"image_size": 42, "patches": 9},
}


@pytest.mark.parametrize("name", BACKBONES)
def test_encoder_supports_a_cnn_a_swin_and_a_vit_with_registers(pets, tmp_path, name):
    size, patches = BACKBONES[name].values()
    changes = {"method": "vit", "backbone": name, "image_size": size, "parts.norms": "before"}
    changes |= {"dve.weight": 0.2, "dve.block": 2, "train.steps": 1, "parts.count": 6}
    recipe = harness.plan_test_trial(pets, changes).job.recipe
    assert recipe.encoders["backbone"].patches == patches

    encoder, images = get_frozen_encoder(recipe, "backbone", Cache.from_directory()), torch.rand(2, 3, size, size)
    config = timm.get_pretrained_cfg(name)
    normalized = (images - torch.tensor(config.mean).view(3, 1, 1)) / torch.tensor(config.std).view(3, 1, 1)
    torch.testing.assert_close(encoder(images)[:, 0], encoder.network(normalized), atol=1e-4, rtol=1e-4)
    assert harness.run_test_trial(pets, tmp_path, changes).read_record().status == "done"


def test_encoder_reads_the_whole_image_when_its_size_is_no_multiple_of_the_patch_size(pets):
    recipe = harness.plan_test_trial(pets, {"image_size": 38}).job.recipe
    encoder = get_frozen_encoder(recipe, "backbone", Cache.from_directory())
    images = torch.zeros(2, 3, 38, 38)
    images[1, :, 34:] = 1
    assert not torch.allclose(*encoder(images), atol=1e-2)


def test_clip_encoder_has_openais_normalization_activation_and_final_norm(pets):
    recipe = harness.plan_test_trial(pets, {"clip": "vit_base_patch32_clip_quickgelu_224.openai"}).job.recipe
    spec, network = recipe.encoders["clip"], get_frozen_encoder(recipe, "clip", Cache.from_directory()).network
    original = safetensors.torch.load_file(locate_weights(spec.source.weights, Cache.from_directory()))
    assert (spec.width, spec.source.mean[0]) == (768, pytest.approx(0.4815, abs=1e-4))
    assert "Quick" in type(network.blocks[0].mlp.act).__name__
    assert torch.equal(network.norm.weight, original["visual.ln_post.weight"].float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone": "vit_tiny_patch16_244"}, "Did you mean 'vit_tiny_patch16_224'"),
        ({"backbone": "models/missing.safetensors"}, "does not exist"),
        ({"parts.count": 7}, "gives 4 patches"),
        ({"dve.weight": 1, "dve.block": 12}, "has 12 blocks"),
        ({"method": "resnet"}, "convolutional"),
        ({"method": "dualstream"}, "Did you mean 'dual_stream'"),
        ({"loss": "triplet", "batch.k": 1}, "cannot learn"),
        ({"batch.p": 10}, "--set batch.p=7"),
    ],
)
def test_planning_rejects_infeasible_settings(pets, changes, message):
    with pytest.raises(InputError, match=message):
        harness.plan_test_trial(pets, changes)


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    save_for_hf(timm.create_model("test_vit"), directory, safe_serialization=True)
    return directory


def test_local_weights_give_the_same_result_as_a_directory_or_a_file(pets, tmp_path, weights_directory):
    path = str(weights_directory / "model.safetensors")
    variants = [{"backbone": str(weights_directory)}, {"backbone": path}, {"backbone": "test_vit", "weights": path}]
    trials = [harness.run_test_trial(pets, tmp_path, variant | {"method": "vit"}) for variant in variants]
    for trial in trials[1:]:
        harness.assert_same_result(trial, trials[0])


def test_trial_id_depends_on_the_content_of_the_weights_not_their_path(pets, tmp_path, weights_directory):
    def compute_trial_id(backbone):
        return harness.plan_test_trial(pets, {"backbone": str(backbone), "method": "zero_shot"}).job.trial

    moved = shutil.copytree(weights_directory, tmp_path / weights_directory.name)
    trial = harness.run_test_trial(pets, tmp_path / "runs", {"backbone": str(moved), "method": "zero_shot"})
    assert compute_trial_id(weights_directory) == trial.path.name

    save_for_hf(timm.create_model("test_vit"), moved, safe_serialization=True)
    assert compute_trial_id(moved) != trial.path.name
    with pytest.raises(InputError, match="have changed"):
        load_model(trial.path)


def test_planning_rejects_the_weights_of_another_network(pets, tmp_path):
    safetensors.torch.save_file({"some.layer": torch.zeros(3)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="do not fit the model: 150 missing tensors"):
        harness.plan_test_trial(pets, {"weights": str(tmp_path / "other.safetensors")})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("norms", ["after", "before"])
def test_sparse_last_block_gives_the_same_values_and_gradients_as_the_dense_one(pets, norms, precision):
    encoder = harness.make_test_method(pets, {"image_size": 64, "parts.norms": norms, "precision": precision}).backbone
    images, results = torch.rand(3, 3, 64, 64, generator=torch.Generator().manual_seed(0)), []
    for training in (True, False):
        readout, (block,) = encoder.train(training).forward_with_blocks(images, [3])
        gradients = torch.autograd.grad(readout.sin().sum() + block.mean(), list(encoder.parameters()))
        results.append([readout, block.float(), *gradients])
    for sparse, dense in zip(*results, strict=True):
        assert (sparse - dense).norm() <= {"fp32": 1e-3, "bf16": 0.2}[precision] * dense.norm()


@pytest.mark.parametrize("name", [harness.TINY_BACKBONE, *BACKBONES])
def test_skipping_initialization_and_casting_frozen_weights_change_no_output(pets, name):
    recipe = harness.plan_test_trial(pets, {"method": "zero_shot", "backbone": name, "precision": "bf16"}).job.recipe
    source, images = recipe.encoders["backbone"].source, torch.rand(1, 3, 32, 32)
    cache = Cache.from_directory()
    reference = wrap_encoder(build_network(source, locate_weights(source.weights, cache)), recipe, "backbone", "bf16")
    with torch.no_grad():
        assert torch.equal(get_frozen_encoder(recipe, "backbone", cache)(images), reference(images))
