"""The DVE loss, Eq. 4 of the dual-stream paper. Coordinates run from -1 to 1 across the image."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, normalize

from petreid.batches.transforms import compute_cell_centers
from petreid.config.sections import DveSettings
from petreid.runtime.device import to_device


def warp_images(images: Tensor, settings: DveSettings, seed: int) -> tuple[Tensor, Tensor]:
    """Return randomly warped images, and the (batch, 2, 3) affine matrices from original to warped coordinates."""
    rotation, zoom, shift_x, shift_y = np.random.default_rng(seed).uniform(-1, 1, (4, len(images)))
    angle, scale, max_shift = np.radians(settings.rotation) * rotation, 1 + settings.scale * zoom, 2 * settings.shift
    cos, sin, zero = scale * np.cos(angle), scale * np.sin(angle), np.zeros(len(images))
    rows = [[cos, -sin, max_shift * shift_x], [sin, cos, max_shift * shift_y], [zero, zero, zero + 1]]
    matrices = np.array(rows).transpose(2, 0, 1)
    with_inverses = np.stack([matrices, np.linalg.inv(matrices)])[..., :2, :].astype(np.float32)
    forward, inverse = to_device(with_inverses, images.device)
    grid = affine_grid(inverse, list(images.shape), align_corners=False)
    return grid_sample(images, grid, align_corners=False), forward


class DveLoss(nn.Module):
    """The descriptor head, and the squared distance between each patch's matched and true warped coordinates."""

    def __init__(self, channels: int, settings: DveSettings) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Linear(channels, settings.dim), nn.LayerNorm(settings.dim))
        self.settings = settings

    def forward(self, block: Tensor, warped_block: Tensor, matrices: Tensor) -> Tensor:
        """`block` and `warped_block` are (batch, channels, height, width), and `matrices` are from `warp_images`."""
        source, target = self._compute_descriptors(block), self._compute_descriptors(warped_block)
        if self.settings.exchange:
            auxiliary = source.roll(len(source) // 2, dims=0)  # An offset of half a PK batch gives another animal.
            source = normalize(self._match_descriptors(source, auxiliary) @ auxiliary, dim=-1)
        centers = [compute_cell_centers(size, block.device) for size in block.shape[-2:]]
        coordinates = torch.cartesian_prod(*centers).flip(1)
        expected = coordinates @ matrices[..., :2].mT + matrices[:, None, :, 2]
        errors = (self._match_descriptors(source, target) @ coordinates - expected).square().sum(-1)
        in_bounds = (expected.abs() <= 1).all(-1)
        return (errors * in_bounds).sum() / in_bounds.sum().clamp(min=1)

    def _compute_descriptors(self, block: Tensor) -> Tensor:
        return normalize(self.head(block.float().flatten(2).mT), dim=-1)

    def _match_descriptors(self, source: Tensor, target: Tensor) -> Tensor:
        return (source @ target.mT / self.settings.temperature).softmax(-1)
