"""Converts an image from its embedded color profile to sRGB, which is what the pretrained weights expect."""

import io
import re
import struct
from collections.abc import Callable
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFile

type _Curve = Callable[[NDArray[np.float64]], NDArray[np.float64]]
type _Profile = bytes | tuple[int, int]
"""An ICC profile, or the ITU-T H.273 codes of the primaries and the transfer function, as in HEIC's nclx box."""

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_SRGB_TOLERANCE = 2
"""The many profiles that describe sRGB differ by up to this many 8-bit levels."""
_MODE_BY_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_D65 = (0.3127, 0.3290)
_PRIMARIES = {  # The x and y of red, green and blue.
    1: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),  # sRGB
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    11: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # DCI-P3
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_HEADER_BYTES = 65_536


def needs_color_conversion(image: Image.Image) -> bool:
    """Return whether an open image has a usable color profile other than sRGB. It is not decoded."""
    return get_srgb_transform(image) is not None


def get_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an open image's profile to sRGB, or None if that is missing, corrupt or sRGB."""
    profile = _read_profile(image)
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    return _build_transform(profile, mode) if profile and image.mode != "LAB" else None


def _read_profile(image: Image.Image) -> _Profile | None:
    if isinstance(profile := image.info.get("icc_profile"), bytes) and profile:
        return profile
    if isinstance(image, ImageFile.ImageFile) and image.format in ("AVIF", "PNG") and image.fp:
        # Pillow does not report the H.273 codes of these formats.
        position = image.fp.tell()
        image.fp.seek(0)
        header = re.split(b"mdat|IDAT", image.fp.read(_HEADER_BYTES), maxsplit=1)[0]
        image.fp.seek(position)
        if match := re.search(b"colrnclx\0(.)\0(.)|\0\0\0\4cICP(.)(.)", header, re.DOTALL):
            primaries, transfer = (ord(code) for code in match.groups() if code)
            return primaries, transfer
    codes = image.info.get("nclx_profile")
    return (codes["color_primaries"], codes["transfer_characteristics"]) if codes else None


@lru_cache(maxsize=64)
def _build_transform(profile: _Profile, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile if isinstance(profile, bytes) else _encode_icc(*profile)))
        mode = _MODE_BY_COLOR_SPACE[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, _SRGB, mode, "RGB")
    except (OSError, ValueError, KeyError, ImageCms.PyCMSError):
        return None
    if mode != image_mode and (mode, image_mode) != ("RGB", "L"):  # The profile is left over from another mode.
        return None
    levels = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(levels).convert(image_mode).convert(mode)
    error = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).max()
    return transform if error > _SRGB_TOLERANCE else None


def _encode_icc(primaries: int, transfer: int) -> bytes:
    """Return an ICC profile for H.273 codes, because Pillow cannot create one. Other codes are read as sRGB's."""
    *colorants, white = ([x / y, 1, (1 - x - y) / y] for x, y in (*_PRIMARIES.get(primaries, _PRIMARIES[1]), _D65))
    to_xyz = np.transpose(colorants) * np.linalg.solve(np.transpose(colorants), white)
    assert _SRGB.profile.chromatic_adaptation is not None
    to_d50 = np.array(_SRGB.profile.chromatic_adaptation[0]) @ to_xyz
    luminances = _CURVES.get(transfer, _decode_srgb)(np.linspace(0, 1, 1024)).clip(0, 1)
    curve = struct.pack(">4s4xI", b"curv", len(luminances)) + (luminances * 65535).round().astype(">u2").tobytes()
    tags = {}
    for channel, colorant in zip("rgb", to_d50.T, strict=True):
        tags[f"{channel}XYZ"] = b"XYZ \0\0\0\0" + (colorant * 65536).round().astype(">i4").tobytes()
        tags[f"{channel}TRC"] = curve
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), offset, len(content))
        offset += len(content)
    return struct.pack(">I", offset) + _SRGB.tobytes()[4:128] + table + b"".join(tags.values())


def _decode_srgb(signal: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _decode_pq(signal: NDArray[np.float64]) -> NDArray[np.float64]:
    """BT.2100's PQ, relative to its reference white of 203 cd/m2."""
    power = signal ** (1 / 78.84375)
    return ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125) * 10_000 / 203


def _decode_hlg(signal: NDArray[np.float64]) -> NDArray[np.float64]:
    """BT.2100's HLG, relative to its reference white at a signal of 0.75."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return (scene / 0.26496256) ** 1.2


_CURVES: dict[int, _Curve] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    16: _decode_pq,
    18: _decode_hlg,
}
