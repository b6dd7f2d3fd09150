"""Frozen features: a pretrained encoder's readout of a view, computed once for all trials on the node."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import batched

import numpy as np
import timm
import torch
from torch import Tensor

from petreid.batches.transforms import View, ViewRenderer
from petreid.config.precision import supports_int8
from petreid.config.recipe import Recipe
from petreid.hashing import compute_hash
from petreid.models.backbones import get_frozen_encoder
from petreid.models.encoder import Encoder
from petreid.models.quantization import INT8_BATCH_SIZE, encode_separately
from petreid.runtime.device import to_device
from petreid.store.cache import Cache
from petreid.store.shards import ShardStore

VERSION = 2
"""Increment when a readout changes."""
BATCH_SIZES = defaultdict(lambda: 64, cpu=16)
"""By device type."""


@torch.no_grad()
def encode_views(
    encoder: Callable[[Tensor], Tensor], renderer: ViewRenderer, views: Sequence[View], *, pad: bool
) -> Tensor:
    """Return the readouts of `views`. `pad` fixes the batch size, so that rounding never depends on it."""
    batch_size, readouts = BATCH_SIZES[renderer.device.type], []
    for start in range(0, len(views), batch_size):
        images = renderer.render_views(views[start : start + batch_size])
        padding = images.new_zeros((batch_size - len(images)) * pad, *images.shape[1:])
        readouts.append(encoder(torch.cat([images, padding]))[: len(images)])
    return torch.cat(readouts)


def describe_numerics(recipe: Recipe, device: torch.device, *, convolutional: bool) -> tuple[str | int, ...]:
    """Return whatever affects rounding, for a cache key. Without it, a result would depend on who filled the cache."""
    precision, thread_count = recipe.settings.precision, 0
    if device.type == "cpu":
        kernels = torch.backends.cpu.get_cpu_capability()
        if precision != "int8" and (precision != "fp32" or convolutional):
            thread_count = torch.get_num_threads()
    else:  # Not every accelerator's module names its devices.
        kernels = getattr(torch.get_device_module(device), "get_device_name", lambda _: device.type)(device)
    return precision, kernels, thread_count, torch.__version__, timm.__version__


class FeatureCache:
    """One frozen encoder's readouts. Its weights are loaded only on a cache miss."""

    def __init__(self, recipe: Recipe, encoder_name: str, renderer: ViewRenderer, cache: Cache) -> None:
        self._recipe, self._encoder_name, self._renderer, self._cache = recipe, encoder_name, renderer, cache
        spec = recipe.encoders[encoder_name]
        numerics = describe_numerics(recipe, renderer.device, convolutional=spec.convolutional)
        parts = recipe.get_parts_settings(encoder_name).model_dump()
        readout_kind = ["every block"] if recipe.method.reads_all_blocks else []
        key = compute_hash(VERSION, renderer.key, spec.key, parts, numerics, *readout_kind)
        self._shards = ShardStore(cache, "features", key, recipe.get_readout_shape(encoder_name), np.float32)

    @cached_property
    def encoder(self) -> Encoder:
        return get_frozen_encoder(self._recipe, self._encoder_name, self._cache, self._renderer.device)

    def release_encoder(self) -> None:
        """Free the encoder's device memory. The process keeps its host copy, from which a cache miss restores it."""
        if self.__dict__.pop("encoder", None) is not None and self._renderer.device.type != "cpu":
            torch.get_device_module(self._renderer.device).empty_cache()

    def store_missing(self, views: Sequence[View]) -> None:
        self._shards.store_missing(self._renderer.get_view_keys(views), partial(self._compute_features, views))

    def fetch_features(self, views: Sequence[View]) -> Tensor:
        rows = self._shards.fetch_rows(self._renderer.get_view_keys(views), partial(self._compute_features, views))
        return to_device(rows, self._renderer.device)

    def warm_up(self) -> None:
        """Run the encoder on one batch, cached or not, so that its memory is counted."""
        self._compute_features([View(0)], [0])

    def _compute_features(self, views: Sequence[View], indices: list[int]) -> np.ndarray:
        selected = [views[index] for index in indices]
        if self._recipe.settings.precision == "int8" and supports_int8(self._renderer.device.type):
            batches = map(self._renderer.render_views, batched(selected, INT8_BATCH_SIZE))
            return torch.cat([encode_separately(self.encoder, images) for images in batches]).numpy()
        return encode_views(self.encoder, self._renderer, selected, pad=True).cpu().numpy()
