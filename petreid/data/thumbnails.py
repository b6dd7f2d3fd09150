"""Compare images by their thumbnails: search for candidate pairs by perceptual hash, and measure their differences.

Every function is invariant to the eight orientations that quarter turns and mirroring produce.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Indices = NDArray[np.intp]

_SIZE = 16
_COLOR_SIZE = 2
_GRAY_BYTES, _COLOR_BYTES = _SIZE**2, 3 * _COLOR_SIZE**2
_HASH_SIZE = 8
_HASH_ROTATION_STEP = 4
_BATCH_SIZE = 256
_PEAK_TO_QUARTILE_RATIO = 4
_MIN_GRADIENT = 1.0
"""In gray levels per pixel. A flatter thumbnail has too little structure to identify its image."""

_ANGULAR_FREQUENCIES = np.pi * np.arange(_SIZE)[:, None] / _SIZE
_PHASES = _ANGULAR_FREQUENCIES * (np.arange(_SIZE) + 0.5)
_DCT = np.cos(_PHASES).astype(np.float32)
_DERIVATIVE = (-2 / _SIZE * (_ANGULAR_FREQUENCIES * np.sin(_PHASES)).T @ _DCT).astype(np.float32)
"""The matrix that differentiates the cosine series through a row of pixels."""
_AFFINE_BASIS = np.stack([np.ones((_SIZE, _SIZE)), *np.indices((_SIZE, _SIZE)) / _SIZE - 0.5]).astype(np.float32)


class Differences(NamedTuple):
    """The differences of pairs of thumbnails, with one element per pair.

    The first three compare gray levels at equal brightness and contrast. Their unit is the pair's root mean square
    gradient, and they are infinite for a flat image.
    """

    max_unaligned: NDArray[np.float32]
    rms_aligned: NDArray[np.float32]
    """The residual after the best small affine transform, which removes camera shake and a slightly different crop."""
    local_excess: NDArray[np.float32]
    """The part of the largest residual that noise and motion elsewhere do not explain. It is positive if only a small
    region differs, such as an animal in front of a fixed camera."""
    color: NDArray[np.float32]
    """The maximum over the quadrants and RGB channels, from 0 to 255."""
    chroma: NDArray[np.float32]
    """`color` at equal brightness. It is 0 if either image is grayscale."""


def encode_thumbnail(image: Image.Image) -> bytes:
    """Return the 16 × 16 gray levels of an RGB image, followed by the mean color of each quadrant."""
    if max(image.size) < _SIZE or not min(image.size):  # With so few pixels, unrelated images would match by chance.
        return bytes(_GRAY_BYTES + _COLOR_BYTES)
    thumbnail = image.resize((_SIZE, _SIZE), Image.Resampling.BILINEAR, reducing_gap=16)
    return thumbnail.convert("L").tobytes() + thumbnail.reduce(_SIZE // _COLOR_SIZE).tobytes()


class ThumbnailIndex:
    """The results of `encode_thumbnail` for a sequence of images. Methods refer to images by their indices."""

    def __init__(self, thumbnails: Iterable[bytes]) -> None:
        values = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, _GRAY_BYTES + _COLOR_BYTES)
        self._gray = values[:, :_GRAY_BYTES].reshape(-1, _SIZE, _SIZE)
        self.colors = values[:, _GRAY_BYTES:].reshape(-1, _COLOR_SIZE, _COLOR_SIZE, 3)
        self.hashes = np.concatenate([_compute_hashes(self._gray[batch]) for batch in _list_batches(len(values))])

    def find_candidates(self, indices: Indices, partitions: Indices, window: int, max_bits: int) -> Indices:
        """Return the pairs of `indices` with equal `partitions` whose hashes differ in at most `max_bits`.

        The search is approximate and takes O(n log n) time (Manku et al., WWW 2007): for each of 16 bit rotations,
        the hashes are sorted and compared with the next `window`. One partition's result depends on no other.
        """
        hashes, pair_codes = self.hashes[indices].T.copy(), []
        partition_bits = np.uint64(int(partitions.max(initial=0)).bit_length())
        prefixes = partitions.astype(np.uint64) << (64 - partition_bits)
        for shift in range(0, 64, _HASH_ROTATION_STEP):
            keys = ((hashes << shift) | (hashes >> (64 - shift))).min(axis=0)  # The minimum over the orientations.
            order = np.argsort(prefixes | keys >> partition_bits, kind="stable")
            keys, sorted_partitions, sorted_indices = keys[order], partitions[order], indices[order]
            for offset in range(1, window + 1):
                is_close = np.bitwise_count(keys[:-offset] ^ keys[offset:]) <= max_bits
                starts = np.flatnonzero(is_close & (sorted_partitions[:-offset] == sorted_partitions[offset:]))
                first, second = sorted_indices[starts], sorted_indices[starts + offset]
                pair_codes.append(np.minimum(first, second) * len(self.hashes) + np.maximum(first, second))
        codes = np.sort(np.concatenate(pair_codes))
        distinct_codes = codes[np.diff(codes, prepend=-1) > 0]  # `np.unique` hashes, which is several times slower.
        return np.stack(np.divmod(distinct_codes, len(self.hashes)), axis=1)

    def count_differing_bits(self, pairs: Indices) -> NDArray[np.uint8]:
        """Return the Hamming distance of the hashes of each pair, with one column per orientation of the second."""
        distances: NDArray[np.uint8] = np.bitwise_count(self.hashes[pairs[:, 0], :1] ^ self.hashes[pairs[:, 1]])
        return distances

    def measure_differences(self, pairs: Indices) -> Differences:
        batches = [self._measure_batch(pairs[batch]) for batch in _list_batches(len(pairs))]
        return Differences(*map(np.concatenate, zip(*batches, strict=True)))

    def _measure_batch(self, pairs: Indices) -> Differences:
        first, second = pairs.T
        orientations = self.count_differing_bits(pairs).argmin(axis=1)
        first_colors = self.colors[first].astype(np.float32)
        second_colors = _apply_orientations(self.colors[second], orientations).astype(np.float32)
        first_chroma, second_chroma = (rgb - rgb.mean(axis=3, keepdims=True) for rgb in (first_colors, second_colors))
        has_color = np.minimum(_compute_max(first_chroma), _compute_max(second_chroma)) > 1
        return Differences(
            *_compare_gray(self._gray[first], _apply_orientations(self._gray[second], orientations)),
            color=_compute_max(first_colors - second_colors),
            chroma=_compute_max(first_chroma - second_chroma) * has_color,
        )


def _list_batches(count: int) -> list[slice]:
    """Return at least one slice, so that an empty input gives empty results."""
    return [slice(start, start + _BATCH_SIZE) for start in range(0, max(1, count), _BATCH_SIZE)]


def _compute_hashes(gray: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Return the signs of the 8 × 8 lowest DCT coefficients as one integer, for each orientation of each image."""
    basis = _DCT[:_HASH_SIZE]
    signs = basis @ gray.astype(np.float32) @ basis.T > 0
    row_is_odd, column_is_odd = np.indices((_HASH_SIZE, _HASH_SIZE)) % 2 == 1
    # Mirroring an image negates its coefficients of odd frequency.
    mirror_masks = np.stack([np.zeros_like(row_is_odd), row_is_odd, column_is_odd, row_is_odd ^ column_is_odd])
    oriented = np.stack([signs, signs.mT], axis=1)[:, :, None] ^ mirror_masks
    return np.packbits(oriented.ravel()).view("<u8").reshape(-1, 8)


