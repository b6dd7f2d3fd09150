"""Each photo is decoded, cropped and resized once, and the image is shared by every trial on the node."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from petreid.cropping.cropper import Cropper
from petreid.data.image_io import compute_file_digest
from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.store.cache import Cache
from petreid.store.shards import ShardStore

if TYPE_CHECKING:
    from pandas import DataFrame

VERSION = 1
"""Increment when decoding or resizing changes."""


def resize_image(image: Image.Image, shape: tuple[int, int]) -> NDArray[np.uint8]:
    """Resize to `shape` (height, width) without cropping, and return a (3, height, width) array."""
    return np.asarray(image.resize(shape[::-1], Image.Resampling.BICUBIC)).transpose(2, 0, 1)


class ImageCache:
    """The resized images of a table's photos, by row index."""

    def __init__(
        self, table: "DataFrame", cropper: Cropper, shape: tuple[int, int], cache: Cache, thread_count: int
    ) -> None:
        self.key = compute_hash(VERSION, cropper.key, shape)
        self.digests: list[str] = table["digest"].tolist()
        self.row_keys = [
            hashlib.blake2b(cropper.get_photo_key(row).encode(), digest_size=16).digest() for row in table.itertuples()
        ]
        self._table, self._cropper, self._shape, self._thread_count = table, cropper, shape, thread_count
        self._shards = ShardStore(cache, "pixels", self.key, (3, *shape), np.uint8)

    def store_missing(self, rows: Sequence[int]) -> None:
        self._shards.store_missing([self.row_keys[row] for row in rows], partial(self._decode_rows, rows))

    def fetch_images(self, rows: Sequence[int]) -> NDArray[np.uint8]:
        return self._shards.fetch_rows([self.row_keys[row] for row in rows], partial(self._decode_rows, rows))

    def _decode_rows(self, rows: Sequence[int], indices: list[int]) -> NDArray[np.uint8]:
        photos = self._table.iloc[[rows[index] for index in indices]]
        self._cropper.prepare_detections(photos)
        with ThreadPoolExecutor(self._thread_count) as pool:
            return np.stack(list(pool.map(self._decode_row, photos.itertuples())))

    def _decode_row(self, row: Any) -> NDArray[np.uint8]:
        image = resize_image(self._cropper.render_row(row, max(self._shape)), self._shape)
        if compute_file_digest(row.path) != row.digest:  # Otherwise the new image would be cached under the old digest.
            raise InputError(f"{row.path} has changed since the plan was made. Run the command again.")
        return image
