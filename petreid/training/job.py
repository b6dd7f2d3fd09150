"""A worker's input: the trial to run, and its resource allocation. This module does not import torch."""

from pathlib import Path

from pydantic import BaseModel, Field

from petreid.config.recipe import Recipe
from petreid.store.cache import Cache
from petreid.store.records import TrialRecord

OUT_OF_MEMORY = "Out of GPU memory"
"""The prefix of a record's `error` that makes the scheduler retry the trial with more GPU memory."""


class ResourceAllocation(BaseModel, frozen=True):
    """The resources of one machine that a trial may use. They never change the recipe."""

    threads: int
    gpu: float = 0
    """The fraction of one GPU. At 0, the trial runs on the CPU."""
    gpu_gb: float = 0
    """The limit of torch's allocator on that GPU."""
    gpu_type: str = "cuda"
    """torch's device type of that GPU."""
    gpu_index: int = 0
    """Its index among the GPUs that the process sees."""
    recompute: float = Field(0, ge=0, le=1)
    """The fraction of the backbone's blocks whose activations are recomputed in the backward pass, to save memory."""

    @property
    def device(self) -> str:
        if not self.gpu:
            return "cpu"
        return f"{self.gpu_type}:{self.gpu_index}" if self.gpu_index else self.gpu_type


class Job(BaseModel, frozen=True):
    """The serializable description of one trial, which the driver sends to a worker."""

    record: TrialRecord
    """The trial's record before any work."""
    recipe: Recipe
    data_key: str
    """The hash of the data that can change this recipe's model. With the recipe, it determines the trial's id."""
    scoring: str
    """The hash of the photos and the metric version that it must be scored with."""
    output_directory: Path
    cache_directory: Path | None
    """``None`` selects each node's default."""
    cache_gb: float
    checkpoint_seconds: float
    prune_below: dict[int, float] = {}
    """By epoch, the threshold on the best validation score so far, below which the trial is pruned."""

    @property
    def trial(self) -> str:
        return self.record.trial

    @property
    def cache(self) -> Cache:
        return Cache.from_directory(self.cache_directory, self.cache_gb)

    def is_satisfied_by(self, record: TrialRecord | None) -> bool:
        return record is not None and record.status == "done" and record.model_kept and record.scoring == self.scoring
