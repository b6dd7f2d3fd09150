"""Where `precision=int8` can run, and where `precision=auto` selects it."""

import platform
from collections.abc import Iterable

from petreid.config.encoder_spec import EncoderSpec
from petreid.config.registry import MethodEntry
from petreid.config.settings import Precision

_INT8_REPOSITORIES = {"timm/vit_base_patch16_224.augreg_in21k", "timm/vit_base_patch14_reg4_dinov2.lvd142m"}
"""The backbones whose speed and validation mAP in int8 are measured: see docs/methods.md."""


def supports_int8(device_type: str = "cpu") -> bool:
    """Whether torch has the integer kernels. Elsewhere an int8 model runs in fp32, from the same weights."""
    return device_type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


def resolve_auto_precision(hardware: Precision, method: MethodEntry, encoders: Iterable[EncoderSpec]) -> Precision:
    """Return `hardware`, the machine's fastest float precision, or int8 where that is known to be a gain."""
    is_measured = all(spec.source.weights and spec.source.weights.repository in _INT8_REPOSITORIES for spec in encoders)
    is_joined = method.reads_all_blocks and not method.trains  # A single unwhitened token loses more.
    return "int8" if hardware == "fp32" and supports_int8() and is_joined and is_measured else hardware
