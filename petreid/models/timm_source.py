"""From the name of a timm network to its `EncoderSource`: its architecture, normalization and weights file."""

import inspect
import json
from difflib import get_close_matches
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import timm
from timm.models import VisionTransformer, load_state_dict
from torch import nn

from petreid.config.encoder_spec import EncoderSource
from petreid.config.settings import Settings
from petreid.errors import InputError
from petreid.formatting import format_list
from petreid.models.backbones import SkipInitialization
from petreid.runtime.device import seed_rng
from petreid.store.cache import Cache
from petreid.store.weights import (
    HUB_PREFIX,
    describe_weights,
    fetch_first_hub_file,
    fetch_hub_file,
    get_hub_revision,
    list_weight_files,
)

IMAGENET_NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

_CONFIG_FILE = "config.json"
_WEIGHT_FILES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")
"""In order of preference."""


def resolve_timm_source(name: str, weights: Path | None, settings: Settings, cache: Cache) -> EncoderSource:
    """Describe the network `name`, with the local file `weights` instead of its own if that is given.

    `name` is a timm name, ``hf-hub:OWNER/NAME[@REVISION]``, or the absolute path of a directory in timm's hub layout or
    of a file in one.
    """
    repository, revision = None, None
    if Path(name).is_absolute():
        directory = Path(name) if Path(name).is_dir() else Path(name).parent
        if not (directory / _CONFIG_FILE).exists():
            raise InputError(f"{directory} has no config.json. Give the file as weights=FILE, with backbone=TIMM_NAME.")
        config = _read_hub_config(directory / _CONFIG_FILE, directory)
        weights = weights or (_find_local_weights(directory) if Path(name).is_dir() else Path(name))
    elif name.startswith(HUB_PREFIX):
        hub_id, _, requested_revision = name.removeprefix(HUB_PREFIX).partition("@")
        config_path = fetch_hub_file(hub_id, _CONFIG_FILE, requested_revision or None)
        config = _read_hub_config(config_path, name) | {"hf_hub_id": hub_id}
        revision = get_hub_revision(config_path)
    else:
        config = _get_timm_config(name)
    if weights is None:
        if not (repository := config.get("hf_hub_id")):
            raise InputError(f"timm has no pretrained weights for {name}. Give a file of them as weights=FILE.")
        weights = fetch_first_hub_file(repository, _list_hub_weight_names(config), revision)
    _validate_weights_file(weights)
    architecture, arguments = config["architecture"], config["model_args"]
    with seed_rng(0, "outline"), SkipInitialization():
        network = timm.create_model(architecture, **arguments)
    if any("img_size" in inspect.signature(base.__init__).parameters for base in type(network).__mro__):  # type: ignore[misc]
        height, width = (_round_to_patches(network, side) for side in settings.shape)
        arguments |= {"img_size": height if height == width else [height, width]}
    return EncoderSource(
        architecture=architecture,
        arguments=arguments,
        weights=describe_weights(weights, repository, cache),
        mean=config["mean"],
        std=config["std"],
        bilinear_positions=settings.picture.positions == "bilinear" and isinstance(network, VisionTransformer),
    )


def _get_timm_config(name: str) -> dict[str, Any]:
    known = [*timm.list_models(), *timm.list_pretrained()]
    if name not in known:
        nearest = get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"'{name}' is neither a timm model nor a file or directory. Did you mean '{nearest}'?")
    config = timm.get_pretrained_cfg(name)
    return IMAGENET_NORMALIZATION | (config.to_dict() if config else {}) | {"architecture": name, "model_args": {}}


def _read_hub_config(path: Path, origin: object) -> dict[str, Any]:
    """Read timm's `config.json`, whose older layout has the keys of `pretrained_cfg` at its top level."""
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"The {_CONFIG_FILE} of {origin} is not valid JSON: {error}.") from None
    if not isinstance(values, dict) or "architecture" not in values:
        raise InputError(
            f"{origin} is not a timm model: its {_CONFIG_FILE} has no 'architecture'. Name timm's version of the "
            "network, or load it in a plug-in backbone."
        )
    if not timm.is_model(architecture := values["architecture"]):
        raise InputError(f"{origin} has the architecture '{architecture}', which timm {timm.__version__} lacks.")
    network_config = {"architecture": architecture, "model_args": values.get("model_args") or {}}
    config: dict[str, Any] = IMAGENET_NORMALIZATION | values.get("pretrained_cfg", values) | network_config
    return config


def _list_hub_weight_names(config: dict[str, Any]) -> list[str]:
    """Return the names that the weights may have in their repository, with safetensors before any pickle."""
    declared_name = config.get("hf_hub_filename")
    if config.get("tag") == "openai" or "open_clip" in str(declared_name):
        return ["open_clip_model.safetensors", "model.safetensors", "open_clip_pytorch_model.bin"]
    return ["model.safetensors", declared_name or "pytorch_model.bin"]


def _find_local_weights(directory: Path) -> Path:
    """Return the first of `_WEIGHT_FILES` in `directory`, or else its only weights file."""
    paths = [directory / name for name in _WEIGHT_FILES if (directory / name).is_file()][:1]
    if len(paths := paths or list_weight_files(directory)) == 1:
        return paths[0]
    if not paths:
        raise InputError(f"{directory} has no weights file, such as model.safetensors or pytorch_model.bin.")
    names = format_list(path.name for path in paths)
    raise InputError(f"{directory} has several weights files: {names}. Name one of them instead of the directory.")


def _validate_weights_file(path: Path) -> None:
    """Read `path` as timm will, with torch's restricted unpickler, so that a failure names the file and its cause."""
    try:
        load_state_dict(str(path), weights_only=True)
    except Exception as error:  # Each file format has its own exceptions.
        with path.open("rb") as file:
            header = file.read(32)
        if header.startswith(b"version https://git-lfs"):
            reason = "it is a Git LFS pointer. Run `git lfs pull` in its directory"
        elif isinstance(error.__cause__, UnpicklingError) and header.startswith((b"PK", b"\x80")):
            reason = "it contains Python objects, and unpickling them could run code. Save only its state dict"
        else:
            reason = "it is truncated, or is neither a safetensors file nor a state dict of torch"
        raise InputError(f"The weights {path} cannot be read: {reason}.") from None


def _round_to_patches(network: nn.Module, size: int) -> int:
    """Return the nearest multiple of the patch size. At any other size, the network would ignore the remainder."""
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", 1)
    side: int = patch if isinstance(patch, int) else patch[0]
    return side * max(1, round(size / side))
