import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from petreid import InputError, load_photo
from petreid.data.image_io import UnreadablePhotoError
from tests.data.datasets import write_photo

QUADRANTS = np.kron([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [120, 120, 120]]], np.ones((32, 48, 1)))
IMAGE = Image.fromarray(QUADRANTS.astype(np.uint8))


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_photo_applies_exif_orientation_regardless_of_suffix(tmp_path, image_format, orientation):
    tagged = IMAGE.copy()
    tagged.getexif()[0x0112] = orientation
    IMAGE.save(tmp_path / "a.JPG", image_format, exif=tagged.getexif().tobytes())
    loaded = load_photo(tmp_path / "a.JPG")
    assert loaded.mode == "RGB"
    assert compute_mean_error(loaded, ImageOps.exif_transpose(tagged)) < 5
    assert compute_mean_error(ImageOps.exif_transpose(loaded), loaded) == 0


@pytest.mark.parametrize(("mode", "image_format"), [("CMYK", "JPEG"), ("L", "JPEG"), ("P", "GIF"), ("RGBA", "PNG")])
def test_load_photo_converts_color_modes_to_rgb(tmp_path, mode, image_format):
    converted = IMAGE.convert(mode)
    converted.save(tmp_path / "a", image_format)
    assert compute_mean_error(load_photo(tmp_path / "a"), converted.convert("RGB")) < 3


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_load_photo_scales_16_bit_values_without_clipping(tmp_path, image_format):
    Image.fromarray(np.array([[256, 30000, 65535]], np.uint16)).save(tmp_path / "a", image_format)
    assert np.asarray(load_photo(tmp_path / "a"))[0, :, 0].tolist() == [1, 117, 255]


def test_load_photo_composites_transparency_onto_white(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "a.png")
    assert load_photo(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_load_photo_keeps_both_dimensions_at_least_requested_size(tmp_path):
    IMAGE.resize((1600, 900)).save(tmp_path / "a.jpg")
    assert load_photo(tmp_path / "a.jpg", at_least=224).size == (400, 225)
    assert load_photo(tmp_path / "a.jpg", at_least=226).size == (800, 450)


def test_load_photo_decodes_200_megapixels(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    loaded = load_photo(tmp_path / "a.jpg", at_least=224)
    assert (loaded.size, loaded.getpixel((5, 5))) == ((2040, 1530), (90, 90, 90))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [17_000, 100_000])
def test_load_photo_rejects_oversized_image_from_header(tmp_path, size):
    IMAGE.save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", size, size) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match="more than 270 megapixels"):
        load_photo(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: b"<html>", "not an image"),
    ],
)
def test_load_photo_error_names_cause_and_is_picklable(tmp_path, corrupt, reason):
    path = write_photo(tmp_path / "a.jpg", size=(64, 64))
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UnreadablePhotoError, match=rf"a\.jpg cannot be read: .*{reason}") as exc_info:
        load_photo(path)
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_load_photo_normalizes_real_exif_orientations(real_data):
    first, *remaining = (load_photo(path, 100) for path in sorted((real_data / "photo_formats/exif").glob("*.jpg")))
    assert first.height > first.width
    assert max(compute_mean_error(first, image) for image in remaining) < 3


def test_load_photo_decodes_real_formats(real_data):
    paths = [path for path in real_data.glob("photo_formats/pillow*/*") if "LICENSE" not in path.name]
    loaded = {path.name: load_photo(path) for path in paths}
    assert len(loaded) == 13
    assert all(image.mode == "RGB" and np.asarray(image).std() > 10 for image in loaded.values())
    assert compute_mean_error(loaded["hopper_orientation_6.webp"], loaded["hopper.bmp"]) < 10
    assert loaded["arrow.heic"].size == (3024, 4032)
