"""Builds networks from pretrained weights or stored tensors, and caches pretrained ones in each process."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from petreid.config.encoder_spec import EncoderSource, EncoderSpec
from petreid.config.plugins import Plugin
from petreid.config.precision import supports_int8
from petreid.config.recipe import Recipe
from petreid.models.encoder import BlockEncoder, Encoder
from petreid.models.quantization import quantize_network
from petreid.models.serialization import raise_on_key_mismatch, validate_state_dict
from petreid.runtime.device import cast_frozen_weights, seed_rng
from petreid.store.cache import Cache
from petreid.store.weights import locate_weights

_INITIALIZERS = {"uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_"}
_HEAD_PREFIXES = ("head", "fc", "classifier", "pre_logits")
_MAX_CACHED_NETWORKS = 4
_networks: dict[tuple[str, str], nn.Module] = {}
"""On the host, by encoder key and precision, the least recently used first."""


class SkipInitialization(TorchFunctionMode):
    """Skips the random initialization of parameters that are about to be overwritten, which takes a second or two.

    The meta device would also discard non-persistent buffers.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__ in _INITIALIZERS:
            return target
        return func(*args, **kwargs)


def load_pretrained_network(source: EncoderSource, cache: Cache, *, reject_unexpected: bool = False) -> nn.Module:
    """Build the network of `source` with its pretrained weights. A missing encoder tensor is an error.

    With `reject_unexpected`, so is an unexpected one. Only planning sets it, because later loads verify the file hash.
    """
    weights_path = locate_weights(source.weights, cache) if source.weights else None
    is_complete = source.weights and (source.weights.repository or "").startswith("timm/")
    with SkipInitialization() if is_complete else nullcontext():  # Others may lack the head, which is then seeded.
        return build_network(source, weights_path, reject_unexpected)


def restore_network(source: EncoderSource, tensors: Mapping[str, Tensor], origin: object) -> nn.Module:
    """Build the network with `tensors` as its state, without copying them. `origin` names their file in errors."""
    with SkipInitialization():
        network = build_network(source, None)
    validate_state_dict(tensors, network.state_dict(), origin)
    network.load_state_dict(tensors, assign=True)
    return network


def build_network(source: EncoderSource, weights: Path | None, reject_unexpected: bool = False) -> nn.Module:
    network: nn.Module
    with seed_rng(0, "encoder"), warnings.catch_warnings():
        # timm warns about its indexing when it resizes a Swin, and `SkipInitialization` attributes that to this module.
        warnings.filterwarnings("ignore", module=f"timm.layers.interpolate|{__name__}")
        if isinstance(source.architecture, Plugin):
            network = source.architecture()
        elif source.bilinear_positions and weights:
            arguments = dict(source.arguments)
            size = arguments.pop("img_size")
            network = _resize_position_embeddings(
                _create_timm_network(source.architecture, arguments, weights, reject_unexpected), size
            )
        else:
            network = _create_timm_network(source.architecture, source.arguments, weights, reject_unexpected)
    return network.eval()


def _create_timm_network(
    architecture: str, arguments: dict[str, Any], weights: Path | None, reject_unexpected: bool
) -> nn.Module:
    """Create a timm network without a classifier, and validate the keys of `weights`.

    timm ignores missing and unexpected tensors when it drops a classifier, so `load_state_dict` is patched to check.
    """
    load_state_dict = nn.Module.load_state_dict

    def load_validated(module: nn.Module, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        result = load_state_dict(module, state_dict, *args, **kwargs)
        unexpected = [key for key in result.unexpected_keys if reject_unexpected and _is_encoder_key(key, module)]
        raise_on_key_mismatch([key for key in result.missing_keys if _is_encoder_key(key, module)], unexpected, weights)
        return result

    with patch.object(nn.Module, "load_state_dict", load_validated):
        network: nn.Module = timm.create_model(
            architecture,
            pretrained=weights is not None,
            # A nonzero `num_classes` here makes timm drop the file's classifier, if it has one.
            pretrained_cfg_overlay={"file": str(weights), "custom_load": False, "num_classes": 1},
            **{**arguments, "num_classes": 0},
        )
    return network


def _is_encoder_key(key: str, network: nn.Module) -> bool:
    """False for the tensors of a training head, such as a classifier or a decoder, which no embedding depends on."""
    attribute = key.partition(".")[0]
    return hasattr(network, attribute) and not attribute.startswith(_HEAD_PREFIXES)


def _resize_position_embeddings(vit: Any, size: Any) -> Any:
    positions, grid = vit.pos_embed.detach(), vit.patch_embed.grid_size
    vit.set_input_size(size)
    prefix = positions.shape[1] - grid[0] * grid[1]
    resized = resample_abs_pos_embed(positions, vit.patch_embed.grid_size, grid, prefix, "bilinear", antialias=False)
    vit.pos_embed = nn.Parameter(resized)
    return vit


def wrap_encoder(network: nn.Module, recipe: Recipe, name: str, precision: str) -> Encoder:
    encoder_class = BlockEncoder if recipe.method.reads_all_blocks else Encoder
    float_precision = "fp32" if precision == "int8" else precision
    return encoder_class(network, recipe.encoders[name].source, recipe.get_parts_settings(name), float_precision)


def get_frozen_encoder(recipe: Recipe, name: str, cache: Cache, device: torch.device | str = "cpu") -> Encoder:
    """Return one of the recipe's encoders on `device`.

    On a CPU its weights are shared with later trials, so they must not be modified. On an accelerator they are a copy,
    which is freed with the encoder.
    """
    precision = recipe.settings.precision
    if precision == "int8" and not supports_int8(torch.device(device).type):
        precision = "fp32"
    network = _get_cached_network(recipe.encoders[name], precision, cache)
    if torch.device(device).type != "cpu":  # The memo avoids a second copy of the parameters on the host.
        memo = {id(weight): nn.Parameter(weight.to(device), requires_grad=False) for weight in network.parameters()}
        network = deepcopy(network, memo)
    return wrap_encoder(network, recipe, name, precision).to(device)


def create_trainable_backbone(recipe: Recipe, cache: Cache) -> Encoder:
    network = deepcopy(_get_cached_network(recipe.encoders["backbone"], "fp32", cache)).requires_grad_(True)
    return wrap_encoder(network, recipe, "backbone", recipe.settings.precision)


def _get_cached_network(spec: EncoderSpec, precision: str, cache: Cache) -> nn.Module:
    is_plugin = not isinstance(spec.source.architecture, str)  # A plug-in may use its layers outside autocast.
    key = spec.key, "fp32" if is_plugin and precision != "int8" else precision
    if (network := _networks.pop(key, None)) is None:
        network = cast_frozen_weights(key[1], load_pretrained_network(spec.source, cache).requires_grad_(False))
        if precision == "int8":
            quantize_network(network)
    _networks[key] = network
    if len(_networks) > _MAX_CACHED_NETWORKS:
        del _networks[next(iter(_networks))]
    return network
