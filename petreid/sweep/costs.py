"""Estimates a plan's FLOPs, duration, memory and disk space from its encoder specs, without building a model."""

import math
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from petreid.config.hardware import GB, Gpu, Machine
from petreid.config.recipe import Recipe
from petreid.hashing import compute_hash
from petreid.sweep.planner import PlannedTrial
from petreid.training.compilation import Compilation, plan_compilation
from petreid.training.memory import compute_dve_fraction

_FLOAT_BYTES = 4
_TRIAL_OVERHEAD_BYTES = 3e6
_WORKER_MEMORY_GB = 1.0
"""The host memory of a worker that has imported torch and holds no model."""
_PROMPT_FLOPS = 1.8e9
"""The forward and backward pass of one prompt through CLIP's text encoder."""
_STARTUP_SECONDS = 15
"""The time to import torch, start Ray and load weights."""
_CPU_UTILIZATION = 0.6
"""The fraction of a core's fp32 matrix multiplication rate that training reaches."""
_TRIAL_HOST_SECONDS, _EPOCH_HOST_SECONDS = 2, 0.05
"""The time in which a GPU waits for the host: to build, save and score a model, and to rank the validation photos."""
_LAUNCH_SECONDS = {False: 0.015, True: 0.003}
"""The host's time for one step, by whether it launches few kernels: it is frozen, or it replays a CUDA graph."""
_GPU_FP32_SLOWDOWN = 3
_INT8_SPEEDUP = 1.5
_BF16_SPEEDUP, _BF16_REFERENCE_DIM = 3.5, 768
"""The speedup of native CPU bf16 over fp32 for a ViT of this dimension. A quarter of the dimension halves it."""


@dataclass(frozen=True)
class PlanEstimate:
    """The cost of the pending trials, with an empty cache and no early stopping."""

    min_concurrency: int
    max_concurrency: int
    output_bytes: float
    cache_bytes: float
    seconds: float


class FeatureCost(NamedTuple):
    """The cost of the frozen features that a trial adds to the cache."""

    flops: np.ndarray
    """Per epoch and then for scoring, as in `estimate_trial_flops`."""
    size_bytes: float


def estimate_step_flops(recipe: Recipe, *, frozen: bool) -> float:
    """Count a backward pass as two forward passes. A frozen step runs the backbone only for DVE's two views."""
    dve_fraction = compute_dve_fraction(recipe)
    pass_count = 2 * dve_fraction if frozen else 3 * (1 + dve_fraction)
    return pass_count * recipe.settings.batch.p * recipe.settings.batch.k * recipe.encoders["backbone"].flops


def estimate_trial_flops(trial: PlannedTrial) -> list[float]:
    """Return the FLOPs of each epoch, assuming no early stopping, and then of scoring. Cached features are excluded."""
    recipe, data = trial.job.recipe, trial.data
    if not recipe.method.trains:
        return [0.0]
    step_count = recipe.settings.get_steps_per_epoch(data.train_count)
    inference_flops = _count_inference_views(recipe) * recipe.encoders["backbone"].flops
    prompt_flops = data.train_count * _PROMPT_FLOPS * recipe.has_prompts
    frozen_flops = step_count * estimate_step_flops(recipe, frozen=True) + prompt_flops
    unfrozen_flops = step_count * estimate_step_flops(recipe, frozen=False) + data.val_count * inference_flops
    epoch_flops = [frozen_flops if epoch < recipe.frozen_epochs else unfrozen_flops for epoch in range(recipe.epochs)]
    scored_count = data.val_count + data.test_count + _count_whitening_views(trial)
    return [*epoch_flops, scored_count * inference_flops * recipe.unfreezes]


