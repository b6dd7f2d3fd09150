"""Batch sampling. A batch is a pure function of the seed, the epoch and the step."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from petreid.batches.transforms import View
from petreid.config.settings import Settings
from petreid.hashing import derive_seed


@dataclass(frozen=True)
class Batch:
    views: list[View]
    labels: NDArray[np.int64]
    seed: int
    """Every other random operation in this step derives its seed from this one."""


class PKSampler:
    """Samples P animals, and K photos of each. The photos of an animal with fewer than K are repeated.

    Each sample of a photo uses its next view number. So a trial repeats no view until `augment.views` are exhausted,
    and yet all seeds use the same views and share their cached features.
    """

    def __init__(self, rows_by_label: list[NDArray[np.int64]], settings: Settings) -> None:
        self._rows_by_label, self._settings = rows_by_label, settings
        self._step_count = settings.get_steps_per_epoch(photo_count=sum(map(len, rows_by_label)))
        self._reset_state()

    def sample_epoch(self, epoch: int) -> list[Batch]:
        """Return the batches of `epoch`, counted from 0. Earlier epochs are replayed to advance the view numbers."""
        if epoch < self._next_epoch:
            self._reset_state()
        while self._next_epoch <= epoch:
            seeds = [derive_seed(self._settings.seed, self._next_epoch, step) for step in range(self._step_count)]
            batches = [self._sample_batch(seed) for seed in seeds]
            self._next_epoch += 1
        return batches

    def _reset_state(self) -> None:
        """Rewind to epoch 0. Every second photo starts one view ahead, so that half of any epoch is flipped."""
        self._next_epoch = 0
        self._view_counts = Counter(np.concatenate(self._rows_by_label)[::2].tolist())

    def _sample_batch(self, seed: int) -> Batch:
        batch, max_views = self._settings.batch, self._settings.augment.views
        rng = np.random.default_rng(derive_seed(seed, "batch"))
        labels = rng.choice(len(self._rows_by_label), batch.p, replace=False)
        views = []
        for label in labels:
            for row in np.resize(rng.permutation(self._rows_by_label[label]), batch.k).tolist():
                self._view_counts[row] += 1
                view_count = self._view_counts[row]
                views.append(View(row, view_count if max_views == "unlimited" else view_count % max_views))
        return Batch(views, labels.repeat(batch.k), seed)


def make_shuffled_batches(rows: list[int], labels: NDArray[np.int64], max_size: int, seed: int) -> list[Batch]:
    """Return every photo once, unaugmented, in batches of nearly equal size up to `max_size`."""
    order = np.random.default_rng(seed).permutation(len(rows))
    return [
        Batch([View(rows[index]) for index in indices], labels[indices], derive_seed(seed, step))
        for step, indices in enumerate(np.array_split(order, -(-len(rows) // max_size)))
    ]
