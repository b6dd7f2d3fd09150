"""Estimates a trial's GPU memory, and the cost of recomputing activations. This module does not import torch."""

from petreid.config.hardware import GB
from petreid.config.recipe import Recipe

_FLOAT_BYTES = 4
_OPTIMIZED_COPIES = 4
"""A trained parameter's value, its gradient and Adam's two moments."""
_HALF_PRECISION_FRACTION = 0.57
"""The size of the activations under autocast, relative to fp32. The residual stream and its norms stay in fp32."""
_RECOMPUTED_FRACTION = 0.12
"""The fraction of a block's activations that is its input, which recomputation still stores."""
_INFERENCE_BATCH_SIZE = 64
_WORKSPACE_GB = 0.3
"""The workspaces of cuBLAS and cuDNN, the heads, and the allocator's rounding."""


def estimate_gpu_memory_gb(recipe: Recipe, class_count: int, recompute: float) -> float:
    """Return the peak of torch's allocator, without the CUDA context, for a `ResourceAllocation.recompute`."""
    settings, backbone = recipe.settings, recipe.encoders["backbone"]
    precision_factor = 1 if settings.precision == "fp32" else _HALF_PRECISION_FRACTION
    batch_size, pass_count = settings.batch.p * settings.batch.k, 1 + compute_dve_fraction(recipe)
    frozen_bytes = precision_factor * _FLOAT_BYTES * sum(spec.parameters for spec in recipe.encoders.values())
    block_bytes = precision_factor * max(
        spec.activation_bytes / max(1, len(spec.blocks)) for spec in recipe.encoders.values()
    )
    inference_bytes = _INFERENCE_BATCH_SIZE * block_bytes
    if not recipe.method.trains:
        return _WORKSPACE_GB + (frozen_bytes + inference_bytes) / GB
    trained_parameters = class_count * max(settings.neck.dim, backbone.width) + backbone.parameters * recipe.unfreezes
    size_bytes = _OPTIMIZED_COPIES * _FLOAT_BYTES * trained_parameters + frozen_bytes / len(recipe.encoders)
    if recipe.unfreezes:
        stored_fraction = 1 - recompute * (1 - _RECOMPUTED_FRACTION)
        size_bytes += batch_size * pass_count * precision_factor * backbone.activation_bytes * stored_fraction
        size_bytes += batch_size * block_bytes  # A CUDA graph's pool keeps the backward pass's temporaries.
    return _WORKSPACE_GB + (size_bytes + inference_bytes) / GB


def estimate_slowdown(recipe: Recipe, recompute: float) -> float:
    """Return the factor on an unfrozen step's time. A forward pass is a third of it."""
    return 1 + recompute / 3 * recipe.unfreezes


def compute_dve_fraction(recipe: Recipe) -> float:
    """Return the fraction of the backbone that the warped view passes through."""
    dve = recipe.settings.dve
    return (dve.block + 1) / len(recipe.encoders["backbone"].blocks) if dve.weight else 0