def estimate_feature_costs(plan: Sequence[PlannedTrial]) -> list[FeatureCost]:
    """Return, for each trial in order, the cost of the frozen features that no earlier trial needs."""
    cached_counts: dict[str, int] = {}
    feature_costs = []
    for trial in plan:
        recipe, flops, size_bytes = trial.job.recipe, np.zeros(1), 0.0
        image_key = (recipe.framing, recipe.settings.shape, recipe.settings.precision)
        for name, spec in recipe.encoders.items():
            readout_shape, parts = recipe.get_readout_shape(name), recipe.get_parts_settings(name).model_dump()
            for purpose, view_counts in _count_frozen_views(trial, name).items():
                key = compute_hash(spec.key, parts, image_key, readout_shape, purpose)
                new_counts = np.maximum(0, view_counts - cached_counts.get(key, 0))
                cached_counts[key] = cached_counts.get(key, 0) + new_counts[-1]
                flops = flops + np.diff(new_counts, prepend=0) * float(spec.flops)
                size_bytes += new_counts[-1] * _FLOAT_BYTES * math.prod(readout_shape)
        feature_costs.append(FeatureCost(flops, size_bytes))
    return feature_costs


def plan_trial_compilation(trial: PlannedTrial, device_type: str) -> Compilation:
    step_count = trial.job.recipe.settings.get_steps_per_epoch(trial.data.train_count)
    return plan_compilation(trial.job.recipe, step_count, device_type)


def estimate_gpu_trial_seconds(trial: PlannedTrial, gpu: Gpu) -> tuple[float, float]:
    """Return the seconds in which `trial`, running alone without recomputation, uses `gpu` and leaves it idle."""
    recipe = trial.job.recipe
    flop_rate = gpu.flop_rate / (_GPU_FP32_SLOWDOWN if recipe.settings.precision == "fp32" else 1)
    *epoch_seconds, scoring_seconds = (flops / flop_rate for flops in estimate_trial_flops(trial))
    step_count = recipe.settings.get_steps_per_epoch(trial.data.train_count)
    is_captured = recipe.method.trains and plan_trial_compilation(trial, gpu.device_type).captures
    host_seconds = _TRIAL_HOST_SECONDS + sum(
        _EPOCH_HOST_SECONDS
        + max(0, step_count * _LAUNCH_SECONDS[is_captured or epoch < recipe.frozen_epochs] - seconds)
        for epoch, seconds in enumerate(epoch_seconds)
    )
    return sum(epoch_seconds) + scoring_seconds, host_seconds


def estimate_gpu_duration(plan: Sequence[PlannedTrial], gpu: Gpu, trial_seconds: float) -> float:
    """Return the wall time in seconds, given that of the trials with a warm cache."""
    return _STARTUP_SECONDS + trial_seconds + _sum_feature_flops(plan) / gpu.flop_rate


def estimate_cpu_duration(plan: Sequence[PlannedTrial], machine: Machine, machine_count: int) -> float:
    """Return the wall time in seconds. Concurrent trials divide a machine's rate, so only more machines reduce it."""
    trial_flops = [sum(estimate_trial_flops(trial)) for trial in plan]
    recipe = plan[trial_flops.index(max(trial_flops))].job.recipe
    flop_rate = _CPU_UTILIZATION * _measure_core_flop_rate() * machine.cpus
    if recipe.settings.precision == "bf16" and machine.cpu_bf16:
        flop_rate *= _BF16_SPEEDUP * math.sqrt(min(1, recipe.encoders["backbone"].width / _BF16_REFERENCE_DIM))
    if recipe.settings.precision == "int8":
        flop_rate *= _INT8_SPEEDUP
    flops = sum(trial_flops) + _sum_feature_flops(plan)
    return _STARTUP_SECONDS + flops / flop_rate / machine_count


def estimate_host_memory_gb(trial: PlannedTrial) -> float:
    """Return the peak memory of a trial that runs on the CPU."""
    recipe = trial.job.recipe
    backbone, batch = recipe.encoders["backbone"], recipe.settings.batch
    size_bytes: float = _FLOAT_BYTES * sum(spec.parameters for spec in recipe.encoders.values())
    if recipe.unfreezes:
        # The trainable copy, its gradients, Adam's two moments, the best epoch's weights, and a checkpoint's.
        size_bytes += 6 * _FLOAT_BYTES * backbone.parameters
        size_bytes += 1.25 * backbone.activation_bytes * batch.p * batch.k * (1 + compute_dve_fraction(recipe))
    whitening_values = _count_whitening_views(trial) * _count_inference_views(recipe) * _estimate_embedding_dim(recipe)
    size_bytes += 4 * _FLOAT_BYTES * whitening_values  # Fitting a whitening holds four copies of its features.
    return _WORKER_MEMORY_GB + size_bytes / GB


