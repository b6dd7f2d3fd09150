"""Applies the `crop` setting: crops or masks a photo to give the model's input image, before it is resized."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from petreid.config.recipe import Recipe
from petreid.config.sections import Crop, DetectorSettings
from petreid.cropping.detection_cache import DETECTION_SIZE, DetectionCache
from petreid.cropping.detector import FULL_IMAGE, Box, DetectionResult
from petreid.cropping.huggingface import HuggingFaceModel
from petreid.data.image_io import decode_image, load_photo
from petreid.hashing import compute_hash
from petreid.store.cache import Cache

if TYPE_CHECKING:
    from pandas import DataFrame

VERSION = 1
"""Increment when the same box and silhouette give a different image."""
FILL_COLOR = (124, 116, 104)
"""The color of masked pixels: ImageNet's mean."""
DILATION_RADIUS = 7
"""An erased silhouette is dilated by this many mask pixels, about 3% of the photo, to include the fur at its edge."""
_MIN_BOX_FRACTION = 1e-3
"""Bounds the decoding size of a box with almost no width or height."""

type _Photo = str | Path | Image.Image
type _LoadImage = Callable[[int], Image.Image]
"""Decodes one photo, with sides of at least the given number of pixels."""


class Cropper:
    """Crops or masks photos. Detections are cached for the rows of a table, but not for single photos."""

    def __init__(
        self,
        crop: Crop,
        settings: DetectorSettings,
        cache: Cache,
        revisions: Mapping[str, str] | None = None,
        *,
        color_profiles: bool = True,
    ) -> None:
        """`revisions` pins Hugging Face repositories to commits. Any other is read from its main branch."""
        self._crop, self._settings, self._color_profiles = crop, settings, color_profiles
        self.uses_silhouette = crop in ("silhouette", "erased")
        self.detections = DetectionCache(settings, cache, revisions, color_profiles=color_profiles)

    @classmethod
    def from_recipe(cls, recipe: Recipe, cache: Cache) -> Self:
        crop, detector = recipe.settings.crop, recipe.settings.detector
        return cls(crop, detector, cache, recipe.detector_revisions, color_profiles=recipe.color_profiles)

    @property
    def revisions(self) -> dict[str, str]:
        """The commit of each Hugging Face repository that this crop uses."""
        models = [
            self.detections.detector if self._crop != "none" else None,
            self.detections.sam if self.uses_silhouette else None,
        ]
        return {
            name: commit
            for model in models
            if isinstance(model, HuggingFaceModel)
            for name, commit in model.revisions.items()
        }

    @cached_property
    def key(self) -> str:
        """The hash of everything that an image depends on, except `get_photo_key`. It downloads missing weights."""
        if self._crop == "none":
            return "none"
        margin = self._settings.margin if self._crop == "soft" else None
        segmenter_key = self.detections.sam.key if self.uses_silhouette else None
        return compute_hash(VERSION, self._crop, self.detections.key, self._settings.table_boxes, margin, segmenter_key)

    def get_photo_key(self, row: Any) -> str:
        """Hash what `render_row` reads of `row`: the photo's content and, if used, its box from the user's table."""
        table_detection = self._crop != "none" and self.detections.get_table_detection(row)
        image_key = self.detections.get_image_key(row)
        return compute_hash(image_key, *table_detection.key_parts) if table_detection else image_key

    def prepare_detections(self, table: DataFrame) -> None:
        """Load or compute the boxes and silhouettes that `render_row` needs for the rows of `table`."""
        if self.uses_silhouette:
            self.detections.prepare_silhouettes(table)
        elif self._crop != "none":
            self.detections.prepare_boxes(table)

    def render_row(self, row: Any, min_size: int) -> Image.Image:
        """Return the image of a prepared row from ``table.itertuples()``. This is thread-safe.

        Its sides have at least `min_size` pixels, if the photo's resolution allows.
        """
        if self._crop == "none":
            return self.detections.load_row(row, min_size)
        silhouette = self.detections.get_silhouette(row) if self.uses_silhouette else None
        load_image = partial(self.detections.load_row, row)
        return self._apply_crop(load_image, min_size, self.detections.get_detection(row), silhouette)

    def crop_photos(self, photos: Iterable[_Photo], min_size: int) -> Iterator[Image.Image]:
        """Yield the image of each photo in order, without caching."""
        for photo in photos:
            _, (image,) = self.detect_and_crop(photo, [min_size])
            yield image

    def detect_and_crop(self, photo: _Photo, min_sizes: list[int]) -> tuple[DetectionResult | None, list[Image.Image]]:
        """Return the photo's detection, which is None with `crop=none`, and one image for each of `min_sizes`."""
        load_image = self._make_loader(photo)
        if self._crop == "none":
            return None, list(map(load_image, min_sizes))
        image = load_image(DETECTION_SIZE)
        detection, silhouette = self.detections.detect_subject(image), None
        if self.uses_silhouette:
            silhouette = self.detections.sam.segment_silhouette(image, detection.resolve_box(image.size))
        return detection, [self._apply_crop(load_image, min_size, detection, silhouette) for min_size in min_sizes]

    def _make_loader(self, photo: _Photo) -> _LoadImage:
        if not isinstance(photo, Image.Image):
            return partial(load_photo, photo, apply_profile=self._color_profiles)
        image = decode_image(photo, apply_profile=self._color_profiles)
        return lambda _min_size: image

    def _apply_crop(
        self, load_image: _LoadImage, min_size: int, detection: DetectionResult, silhouette: NDArray[np.bool_] | None
    ) -> Image.Image:
        if self._crop == "soft":
            box = detection.box and detection.box.add_margin(self._settings.margin, clip=not detection.angle)
            box_fraction = max(min(box.width, box.height), _MIN_BOX_FRACTION) if box else 1
            image = load_image(math.ceil(min_size / box_fraction))
            if box and detection.angle:
                return crop_rotated_box(image, box, detection.angle)
            return image.crop((box or detection.resolve_box(image.size)).to_pixels(image.size))
        image = load_image(min_size)
        if silhouette is None and detection.box and detection.angle:
            return mask_outside_rotated_box(image, detection.box, detection.angle)
        if silhouette is None:
            return mask_outside_box(image, detection.resolve_box(image.size))
        if self._crop == "erased":
            return erase_animal(image, silhouette, detection.box and detection.resolve_box(image.size))
        return mask_outside_silhouette(image, silhouette)


