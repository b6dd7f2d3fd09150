import io
import struct

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from petreid import load_photo
from petreid.data.color import needs_color_conversion
from petreid.data.image_io import decode_image
from tests.data.profiles import (
    DISPLAY_P3,
    PROPHOTO,
    SRGB,
    build_cmyk_profile,
    build_gray_profile,
    encode_srgb,
)

COLORS = np.random.default_rng(0).integers(40, 230, (4, 4, 3))
PIXELS = np.kron(COLORS, np.ones((16, 16, 1))).astype(np.uint8)
LOSSLESS = {"HEIF": {"quality": -1, "chroma": 444}, "WEBP": {"lossless": True}}
BEST_QUALITY = {"quality": 100, "subsampling": "4:4:4"}


def save_and_load(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **LOSSLESS.get(image_format, BEST_QUALITY), **options)
    return Image.open(buffer)


def compute_error(image, expected=PIXELS):
    return np.abs(np.asarray(image, float) - expected).mean()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("space", [DISPLAY_P3, PROPHOTO], ids=["p3", "prophoto"])
def test_icc_profile_is_converted_to_srgb(image_format, space):
    image = save_and_load(space.convert_from_srgb(PIXELS), image_format, icc_profile=space.build_profile())
    assert needs_color_conversion(image)
    decoded = decode_image(image)
    assert compute_error(decoded) < (2 if image_format == "AVIF" else 1.5)  # AVIF rounds to 8-bit YCbCr.
    assert compute_error(decode_image(image, apply_profile=False)) > 4
    assert decode_image(decoded).tobytes() == decoded.tobytes()


def test_h273_codes_are_converted_to_srgb():
    encoded = DISPLAY_P3.convert_from_srgb(PIXELS)
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([12, 13, 0, 1]))
    encoded.save(avif := io.BytesIO(), "AVIF", **BEST_QUALITY)
    for image in (
        save_and_load(encoded, "HEIF", color_primaries=12, transfer_characteristics=13),
        save_and_load(encoded, "PNG", pnginfo=chunks),
        Image.open(io.BytesIO(avif.getvalue().replace(b"nclx\0\1", b"nclx\0\x0c"))),
    ):
        assert needs_color_conversion(image), image.format
        assert compute_error(decode_image(image)) < 1.5, image.format


@pytest.mark.parametrize(("transfer", "reference_white", "middle_gray"), [(16, 0.58, 0.38), (18, 0.75, 0.38)])
def test_hdr_levels_of_bt2408_map_to_white_and_gray(transfer, reference_white, middle_gray):
    """BT.2408 puts an 18% gray card at 38% of either signal, and at 26 of 203 cd/m2."""
    for signal, luminance in ((reference_white, 1), (middle_gray, 26 / 203)):
        flat = Image.new("RGB", (64, 64), (round(255 * signal),) * 3)
        image = save_and_load(flat, "HEIF", color_primaries=9, transfer_characteristics=transfer)
        assert compute_error(decode_image(image), 255 * encode_srgb(luminance)) < 3


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_gray_profile_is_converted_to_srgb(mode):
    levels = PIXELS[..., 0]
    gray = Image.fromarray(levels.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(levels).convert(mode)
    image = save_and_load(gray, "PNG", icc_profile=build_gray_profile(gamma=1.5))
    assert compute_error(decode_image(image), 255 * encode_srgb((levels[..., None] / 255) ** 1.5)) < 1


def test_cmyk_profile_is_converted_to_srgb():
    """The profile's cyan and magenta inks are swapped, so that ignoring it gives other colors."""
    inks = Image.new("CMYK", (16, 16), (255, 0, 0, 0))
    image = save_and_load(inks, "JPEG", icc_profile=build_cmyk_profile())
    assert compute_error(decode_image(image), (255, 0, 255)) < 12
    assert compute_error(decode_image(image, apply_profile=False), (0, 255, 255)) < 1


def test_palette_and_transparency_are_converted_with_the_profile():
    encoded = PROPHOTO.convert_from_srgb(PIXELS)
    palette = save_and_load(encoded.quantize(16), "PNG", icc_profile=PROPHOTO.build_profile())
    assert compute_error(decode_image(palette)) < 1.5
    encoded.putalpha(0)
    assert compute_error(decode_image(save_and_load(encoded, "PNG", icc_profile=PROPHOTO.build_profile())), 255) == 0


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    "profile",
    [None, SRGB.build_profile(), b"not a profile", PROPHOTO.build_profile()[:200], build_cmyk_profile()],
    ids=["none", "srgb", "garbage", "truncated", "other mode"],
)
def test_missing_srgb_or_unusable_profile_changes_no_pixel(image_format, profile):
    image = save_and_load(Image.fromarray(PIXELS), image_format, **{"icc_profile": profile} if profile else {})
    assert not needs_color_conversion(image)
    assert decode_image(image).tobytes() == image.tobytes()


def test_randomly_damaged_profile_never_loses_the_photo(tmp_path):
    generator = np.random.default_rng(0)
    for _ in range(100):
        profile = bytearray(PROPHOTO.build_profile())
        struct.pack_into(">I", profile, generator.integers(len(profile) - 4), generator.integers(2**32))
        Image.fromarray(PIXELS).save(tmp_path / "photo.jpg", icc_profile=bytes(profile))
        assert load_photo(tmp_path / "photo.jpg").size == (64, 64)
