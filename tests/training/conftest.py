import json
import re
import shutil

import pytest
import safetensors.torch

from petreid.store.weights import fetch_hub_file

CLIP = "timm/vit_base_patch32_clip_224.openai"


@pytest.fixture(scope="session")
def shallow_clip(tmp_path_factory):
    """The settings for a local CLIP that has the first two blocks of OpenAI's image encoder and text encoder."""
    directory = tmp_path_factory.mktemp("clip")
    tensors = safetensors.torch.load_file(fetch_hub_file(CLIP, "open_clip_model.safetensors"))
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(r"resblocks\.([2-9]|1\d)\.", name)}
    safetensors.torch.save_file(kept, directory / "model.safetensors")
    shutil.copyfile(fetch_hub_file(CLIP, "tokenizer.json"), directory / "tokenizer.json")
    config = {"architecture": "vit_base_patch32_clip_quickgelu_224", "model_args": {"depth": 2}}
    (directory / "config.json").write_text(json.dumps(config))
    return {"clip": str(directory), "image_size": 64, "prompt.epochs": 2}
