import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import ImageOps

from petreid import load_model, load_photo
from petreid.config.encoder_spec import EncoderSource
from petreid.models.backbones import restore_network
from tests import harness

JOINED = {"method": "joined", "join.backbones": "resnet18.a1_in1k"}
RECIPES = [
    {"method": "zero_shot"},
    {"method": "whitened"},
    {"method": "dual_stream", "train.frozen_epochs": 0},
    JOINED,
    JOINED | {"embed.mirror": True, "whitening.views": 3, "join.blocks": 99, "picture.aspect": 1.5},
    {"method": "vit", "embed.whiten": True, "embed.mirror": True, "neck.relu": False, "train.frozen_epochs": 0},
]


@pytest.mark.parametrize("changes", RECIPES, ids=str)
def test_saved_model_reproduces_the_trials_embeddings(pets, tmp_path, changes):
    trial, method = harness.run_test_trial(pets, tmp_path, changes), changes["method"]
    tolerance = 1e-3 if method in ("joined", "vit") else 1e-4
    stored = {name.split(".")[0] for name in safetensors.torch.load_file(trial.model_path / "weights.safetensors")}
    assert stored - {"head"} == {"dual_stream": {"backbone"}, "vit": {"backbone", "whitening"}}.get(method, set())
    load_model(trial.path).save(tmp_path / "export")
    model, photos = load_model(tmp_path / "export", cache=tmp_path / "cache"), harness.list_query_photos(trial)
    np.testing.assert_allclose(model.embed(photos), trial.read_arrays("embeddings")["query"], atol=tolerance)
    assert model.key == load_model(trial.path).key
    photo = load_photo(photos[0])
    is_flip_invariant = (model.embed(ImageOps.mirror(photo)) @ model.embed(photo).T).item() > 0.9999
    assert is_flip_invariant == changes.get("embed.mirror", False)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("test_resnet", {}), ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": [1, 1], "num_heads": [1, 1]})],
)
def test_restore_network_rebuilds_non_persistent_buffers(name, arguments):
    network, images = timm.create_model(name, num_classes=0, **arguments).eval(), torch.rand(1, 3, 64, 64)
    source = EncoderSource(architecture=name, arguments=arguments, mean=(0,), std=(1,))
    torch.testing.assert_close(restore_network(source, network.state_dict(), name)(images), network(images))
