"""Detects low resolution and motion blur in a query image, the two defects that lose the most matches.

Both show in the power spectrum. Low resolution removes high frequencies in all directions, and motion blur in one.
"""

from enum import StrEnum

import numpy as np
from PIL import Image

from petreid.evaluation.similarity import Floats

ANALYSIS_SIZE = 128
"""Images are resized to this side length for analysis. Pass them at least this large, if the photo is."""

_MIN_SIDE = 64
"""An image with fewer pixels than a square of this side is too small."""
_MAX_ROLLOFF_DB = 21.6
"""The maximum drop in power from the low band to the high band. 2% of clean training photos exceed it."""
_MAX_ANISOTROPY_DB = 14.8
"""The maximum difference in power between two directions of the blur band. 2% of clean training photos exceed it."""
_DIRECTION_COUNT = 12

# Frequency bands, in cycles per image.
_LOW_BAND = (10, 20)
_HIGH_BAND = (30, 42)
_BLUR_BAND = (14, 36)

_WINDOW = np.outer(np.hanning(ANALYSIS_SIZE), np.hanning(ANALYSIS_SIZE))
_FREQUENCIES_X, _FREQUENCIES_Y = np.meshgrid(
    np.fft.rfftfreq(ANALYSIS_SIZE, 1 / ANALYSIS_SIZE), np.fft.fftfreq(ANALYSIS_SIZE, 1 / ANALYSIS_SIZE)
)
_RADIAL_FREQUENCIES = np.hypot(_FREQUENCIES_X, _FREQUENCIES_Y)
_ANGLES = np.arctan2(_FREQUENCIES_Y, _FREQUENCIES_X)
_DIRECTION_BINS = np.round(_ANGLES / np.pi * _DIRECTION_COUNT).astype(int) % _DIRECTION_COUNT


class QualityIssue(StrEnum):
    """A defect of a query image. Each value completes a sentence after "because"."""

    TOO_SMALL = f"its resolution is too low: the animal has fewer than {_MIN_SIDE} × {_MIN_SIDE} pixels"
    NO_DETAIL = "its resolution is too low: it has no fine detail, as if enlarged or out of focus"
    MOTION_BLUR = "it seems to have motion blur"

    @property
    def rejects(self) -> bool:
        """Whether the issue excludes the photo from a search. Otherwise it only causes a warning."""
        return self is not QualityIssue.MOTION_BLUR


def detect_quality_issue(image: Image.Image) -> QualityIssue | None:
    """Return the most severe defect of `image`, which must already be cropped as the model's input is."""
    if image.width * image.height < _MIN_SIDE**2:
        return QualityIssue.TOO_SMALL
    gray = np.asarray(image.convert("L").resize((ANALYSIS_SIZE, ANALYSIS_SIZE), Image.Resampling.BICUBIC))
    power_db = 10 * np.log10(np.abs(np.fft.rfft2((gray - gray.mean()) * _WINDOW)) ** 2 + 1e-3)
    rolloff_db = _compute_band_power(power_db, _LOW_BAND).mean() - _compute_band_power(power_db, _HIGH_BAND).mean()
    if np.ptp(gray) == 0 or rolloff_db > _MAX_ROLLOFF_DB:
        return QualityIssue.NO_DETAIL
    anisotropy_db = np.ptp(_compute_band_power(power_db, _BLUR_BAND))
    return QualityIssue.MOTION_BLUR if anisotropy_db > _MAX_ANISOTROPY_DB else None


def _compute_band_power(power_db: Floats, band: tuple[int, int]) -> Floats:
    """Return the mean power within `band` for each direction."""
    low, high = band
    in_band = (low <= _RADIAL_FREQUENCIES) & (high > _RADIAL_FREQUENCIES)
    return np.bincount(_DIRECTION_BINS[in_band], power_db[in_band]) / np.bincount(_DIRECTION_BINS[in_band])