def _apply_orientations(images: NDArray[np.uint8], orientations: Indices) -> NDArray[np.uint8]:
    """Transform `images` in place, and return them. Orientations are numbered as in `_compute_hashes`."""
    is_transposed, is_flipped, is_mirrored = (orientations & bit > 0 for bit in (4, 1, 2))
    images[is_transposed] = images[is_transposed].swapaxes(1, 2)
    images[is_flipped] = images[is_flipped, ::-1]
    images[is_mirrored] = images[is_mirrored, :, ::-1]
    return images


def _compare_gray(
    first: NDArray[np.uint8], second: NDArray[np.uint8]
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
    """Return the first three fields of `Differences`. The alignment is one Lucas-Kanade step."""
    images = np.stack([first, second]).astype(np.float32)
    images -= images.mean(axis=(2, 3), keepdims=True)
    contrasts = np.sqrt(np.square(images).mean(axis=(2, 3)))
    images /= np.maximum(contrasts, 1e-3)[..., None, None]
    mean_images, differences = images.mean(axis=0), (images[0] - images[1]).reshape(-1, _GRAY_BYTES, 1)
    gradients = np.stack([_DERIVATIVE @ mean_images, mean_images @ _DERIVATIVE.T], axis=1)
    jacobians = (gradients[:, :, None] * _AFFINE_BASIS).reshape(-1, 6, _GRAY_BYTES)
    hessians = jacobians @ jacobians.mT
    transforms = np.linalg.solve(hessians + 0.1 * np.eye(6, dtype=np.float32), jacobians @ differences)
    residuals = differences - jacobians.mT @ transforms

    rms_gradients = np.sqrt((hessians[:, 0, 0] + hessians[:, 3, 3]) / _GRAY_BYTES)
    is_flat = rms_gradients * contrasts.min(axis=0) < _MIN_GRADIENT
    upper_quartiles = np.sort(np.abs(differences[..., 0]))[:, 3 * _GRAY_BYTES // 4]
    peaks = _compute_max(residuals) - _PEAK_TO_QUARTILE_RATIO * upper_quartiles
    measures = np.stack([_compute_max(differences), residuals.std(axis=(1, 2)), peaks])
    max_unaligned, rms_aligned, local_excess = np.where(is_flat, np.inf, measures / np.maximum(rms_gradients, 1e-3))
    return max_unaligned, rms_aligned, local_excess


def _compute_max(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the maximum absolute value of each element of the first axis."""
    maxima: NDArray[np.float32] = np.abs(values).max(axis=tuple(range(1, values.ndim)))
    return maxima
