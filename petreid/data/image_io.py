"""Read and encode images. Training, search, cropping and the HTML pages all decode through this module."""

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from petreid.data.color import get_srgb_transform
from petreid.errors import InputError

MAX_PIXELS = 270_000_000
"""Large enough for a 200-megapixel phone photo."""
THUMBNAIL_SIZE = 240

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()
Image.init()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's default limit would reject the largest phone photos.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", rf"Image size .* exceeds limit of {MAX_PIXELS} ", Image.DecompressionBombWarning)


class UnreadablePhotoError(InputError):
    """A file cannot be decoded as an image."""

    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} cannot be read: {self.reason}."


def load_photo(path: str | Path, at_least: int | None = None, *, apply_profile: bool = True) -> Image.Image:
    """Decode a photo as training, cropping and search do.

    Args:
        path: A JPEG, PNG, HEIC, AVIF, WebP, TIFF, BMP, GIF or PPM file. The format is detected from the content.
        at_least: The minimum width and height in pixels that the caller needs. A JPEG is then decoded at the smallest
            scale that provides them, which is several times faster. By default, the full resolution is decoded.
        apply_profile: Whether to convert from an embedded color profile to sRGB. A corrupt profile is ignored.

    Returns:
        An 8-bit RGB image with the EXIF orientation applied and any transparency composited onto white.

    Raises:
        InputError: If the file is missing, empty, corrupt, in an unknown format, or larger than 270 megapixels.

    Example:
        >>> image = petreid.load_photo("lost.heic", at_least=224)
    """
    with open_image(path) as image:
        return decode_image(image, at_least, apply_profile=apply_profile)


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open a file without decoding it. An error inside the `with` block also raises `UnreadablePhotoError`."""
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise arbitrary exception types for corrupt files.
        raise UnreadablePhotoError(path, _describe_error(error, path)) from error


def decode_image(image: Image.Image, at_least: int | None = None, *, apply_profile: bool = True) -> Image.Image:
    """Decode an open image as `load_photo` does. The result has no metadata, so decoding it again changes nothing."""
    transform = get_srgb_transform(image) if apply_profile else None
    if at_least and image.format in ("JPEG", "MPO"):
        image.draft(None, (at_least, at_least))
    image.load()
    transpose = _TRANSPOSE_BY_ORIENTATION.get(get_orientation(image))
    rgb_image = image if transform and image.mode == "CMYK" else _to_rgb(image)
    if transform:
        rgb_image = transform.apply(rgb_image.convert(transform.input_mode))
    rgb_image.info = {}
    return rgb_image if transpose is None else rgb_image.transpose(transpose)


def to_upright_size(size: tuple[int, int], image: Image.Image) -> tuple[int, int]:
    """Return the stored `size` of an open image as its width and height after the EXIF rotation."""
    return size[::-1] if get_orientation(image) >= 5 else size


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. Values of 5 and above swap the width and height."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1


def compute_file_digest(path: str | Path) -> str:
    """Return the content hash that the `digest` column of a table stores."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def load_thumbnail(path: str | Path) -> Image.Image | None:
    """Return the photo scaled to fit `THUMBNAIL_SIZE`, or None if it is missing or corrupt."""
    try:
        image = load_photo(path, THUMBNAIL_SIZE)
    except UnreadablePhotoError:
        return None
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    return image


def to_data_url(image: Image.Image) -> str:
    """Encode `image` as a JPEG data URL, so that an HTML page does not depend on the photo's file."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16-bit and float values at 255.
        values = np.asarray(image)
        scaled = values * (255 if values.max() <= 1 else 1) if image.mode == "F" else values >> 8
        image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _describe_error(error: Exception, path: str | Path) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than {MAX_PIXELS // 10**6} megapixels"
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a known format" if Path(path).stat().st_size else "the file is empty"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return f"it is truncated or damaged ({str(error).strip()})"
