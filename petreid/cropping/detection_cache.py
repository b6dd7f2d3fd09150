"""The box and the silhouette of each photo's subject, computed once and stored in the cache."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from rich.progress import track

from petreid.config.sections import DetectorSettings
from petreid.console import error_console, print_to_stderr
from petreid.cropping.detector import Box, DetectionResult, Detector, select_subject
from petreid.cropping.huggingface import MASK_SIZE, Detr, Sam
from petreid.cropping.yolo import Yolo
from petreid.data.image_io import load_photo
from petreid.data.schema import ANGLE_COLUMN
from petreid.formatting import format_count
from petreid.hashing import compute_hash
from petreid.store.cache import Cache
from petreid.store.shards import ShardStore

if TYPE_CHECKING:
    from pandas import DataFrame

VERSION = 1
"""Increment when the same models and settings give a different box or silhouette."""
DETECTION_SIZE = 800
"""The minimum side, in pixels, at which a photo is decoded for the detector and for SAM."""
MIN_CHUNK_SIZE, TARGET_CHUNK_COUNT = 8, 200
"""Results are stored after each chunk of photos, so an interruption loses at most one chunk."""


class DetectionCache:
    """Detections and silhouettes by row, where a row is an item of ``table.itertuples()``.

    Call a `prepare_` method on the table first. The `get_` methods are then thread-safe.
    """

    def __init__(
        self,
        settings: DetectorSettings,
        cache: Cache,
        revisions: Mapping[str, str] | None = None,
        *,
        color_profiles: bool = True,
    ) -> None:
        revisions = revisions or {}
        self._settings, self._cache, self._color_profiles = settings, cache, color_profiles
        self.detector: Detector | None = None
        if settings.model != "none":
            is_yolo = settings.model.lower().endswith(".pt")
            self.detector = Yolo(settings, cache) if is_yolo else Detr(settings, cache, revisions)
        self.sam = Sam(settings.segmenter, cache, revisions)
        self._detections: dict[str, DetectionResult] = {}
        self._compressed_silhouettes: dict[str, bytes] = {}

    @cached_property
    def key(self) -> str:
        """The hash of everything that a detected box depends on, except the photo."""
        if not self.detector:
            return compute_hash(VERSION)
        return compute_hash(VERSION, self.detector.key, self._settings.classes, self._settings.confidence)

    def get_image_key(self, row: Any) -> str:
        """Return a hash of the image that `load_row` decodes. Without a color conversion, it is the file's digest."""
        return compute_hash(row.digest, "sRGB") if self._converts_colors(row) else str(row.digest)

    def load_row(self, row: Any, min_size: int) -> Image.Image:
        return load_photo(row.path, min_size, apply_profile=self._converts_colors(row))

    def detect_subject(self, image: Image.Image) -> DetectionResult:
        """Run the detector on `image`, without caching."""
        return select_subject(self.detector.detect_boxes(image) if self.detector else [])

    def prepare_boxes(self, table: DataFrame) -> None:
        """Load the detections of the table's photos, computing those that are not cached."""
        if not self.detector:
            return
        rows = {
            key: row
            for row in table.itertuples()
            if not self.get_table_detection(row) and (key := self.get_image_key(row)) not in self._detections
        }
        if not rows:
            return
        try:
            for key, values in _iter_cached("Detecting animals", rows, self._box_shards, self._detect_row):
                *box, score, animal_count = values.tolist()
                self._detections[key] = (
                    DetectionResult(Box(*box), score, int(animal_count)) if animal_count else DetectionResult(None)
                )
        finally:
            self.detector.release_model()

    def prepare_silhouettes(self, table: DataFrame) -> None:
        """Load the detections and silhouettes of the table's photos, computing those that are not cached."""
        self.prepare_boxes(table)
        rows = {
            key: row
            for row in table.itertuples()
            if (key := self._get_silhouette_key(row)) not in self._compressed_silhouettes
        }
        try:
            for key, packed_bits in _iter_cached("Segmenting animals", rows, self._mask_shards, self._segment_row):
                self._compressed_silhouettes[key] = zlib.compress(packed_bits.tobytes())
        finally:
            self.sam.release_model()

    def get_detection(self, row: Any) -> DetectionResult:
        """Return the box from the user's table if it applies, and otherwise the detector's result."""
        if table_detection := self.get_table_detection(row):
            return table_detection
        return self._detections[self.get_image_key(row)] if self.detector else DetectionResult(None)

    def get_table_detection(self, row: Any) -> DetectionResult | None:
        """Return the box from the user's table, if the row has one and `detector.table_boxes` is on."""
        if self._settings.table_boxes and not math.isnan(row.box_left):
            box, angle = Box(row.box_left, row.box_top, row.box_right, row.box_bottom), getattr(row, ANGLE_COLUMN, 0)
            return DetectionResult(box, animal_count=1, angle=0 if math.isnan(angle) else angle)
        return None

    def get_silhouette(self, row: Any) -> NDArray[np.bool_]:
        packed_bits = zlib.decompress(self._compressed_silhouettes[self._get_silhouette_key(row)])
        return np.unpackbits(np.frombuffer(packed_bits, np.uint8)).reshape(MASK_SIZE, MASK_SIZE).astype(bool)

    @cached_property
    def _box_shards(self) -> ShardStore:
        """Each entry has the box's four coordinates, the score and the animal count."""
        return ShardStore(self._cache, "boxes", self.key, (6,), np.float64)

    @cached_property
    def _mask_shards(self) -> ShardStore:
        """Each entry is a silhouette, packed as one bit per pixel."""
        return ShardStore(self._cache, "masks", compute_hash(VERSION, self.sam.key), (MASK_SIZE**2 // 8,), np.uint8)

    def _converts_colors(self, row: Any) -> bool:
        """The column is absent, or NaN after a concatenation, in a table whose photos are all sRGB."""
        return self._color_profiles and getattr(row, "color_converted", False) == 1

    def _get_silhouette_key(self, row: Any) -> str:
        return compute_hash(self.get_image_key(row), *self.get_detection(row).key_parts)

    def _detect_row(self, row: Any) -> NDArray[Any]:
        box, score, animal_count, _ = self.detect_subject(self.load_row(row, DETECTION_SIZE))
        return np.array([*(box or (0, 0, 0, 0)), score, animal_count])

    def _segment_row(self, row: Any) -> NDArray[Any]:
        image = self.load_row(row, DETECTION_SIZE)
        return np.packbits(self.sam.segment_silhouette(image, self.get_detection(row).resolve_box(image.size)))


def _iter_cached(
    description: str, rows: Mapping[str, Any], shards: ShardStore, compute_value: Callable[[Any], NDArray[Any]]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield each key of `rows` with its value in `shards`. The first cache miss prints `description`."""
    keys = list(rows)
    print_once = functools.cache(partial(print_to_stderr, f"{description} in up to {format_count(len(keys), 'photo')}"))

    def compute_missing(chunk: list[str], indices: list[int]) -> NDArray[Any]:
        print_once()
        return np.stack([compute_value(rows[chunk[index]]) for index in indices])

    chunk_size = max(MIN_CHUNK_SIZE, len(keys) // TARGET_CHUNK_COUNT)
    chunks = [keys[start : start + chunk_size] for start in range(0, len(keys), chunk_size)]
    for chunk in track(chunks, "", console=error_console, transient=True, disable=not error_console.is_terminal):
        shard_keys = [bytes.fromhex(compute_hash(key)) for key in chunk]
        shards.store_missing(shard_keys, partial(compute_missing, chunk))
        yield from zip(chunk, shards.fetch_rows(shard_keys, partial(compute_missing, chunk)), strict=True)
