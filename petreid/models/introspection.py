"""From an encoder's name to its `EncoderSpec`: build it, and run it on a random image."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from petreid.config.encoder_spec import EncoderSource, EncoderSpec
from petreid.config.plugins import Plugin
from petreid.config.sections import PartsSettings
from petreid.config.settings import Settings
from petreid.errors import InputError
from petreid.models.backbones import load_pretrained_network
from petreid.models.encoder import BlockEncoder, Encoder
from petreid.models.timm_source import IMAGENET_NORMALIZATION, resolve_timm_source
from petreid.store.cache import Cache


def inspect_encoder(name: str | Plugin, weights: Path | None, settings: Settings, cache: Cache) -> EncoderSpec:
    """Build an encoder, and measure its shapes and costs on one random image.

    `name` is a plug-in, or any name that `resolve_timm_source` accepts.
    Only `image_size` and `picture` are read from `settings`.
    """
    label = name.name if isinstance(name, Plugin) else name
    try:
        if isinstance(name, Plugin):
            normalization = {
                key: getattr(name.load_object(), key, default) for key, default in IMAGENET_NORMALIZATION.items()
            }
            source = EncoderSource(architecture=name, **normalization)
        else:
            source = resolve_timm_source(name, weights, settings, cache)
        half_normalized = source.model_copy(update={"mean": (0.5,) * 3, "std": (0.5,) * 3})
        return _measure_encoder(
            half_normalized if settings.picture.normalise == "half" else source, settings.shape, cache
        )
    except InputError:
        raise
    except Exception as error:  # A network that raises anything on a test image is unusable.
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        advice = "\nSome networks take only the size that they were trained at." * ("size" in reason)
        origin = f" with {weights}" if weights else ""
        size = f"image_size={settings.image_size}"
        raise InputError(f"{label}{origin} cannot be used at {size}: {reason}{advice}") from None


def _measure_encoder(source: EncoderSource, shape: tuple[int, int], cache: Cache) -> EncoderSpec:
    network = load_pretrained_network(source, cache, reject_unexpected=True)
    encoder = Encoder(network, source, PartsSettings(), "fp32")
    image = torch.rand(1, 3, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            final = encoder.forward_features(image)
        token, patches = encoder.split_tokens(final)
        if token.shape[1] != getattr(network, "num_features", token.shape[1]):
            raise ValueError(f"its output, of shape {tuple(final.shape)}, is not a grid or a list of patches")
        blocks = _measure_block_shapes(encoder, image)
        depth = BlockEncoder(network, source, PartsSettings(), "fp32")(image).shape[1]
    return EncoderSpec(
        source=source,
        fingerprint=source.weights.sha256 if source.weights else _compute_fingerprint(network),
        width=token.shape[1],
        patches=patches.shape[1],
        blocks=blocks,
        depth=depth,
        convolutional=final.ndim == 4 and sum(isinstance(module, nn.Conv2d) for module in network.modules()) > 1,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        flops=counter.get_total_flops(),
        activation_bytes=_measure_activation_bytes(encoder, image),
    )


def _measure_block_shapes(encoder: Encoder, image: Tensor) -> list[tuple[int, int, int]]:
    """Return no shapes unless extracting the intermediate outputs leaves the readout unchanged."""
    if not hasattr(encoder.network, "forward_intermediates"):
        return []
    readout, outputs = encoder.forward_with_blocks(image, list(range(len(encoder.network.feature_info))))
    plain = encoder(image)
    is_unchanged = readout.shape == plain.shape and torch.allclose(readout, plain, atol=1e-4)
    return [(output.shape[1], output.shape[2], output.shape[3]) for output in outputs] if is_unchanged else []


def _measure_activation_bytes(encoder: Encoder, image: Tensor) -> int:
    saved_tensors: dict[int, Tensor] = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_tensors.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach()),
        lambda tensor: tensor,
    ):
        encoder(image)
    weights = {parameter.untyped_storage().data_ptr() for parameter in encoder.parameters()}
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved_tensors.items() if address not in weights)


def _compute_fingerprint(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
