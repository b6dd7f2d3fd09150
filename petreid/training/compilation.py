"""Decides whether a trial's step is compiled, and captured as a CUDA graph. This module does not import torch.

Compiled kernels round differently, so the decision depends on the trial alone, never on the rest of its study.
"""

import os
import shutil
from importlib.util import find_spec
from typing import NamedTuple

from petreid.config.recipe import Recipe
from petreid.config.registry import LOSSES

MIN_COMPILED_FLOPS = {"cuda": 5e14}
"""By device type, the FLOPs of a trial's unfrozen epochs from which compiling saves more time than it takes.

On a CPU, matrix multiplications are three quarters of a step, and compiled blocks are no faster.
"""


class Compilation(NamedTuple):
    compiles: bool
    """Whether the backbone's blocks run as compiled kernels."""
    captures: bool
    """Whether the forward and backward passes replay as one CUDA graph."""
    reason: str
    """Why either is off, or an empty string."""

    def __str__(self) -> str:
        mode = ("compiled" if self.compiles else "not compiled") + ", in a CUDA graph" * self.captures
        return f"{mode} ({self.reason})" if self.reason else mode


def plan_compilation(recipe: Recipe, step_count: int, device_type: str) -> Compilation:
    """Return what a trial with `step_count` steps per epoch does on a device of this type."""
    compile_obstacle = _find_compile_obstacle(recipe, step_count, device_type)
    capture_obstacle = _find_capture_obstacle(recipe) if device_type == "cuda" else ""
    reason = ", and ".join(filter(None, [compile_obstacle, capture_obstacle]))
    return Compilation(not compile_obstacle, device_type == "cuda" and not capture_obstacle, reason)


def _find_compile_obstacle(recipe: Recipe, step_count: int, device_type: str) -> str:
    if device_type not in MIN_COMPILED_FLOPS:
        return "compiling pays only with CUDA"
    backbone, batch = recipe.encoders["backbone"], recipe.settings.batch
    image_count = max(0, recipe.epochs - recipe.frozen_epochs) * step_count * batch.p * batch.k
    if 3 * backbone.flops * image_count < MIN_COMPILED_FLOPS[device_type]:
        return "compiling would take longer than it saves"
    if "backbone" in recipe.code or len(set(backbone.blocks)) != 1:
        return "only the blocks of a timm ViT share compiled code"
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        return "TORCH_COMPILE_DISABLE is set"
    if not find_spec("triton"):
        return "Triton is not installed"
    return "" if any(map(shutil.which, [os.environ.get("CC", ""), "gcc", "clang"])) else "Triton needs gcc or clang"


def _find_capture_obstacle(recipe: Recipe) -> str:
    if recipe.code:
        return "a CUDA graph would skip the plug-in's Python code"
    if "loss" in recipe.method.reads and LOSSES[recipe.settings.loss].needs_pairs:
        return f"loss={recipe.settings.loss} selects its pairs on the host"
    return ""