def estimate_output_bytes(plan: Sequence[PlannedTrial], concurrency: int) -> float:
    """Return the size of the models and embeddings, and of the checkpoints of `concurrency` running trials."""
    total_bytes = max_backbone_bytes = 0.0
    for trial in plan:
        recipe = trial.job.recipe
        embedding_dim = _estimate_embedding_dim(recipe)
        backbone_bytes = _FLOAT_BYTES * recipe.encoders["backbone"].parameters * recipe.unfreezes
        embedding_bytes = _FLOAT_BYTES * embedding_dim * (trial.data.val_count + trial.data.test_count)
        total_bytes += backbone_bytes + embedding_bytes + _TRIAL_OVERHEAD_BYTES
        if _count_whitening_views(trial):
            total_bytes += _FLOAT_BYTES * embedding_dim**2 / len(recipe.encoders)
        max_backbone_bytes = max(max_backbone_bytes, backbone_bytes)
    checkpoint_bytes = 4 * max_backbone_bytes  # The weights, Adam's two moments, and the best epoch's weights.
    return total_bytes + checkpoint_bytes * concurrency


def estimate_cache_bytes(plan: Sequence[PlannedTrial]) -> float:
    """Return the size of the images and features that `plan` adds to an empty cache."""
    photo_counts = {(trial.job.recipe.framing, trial.job.recipe.settings.shape): len(trial.table) for trial in plan}
    image_bytes = sum(3 * math.prod(shape) * photo_count for (_, shape), photo_count in photo_counts.items())
    return image_bytes + sum(cost.size_bytes for cost in estimate_feature_costs(plan))


def _sum_feature_flops(plan: Sequence[PlannedTrial]) -> float:
    return sum(float(cost.flops.sum()) for cost in estimate_feature_costs(plan))


def _count_frozen_views(trial: PlannedTrial, encoder_name: str) -> dict[str, np.ndarray]:
    """Return, by purpose, the cumulative number of views that need frozen features: per epoch, then at the end."""
    recipe, settings, data = trial.job.recipe, trial.job.recipe.settings, trial.data
    views_per_photo, epoch_count = _count_inference_views(recipe), recipe.epochs * recipe.method.trains
    scored = np.array([*[data.val_count] * epoch_count, data.val_count + data.test_count]) * views_per_photo
    if not recipe.method.trains:
        return {"scored": scored, "training": np.array([_count_whitening_views(trial) * views_per_photo])}
    if recipe.method.is_clip_based:
        return {"training": np.full(epoch_count + 1, data.train_count * recipe.has_prompts)}
    frozen_epoch_count = min(epoch_count, recipe.frozen_epochs) if encoder_name == "backbone" else epoch_count
    samples_per_epoch = settings.get_steps_per_epoch(data.train_count) * settings.batch.p * settings.batch.k
    sampled = samples_per_epoch * np.minimum(np.arange(epoch_count + 1) + 1, frozen_epoch_count)
    if settings.augment.views != "unlimited":
        sampled = np.minimum(sampled, data.train_count * settings.augment.views)
    return {"scored": scored, "training": sampled}


def _count_inference_views(recipe: Recipe) -> int:
    """Return the number of views per embedding: the image, and optionally its mirror image."""
    return 1 + recipe.settings.embed.mirror


def _count_whitening_views(trial: PlannedTrial) -> int:
    """Return the number of views that the trial fits a whitening on, or 0 if it has none."""
    return trial.data.train_count * int(trial.job.record.settings.get("whitening.views", 0))


def _estimate_embedding_dim(recipe: Recipe) -> int:
    if "neck.dim" in recipe.method.reads:
        return recipe.settings.neck.dim
    token_count = 2 * recipe.settings.join.runs if recipe.method.reads_all_blocks else 1
    return token_count * sum(spec.width for spec in recipe.encoders.values())


def _measure_core_flop_rate() -> float:
    """Return the FLOPs per second of fp32 matrix multiplication on one core."""
    size = 512
    matrix = np.ones((size, size), np.float32)
    with threadpool_limits(1):
        return 2 * size**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))
