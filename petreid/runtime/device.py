"""Host-to-device transfers, mixed precision for the encoders, and RNG seeding."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from petreid.hashing import derive_seed

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` to `device`. A GPU copy goes through pinned memory, so that it does not block the host."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def enable_autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the autocast context of `precision`. Heads, losses and similarities run outside it, in fp32."""
    return torch.autocast(device.type, _AUTOCAST_DTYPES.get(precision), enabled=precision in _AUTOCAST_DTYPES)


def cast_frozen_weights(precision: str, network: nn.Module) -> nn.Module:
    """Cast in place the linear weights that autocast would cast for every batch. No output changes."""
    for layer in network.modules():
        if type(layer) is nn.Linear and precision in _AUTOCAST_DTYPES:
            layer.weight.data = layer.weight.data.to(_AUTOCAST_DTYPES[precision])
    return network


@contextmanager
def enforce_determinism(enabled: bool) -> Iterator[None]:
    """If `enabled`, run only deterministic kernels within the block. An operation that has none raises an error."""
    if not enabled:
        yield
        return
    was_enabled = torch.are_deterministic_algorithms_enabled()
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # It only costs time.
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Raise `RuntimeError` instead of waiting for the GPU, which would leave a CUDA graph's capture unrecoverable."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def seed_rng(seed: int, purpose: str) -> Iterator[None]:
    """Seed torch within the block, and restore the caller's RNG state afterwards.

    Each `purpose` has a separate stream, so adding one random operation changes no other.
    """
    gpu_indices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpu_indices):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        if gpu_indices:
            torch.cuda.manual_seed(derive_seed(seed, purpose))
        yield