def crop_rotated_box(image: Image.Image, box: Box, angle: float) -> Image.Image:
    """Return the content of a rotated box, upright. Any part of it outside `image` has `FILL_COLOR`."""
    size = max(1, round(box.width * image.width)), max(1, round(box.height * image.height))
    corners = box.rotate_corners(image.size, angle).ravel().tolist()
    return image.transform(size, Image.Transform.QUAD, corners, Image.Resampling.BICUBIC, fillcolor=FILL_COLOR)


def mask_outside_rotated_box(image: Image.Image, box: Box, angle: float) -> Image.Image:
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).polygon(box.rotate_corners(image.size, angle).ravel().tolist(), fill=255)
    return _apply_mask(image, mask)


def mask_outside_box(image: Image.Image, box: Box) -> Image.Image:
    pixel_box = box.to_pixels(image.size)
    masked = Image.new("RGB", image.size, FILL_COLOR)
    masked.paste(image.crop(pixel_box), pixel_box)
    return masked


def mask_outside_silhouette(image: Image.Image, silhouette: NDArray[np.bool_]) -> Image.Image:
    return _apply_mask(image, Image.fromarray(silhouette).convert("L"))


def erase_animal(image: Image.Image, silhouette: NDArray[np.bool_], box: Box | None) -> Image.Image:
    """Mask the animal, and a larger region if its location is uncertain, so that only background remains.

    In close-ups, SAM often segments the ground around the animal instead. So if `silhouette` covers less than half of
    the central region of `box`, the whole box is masked. If `box` is None, the whole image is masked.
    """
    mask = Image.fromarray(silhouette).convert("L")
    if box is None or np.asarray(mask.crop(box.add_margin(-1 / 3).to_pixels(mask.size))).mean() < 255 / 2:
        mask.paste(255, (box or FULL_IMAGE).to_pixels(mask.size))
    dilated = mask.filter(ImageFilter.MaxFilter(2 * DILATION_RADIUS + 1))
    return _apply_mask(image, ImageOps.invert(dilated))


def _apply_mask(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Keep `image` where the resized `mask` is 255, and use `FILL_COLOR` where it is 0."""
    background = Image.new("RGB", image.size, FILL_COLOR)
    return Image.composite(image, background, mask.resize(image.size, Image.Resampling.BILINEAR))
