"""Augmentation. A view is a pure function of a photo's content and a view number.

Every transform is element-wise across the batch, so no image depends on the rest of its batch, even by rounding.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from petreid.batches.image_cache import ImageCache
from petreid.config.sections import AugmentSettings
from petreid.hashing import compute_hash
from petreid.runtime.device import to_device

VERSION = 1
"""Increment when a view number gives a different image."""
PLAIN, MIRRORED = 0, -1
"""The view numbers of the unaugmented image and of its horizontal flip. Views from 1 up are augmented."""
RANDOM_VALUE_COUNT = 15
"""The number of values in [-1, 1) that augment one image, after its flip flag."""
ERASED_AREA_RANGE = (0.02, 1 / 3)
MAX_ERASED_ASPECT = 3.3


class View(NamedTuple):
    row: int
    number: int = PLAIN


class ViewRenderer:
    """Renders batches of views on the trial's device, as RGB in [0, 1]."""

    def __init__(self, image_cache: ImageCache, augment: AugmentSettings, device: torch.device) -> None:
        self.key = compute_hash(VERSION, image_cache.key)
        self._image_cache, self._augment, self.device = image_cache, augment, device
        self._augment_key = compute_hash(augment.model_dump(exclude={"views"}))

    def get_view_keys(self, views: Sequence[View]) -> list[bytes]:
        """Return cache keys. Those of `PLAIN` and `MIRRORED` ignore the augmentation, so all methods share them."""
        suffixes = [
            {PLAIN: "", MIRRORED: "mirrored"}.get(number, f"{number}{self._augment_key}") for _, number in views
        ]
        return [
            hashlib.blake2b(self._image_cache.row_keys[view.row] + suffix.encode(), digest_size=16).digest()
            for view, suffix in zip(views, suffixes, strict=True)
        ]

    def cache_images(self, views: Sequence[View]) -> None:
        self._image_cache.store_missing([view.row for view in views])

    def render_views(self, views: Sequence[View]) -> Tensor:
        pixels = self._image_cache.fetch_images([view.row for view in views])
        numbers = np.array([view.number for view in views])
        pixels[numbers == MIRRORED] = pixels[numbers == MIRRORED, ..., ::-1]
        images = to_device(pixels, self.device).float().div_(255)
        is_augmented = numbers > PLAIN
        if not is_augmented.any():
            return images
        random_values = to_device(np.stack([self._derive_random_values(view) for view in views]), self.device)
        augmented = augment_images(images, random_values, self._augment)
        if is_augmented.all():
            return augmented
        return torch.where(to_device(is_augmented, self.device)[:, None, None, None], augmented, images)

    def _derive_random_values(self, view: View) -> np.ndarray:
        """Return a view's flip flag and random values. Odd views are flipped, so that a few views are balanced."""
        name = f"{self._image_cache.digests[view.row]}/{view.number}"
        random_bytes = hashlib.blake2b(name.encode(), digest_size=2 * RANDOM_VALUE_COUNT).digest()
        return np.array([view.number % 2, *np.frombuffer(random_bytes, "<i2") / 2**15], np.float32)


def augment_images(images: Tensor, random_values: Tensor, augment: AugmentSettings) -> Tensor:
    """Apply the geometric transforms, color jitter and random erasing, with one row of `random_values` per image."""
    geometry_values, color_values, erase_values = random_values.T[..., None, None, None].split([7, 3, 6])
    images = _transform_geometry(images, geometry_values, augment)
    if augment.jitter:
        images = _jitter_colors(images, 1 + augment.jitter * color_values)
    return _erase_boxes(images, (erase_values + 1) / 2, augment.erase) if augment.erase else images


def compute_cell_centers(cell_count: int, device: torch.device) -> Tensor:
    """Return the centers of `cell_count` equal cells along [-1, 1]."""
    return (2 * torch.arange(cell_count, device=device) + 1) / cell_count - 1


def _compute_pixel_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    height, width = images.shape[-2:]
    return compute_cell_centers(width, images.device), compute_cell_centers(height, images.device)[:, None]


def _transform_geometry(images: Tensor, random_values: Tensor, augment: AugmentSettings) -> Tensor:
    """Flip, crop, and translate by whole pixels with zero fill, which is equivalent to padding and cropping."""
    flipped, crop_x, crop_y, offset_x, offset_y, shift_x, shift_y = random_values
    width, height = 1 - augment.crop * crop_x.abs(), 1 - augment.crop * crop_y.abs()
    x, y = _compute_pixel_coordinates(images)
    x = x + (shift_x * (augment.pad + 0.499)).round() * 2 / len(x)
    y = y + (shift_y * (augment.pad + 0.499)).round() * 2 / len(y)
    source_x = x * width * (1 - 2 * flipped * augment.flip) + offset_x * (1 - width)
    source_y = y * height + offset_y * (1 - height)
    grid = torch.stack(torch.broadcast_tensors(source_x, source_y), dim=-1)[:, 0]
    resampled = grid_sample(images, grid, padding_mode="border", align_corners=False)
    return resampled.mul_((x.abs() < 1) & (y.abs() < 1)) if augment.pad else resampled


def _jitter_colors(images: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors
    red, green, blue = images.split(1, dim=1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    offset = (luma * ((1 - saturation) * contrast) + (1 - contrast) / 2) * brightness
    return images.mul_(saturation * contrast * brightness).add_(offset).clamp_(0, 1)


def _erase_boxes(images: Tensor, random_values: Tensor, probability: float) -> Tensor:
    """Replace one box of each image by noise, with `probability`. These `random_values` are in [0, 1)."""
    apply_value, area_value, aspect_value, offset_x, offset_y, noise_offset = random_values
    x, y = _compute_pixel_coordinates(images)
    area = ERASED_AREA_RANGE[0] + area_value * (ERASED_AREA_RANGE[1] - ERASED_AREA_RANGE[0])
    elongation = 1 + (2 * aspect_value - 1).abs() * (MAX_ERASED_ASPECT - 1)
    aspect = torch.where(aspect_value < 0.5, 1 / elongation, elongation)
    width = (area * len(y) / len(x) / aspect).sqrt().clamp(min=area, max=torch.ones_like(area))
    height = area / width
    center_x, center_y = (2 * offset_x - 1) * (1 - width), (2 * offset_y - 1) * (1 - height)
    is_inside = ((x - center_x).abs() < width) & ((y - center_y).abs() < height)
    size = images[0].numel()
    noise = _generate_noise(2 * size, images.device).unfold(0, size, 1)[(noise_offset.flatten() * size).long()]
    return torch.where(is_inside & (apply_value < probability), noise.view(images.shape), images)


@lru_cache(maxsize=1)
def _generate_noise(size: int, device: torch.device) -> Tensor:
    return torch.normal(0.5, 0.5, (size,), generator=torch.Generator().manual_seed(0)).clamp(0, 1).to(device)
