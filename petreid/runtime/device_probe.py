"""Prints the accelerators that torch can use, as JSON. It runs as a subprocess, so that its GPU contexts are freed."""

import json
from contextlib import suppress
from typing import Any

import torch

from petreid.config.hardware import GB


def describe_accelerators() -> list[dict[str, Any]]:
    """Return the fields of `Gpu` for each device."""
    if not (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        return []
    if accelerator.type == "mps":
        free_gb = torch.mps.recommended_max_memory() / GB
        return [{"name": "Apple GPU", "free_gb": free_gb, "bf16": False, "device_type": "mps", "is_nvidia": False}]
    return [_describe_device(accelerator.type, index) for index in range(torch.accelerator.device_count())]


def _describe_device(device_type: str, index: int) -> dict[str, Any]:
    module, is_nvidia = torch.get_device_module(device_type), device_type == "cuda" and not torch.version.hip
    properties, free_bytes = module.get_device_properties(index), 0
    with suppress(RuntimeError):  # The GPU is too full for a context.
        free_bytes = module.mem_get_info(index)[0]
    return {
        "name": properties.name,
        "free_gb": free_bytes / GB,
        "bf16": properties.major >= 8 if is_nvidia else module.is_bf16_supported(),
        "uuid": f"GPU-{properties.uuid}",
        "device_type": device_type,
        "is_nvidia": is_nvidia,
    }


if __name__ == "__main__":
    print(json.dumps(describe_accelerators()))
