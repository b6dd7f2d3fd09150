"""The detector interface: bounding boxes, detections, and the selection of a photo's subject."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from petreid.config.sections import DetectorSettings
from petreid.errors import InputError, format_suggestion

MIN_RELATIVE_SCORE = 0.75
"""A detection counts as an animal if its score is at least this fraction of the photo's highest score."""
NMS_IOU_THRESHOLD = 0.5
"""Two boxes with a higher IoU than this are detections of the same animal."""


class Box(NamedTuple):
    """A bounding box in fractions of the upright photo's size, so that it is valid at any decoding scale."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_center_square(cls, size: tuple[int, int]) -> Self:
        """Return the largest centered square of an image of `size` (width, height)."""
        half_width, half_height = (min(size) / side / 2 for side in size)
        return cls(0.5 - half_width, 0.5 - half_height, 0.5 + half_width, 0.5 + half_height)

    @property
    def width(self) -> float:
        return max(self.right - self.left, 0)

    @property
    def height(self) -> float:
        return max(self.bottom - self.top, 0)

    @property
    def area(self) -> float:
        return self.width * self.height

    def clip_to(self, other: "Box") -> "Box":
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def compute_iou(self, other: "Box") -> float:
        intersection = self.clip_to(other).area
        return intersection / (self.area + other.area - intersection)

    def add_margin(self, margin: float, *, clip: bool = True) -> "Box":
        """Extend each side by the fraction `margin` of the box's width or height, and `clip` it to the image."""
        dx, dy = margin * self.width, margin * self.height
        box = Box(self.left - dx, self.top - dy, self.right + dx, self.bottom + dy)
        return box.clip_to(FULL_IMAGE) if clip else box

    def rotate_corners(self, size: tuple[int, int], angle: float) -> NDArray[np.float64]:
        """Rotate the box clockwise about its center by `angle` radians, in an image of `size` (width, height).

        Returns the pixel coordinates of its top left, bottom left, bottom right and top right corners.
        """
        left, top, right, bottom = self
        corners = np.multiply([(left, top), (left, bottom), (right, bottom), (right, top)], size, dtype=float)
        center, cos, sin = corners.mean(0), math.cos(angle), math.sin(angle)
        rotated: NDArray[np.float64] = center + (corners - center) @ [[cos, sin], [-sin, cos]]
        return rotated

    def to_pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the rounded coordinates in an image of `size` (width, height). They cover at least one pixel."""
        width, height = size
        left, top = min(round(self.left * width), width - 1), min(round(self.top * height), height - 1)
        return left, top, max(round(self.right * width), left + 1), max(round(self.bottom * height), top + 1)


FULL_IMAGE = Box(0, 0, 1, 1)


class Detection(NamedTuple):
    box: Box
    score: float


class DetectionResult(NamedTuple):
    """A photo's subject, and the number of animals detected in the photo."""

    box: Box | None
    """The subject's box, or None if no animal was detected."""
    score: float = math.nan
    """The detector's confidence. It is NaN for a box from the user's table."""
    animal_count: int = 0
    angle: float = 0.0
    """The clockwise rotation of `box` about its center, in radians. Only a box from the user's table has one."""

    @property
    def key_parts(self) -> tuple[object, ...]:
        """What a hash needs of the subject's position."""
        return (self.box, self.angle) if self.angle else (self.box,)

    def resolve_box(self, size: tuple[int, int]) -> Box:
        """Return the axis-aligned box around the subject or, as a fallback, the center square of an image of `size`."""
        if self.box and self.angle:
            corners = self.box.rotate_corners(size, self.angle) / size
            return Box(*corners.min(0).tolist(), *corners.max(0).tolist()).clip_to(FULL_IMAGE)
        return self.box or Box.from_center_square(size)


class Detector(Protocol):
    """An object detector that loads its model on first use."""

    @property
    def key(self) -> str:
        """The hash of its weights."""

    def detect_boxes(self, image: Image.Image) -> list[Detection]:
        """Return the detections of `detector.classes` in an upright RGB image."""

    def release_model(self) -> None:
        """Free the model's memory until the next use."""


def select_subject(detections: Iterable[Detection]) -> DetectionResult:
    """Count the animals by non-maximum suppression, and select the largest as the photo's subject."""
    clipped = [Detection(box.clip_to(FULL_IMAGE), score) for box, score in detections]
    animals: list[Detection] = []
    for box, score in sorted(clipped, key=lambda detection: -detection.score):
        if animals and score < MIN_RELATIVE_SCORE * animals[0].score:
            break
        if box.area and all(box.compute_iou(animal.box) <= NMS_IOU_THRESHOLD for animal in animals):
            animals.append(Detection(box, score))
    if not animals:
        return DetectionResult(None)
    subject = max(animals, key=lambda animal: animal.box.area)
    return DetectionResult(subject.box, subject.score, len(animals))


def resolve_class_ids(settings: DetectorSettings, class_names: Mapping[int, str]) -> list[int]:
    """Return the ids of `settings.classes`, given the detector's `class_names` by id."""
    available = {name.casefold() for name in class_names.values()}
    requested = {name.strip().casefold() for name in re.split("[+,]", settings.classes)}
    if requested == {"all"}:
        requested = available
    if unknown := sorted(requested - available):
        suggestion = format_suggestion(unknown[0], sorted(available))
        raise InputError(
            f"detector.classes: {settings.model} has no class '{unknown[0]}'.{suggestion}"
            " Join class names with '+', or use 'all'."
        )
    return [class_id for class_id, name in class_names.items() if name.casefold() in requested]
