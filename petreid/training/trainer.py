"""The training loop of every trainable method: epochs, validation, early stopping, checkpoints and shared prefixes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name

import torch

from petreid.evaluation.scoring import score_validation
from petreid.hashing import compute_hash
from petreid.runtime.device import enforce_determinism, seed_rng
from petreid.store.records import Epoch, TrialRecord
from petreid.training.checkpoint import TrainingState
from petreid.training.context import TrialContext
from petreid.training.feature_cache import describe_numerics
from petreid.training.job import Job
from petreid.training.method import Method, TrainableMethod
from petreid.training.prefix import compute_prefix_key
from petreid.training.step import StepRunner
from petreid.training.trial_data import get_split_indices


def make_method(context: TrialContext) -> Method:
    recipe = context.recipe
    with seed_rng(recipe.settings.seed, "method"):
        method: Method = (recipe.code.get("method") or resolve_name(recipe.method.method_class))(context)
    return method.to(context.device)


def create_training_state(method: TrainableMethod) -> TrainingState:
    optimizer = method.make_optimizer()
    for group in optimizer.param_groups:
        group["base_lr"] = group["lr"]
    scaler = torch.amp.GradScaler(method.context.device.type, enabled=method.settings.precision == "fp16")
    method.is_in_prefix = compute_prefix_key(method.recipe) is not None
    return TrainingState(method, optimizer, scaler)


def train_method(
    method: TrainableMethod,
    job: Job,
    record: TrialRecord,
    checkpoint_path: Path,
    on_checkpoint: Callable[[], None],
    on_epoch: Callable[[Epoch], None],
) -> bool:
    """Train, update `record`, and restore the best epoch's weights. Return False if the trial was pruned."""
    state, last_save_time = create_training_state(method), time.perf_counter()
    state.load_checkpoint(checkpoint_path)
    record.epochs, select = list(state.epochs), method.settings.train.select
    for epoch in run_epochs(state, _get_prefix_path(job, method.context)):
        record.epochs.append(epoch)
        record.hardware["step"] = str(method.compilation)
        candidates = [epoch] if select == "last" else record.epochs
        if max(candidate.get_score(select) or 0 for candidate in candidates) < job.prune_below.get(epoch.epoch, 0):
            return False
        if epoch.epoch == len(state.epochs) and time.perf_counter() - last_save_time >= job.checkpoint_seconds:
            state.save_checkpoint(checkpoint_path)
            on_checkpoint()
            last_save_time = time.perf_counter()
        on_epoch(epoch)
    method.restore_state(state.best_weights, checkpoint_path, tuned=state.is_best_tuned)
    record.best_epoch, record.before_unfreeze = state.best_epoch, not method.tuned
    return True


def run_epochs(state: TrainingState, prefix_path: Path | None = None) -> Iterator[Epoch]:
    """Run the remaining epochs, yielding after each. Without validation animals, the last epoch is the best.

    The frozen epochs are loaded from `prefix_path` if another trial has stored them, and stored there otherwise.
    """
    method, recipe, settings = state.method, state.method.recipe, state.method.settings.train
    if prefix_path and not state.epochs:
        yield from state.load_prefix(prefix_path)
    runner = StepRunner(state)
    while (epoch_index := len(state.epochs)) < recipe.epochs:
        if epoch_index - max(state.best_epoch, recipe.frozen_epochs) >= settings.patience:
            return
        if method.is_in_prefix and epoch_index == recipe.frozen_epochs:
            if prefix_path:
                state.save_prefix(prefix_path)
            method.end_prefix(state.optimizer)
        epoch = _run_epoch(state, runner, epoch_index)
        score = None if settings.select == "last" else epoch.get_score(settings.select)
        if score is None or all(score > (previous.get_score(settings.select) or 0) for previous in state.epochs):
            state.mark_best_epoch(epoch.epoch)
        state.epochs.append(epoch)
        yield epoch


def _run_epoch(state: TrainingState, runner: StepRunner, epoch_index: int) -> Epoch:
    method, table, start_time = state.method, state.method.context.table, time.perf_counter()
    for group in state.optimizer.param_groups:
        group["lr"] = group["base_lr"] * method.rate(epoch_index)
    batches = method.start_epoch(epoch_index)
    method.train()
    step_losses = defaultdict(list)
    with enforce_determinism(method.settings.train.deterministic):
        for batch in batches:
            for name, value in runner.run_step(batch).items():
                step_losses[name].append(value)
    mean_losses = {name: torch.stack(values).mean().item() for name, values in step_losses.items()}
    if not math.isfinite(mean_losses["total"]):
        raise FloatingPointError(f"the loss is {mean_losses['total']} in epoch {epoch_index + 1}")
    val_rows = get_split_indices(table, "val")
    scores = score_validation(method.embed_rows(val_rows), table.iloc[val_rows]).metrics if val_rows else {}
    return Epoch(
        epoch=epoch_index + 1,
        frozen=not method.tuned,
        lr=state.optimizer.param_groups[0]["lr"],
        losses=method.weigh_prefix_losses(mean_losses) if method.is_in_prefix else mean_losses,
        val_map=scores.get("val_map"),
        val_rank1=scores.get("val_rank1"),
        seconds=time.perf_counter() - start_time,
    )


def _get_prefix_path(job: Job, context: TrialContext) -> Path | None:
    """The key includes all that affects rounding, so that a branch equals a separate run on this worker."""
    if (prefix_key := compute_prefix_key(job.recipe)) is None:
        return None
    numerics = describe_numerics(job.recipe, context.device, convolutional=True)
    return context.cache.get_path("prefixes", f"{compute_hash(prefix_key, job.data_key, numerics)}.safetensors")
