"""The training state between two epochs, and its file: a checkpoint to resume from, or a prefix to branch from."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from petreid.errors import InputError
from petreid.models.serialization import (
    extract_submodule_state,
    raise_on_key_mismatch,
    validate_state_dict,
    write_tensors,
)
from petreid.store.records import Epoch
from petreid.training.method import TrainableMethod

_PREFIXES = ("method.", "best.", "optimizer.")
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class TrainingState:
    method: TrainableMethod
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    """Counted from 1."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    prefix_seconds: float = 0.0
    """The time that the finished prefix took, without filling caches."""

    @property
    def is_best_tuned(self) -> bool:
        """Whether the best epoch came after the unfreeze, so that `best_weights` includes the backbone."""
        return self.best_epoch > self.method.recipe.frozen_epochs

    def mark_best_epoch(self, epoch: int) -> None:
        """Copy the current weights to the host. From a GPU, the copy reuses pinned buffers and does not block."""
        weights, is_cuda = self.method.select_state(tuned=self.method.tuned), self.method.context.device.type == "cuda"
        for key, tensor in weights.items():
            if key not in self.best_weights:
                self.best_weights[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=is_cuda)
            self.best_weights[key].copy_(tensor, non_blocking=is_cuda)
        self.best_epoch = epoch

    def save_checkpoint(self, path: Path) -> None:
        self._write_file(path)

    def load_checkpoint(self, path: Path) -> None:
        """Resume from `path`. If it is missing or truncated, training restarts, which gives the same result."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                progress = json.loads(file.metadata()["progress"])
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except (FileNotFoundError, safetensors.SafetensorError):
            return
        method_state, self.best_weights, optimizer_state = (extract_submodule_state(tensors, p) for p in _PREFIXES)
        self.epochs, self.best_epoch = [Epoch(**epoch) for epoch in progress["epochs"]], progress["best_epoch"]
        self.scaler.load_state_dict(progress["scaler"])
        self.method.is_in_prefix = progress.get("is_in_prefix", False)
        self.prefix_seconds = progress.get("prefix_seconds", 0.0)
        tuned = len(self.epochs) > self.method.recipe.frozen_epochs
        try:
            raise_on_key_mismatch([], [key for key in tensors if not key.startswith(_PREFIXES)], path)
            self.method.restore_state(method_state, path, tuned=tuned, for_training=True)
            validate_state_dict(self.best_weights, self.method.select_state(tuned=self.is_best_tuned), path)
            self._load_optimizer_state(optimizer_state, path)
        except InputError as error:
            raise InputError(f"{error} Delete that file to train the trial from its first epoch.") from None

    def save_prefix(self, path: Path) -> None:
        """Store the state after the frozen epochs in the cache, unless it is there already or does not fit."""
        context = self.method.context
        weights = self.method.select_state(tuned=False, for_training=True)
        size_bytes = 4 * sum(tensor.nbytes for tensor in weights.values())  # With two moments and the best epoch's.
        if not path.exists() and size_bytes <= context.cache.get_free_bytes():
            self.prefix_seconds = max(0, sum(epoch.seconds for epoch in self.epochs) - context.cache_seconds)
            self._write_file(path)

    def load_prefix(self, path: Path) -> list[Epoch]:
        """Branch from another trial's frozen epochs, and return them. Return none if `path` is missing or truncated."""
        if not path.exists():
            return []
        self.load_checkpoint(path)
        if not self.epochs:
            path.unlink(missing_ok=True)
        for epoch in self.epochs:
            epoch.losses = self.method.weigh_prefix_losses(epoch.losses)
        self.method.context.inherited_seconds = self.prefix_seconds
        return list(self.epochs)

    def _write_file(self, path: Path) -> None:
        # This blocking copy also waits for that of `mark_best_epoch`.
        tensors = {f"method.{key}": tensor for key, tensor in self.method.copy_state_dict(for_training=True).items()}
        tensors |= {f"best.{key}": tensor for key, tensor in self.best_weights.items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        epochs = [epoch.model_dump() for epoch in self.epochs]
        progress = {"epochs": epochs, "best_epoch": self.best_epoch, "scaler": self.scaler.state_dict()}
        progress |= {"is_in_prefix": self.method.is_in_prefix, "prefix_seconds": self.prefix_seconds}
        write_tensors(path, tensors, {"progress": json.dumps(progress)})

    def _load_optimizer_state(self, tensors: dict[str, Tensor], path: Path) -> None:
        """Keys are `PARAMETER_INDEX.NAME`, so a changed parameter order shows as a shape mismatch."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            index, name = key.split(".")
            state[int(index)][name] = tensor
        unexpected = [
            f"optimizer.{index}.{name}"
            for index, entries in state.items()
            for name, tensor in entries.items()
            if index >= len(parameters) or (name in _ADAM_MOMENTS and tensor.shape != parameters[index].shape)
        ]
        raise_on_key_mismatch([], unexpected, path)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
