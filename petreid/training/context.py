"""A trial's inputs: its recipe, its photos, and the caches of their images and frozen features."""

import time
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import psutil
import torch
from torch import Tensor

from petreid.batches.image_cache import ImageCache
from petreid.batches.transforms import View, ViewRenderer
from petreid.config.hardware import GB
from petreid.config.recipe import Recipe
from petreid.cropping.cropper import Cropper
from petreid.store.cache import Cache
from petreid.training.feature_cache import FeatureCache
from petreid.training.job import ResourceAllocation
from petreid.training.trial_data import group_training_rows


class TrialContext:
    """The argument of a method's constructor: one trial's recipe, photos, device and caches.

    Attributes:
        recipe: The resolved settings, in `recipe.settings`, and the encoder specs.
        table: The split table, with one row per photo.
        device: The device that the trial runs on.
        class_count: The number of training animals. Labels range from 0 to ``class_count - 1``.
        rows_by_label: The row indices in `table` of each training animal's photos.

    Example:
        >>> class WithClassifier(FineTuning):
        ...     def __init__(self, context):
        ...         super().__init__(context)
        ...         self.classifier = torch.nn.Linear(self.embedding_dim, context.class_count)
    """

    def __init__(self, recipe: Recipe, table: pd.DataFrame, cache: Cache, resources: ResourceAllocation) -> None:
        settings = recipe.settings
        self.recipe, self.table, self.cache, self.resources = recipe, table, cache, resources
        self.device = torch.device(resources.device)
        self.rows_by_label = group_training_rows(table, settings.train)
        self.class_count = len(self.rows_by_label)
        self.training_rows = [int(row) for rows in self.rows_by_label for row in rows]
        self.training_labels = np.arange(self.class_count).repeat([len(rows) for rows in self.rows_by_label])
        image_cache = ImageCache(table, Cropper.from_recipe(recipe, cache), settings.shape, cache, resources.threads)
        self.renderer = ViewRenderer(image_cache, settings.augment, self.device)
        self.feature_caches = {name: FeatureCache(recipe, name, self.renderer, cache) for name in recipe.encoders}
        self.cache_seconds = 0.0
        self.inherited_seconds = 0.0
        """The time that another trial spent training this trial's prefix."""
        self._peak_rss = 0

    def fill_caches(self, views: Sequence[View], encoder_names: Iterable[str]) -> None:
        """Store the missing images and frozen features of `views`, ahead of their use."""
        start_time = time.perf_counter()
        self.renderer.cache_images(views)
        for name in encoder_names:
            self.feature_caches[name].store_missing(views)
        self.cache_seconds += time.perf_counter() - start_time

    def release_encoders(self) -> None:
        """Free the device memory of the frozen encoders, until the next cache miss."""
        for feature_cache in self.feature_caches.values():
            feature_cache.release_encoder()

    def fetch_features(self, views: Sequence[View], encoder_names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.feature_caches[name].fetch_features(views) for name in encoder_names}

    def sample_host_memory(self) -> None:
        """Update the peak of a trial in host memory. With CUDA, the allocator tracks the peak."""
        if self.device.type != "cuda":
            self._peak_rss = max(self._peak_rss, psutil.Process().memory_info().rss)

    def measure_peak_memory_gb(self) -> float:
        """Return the peak reserved GPU memory or, on a CPU, the largest sampled resident set size."""
        self.sample_host_memory()
        return (torch.cuda.max_memory_reserved() if self.device.type == "cuda" else self._peak_rss) / GB
