"""ICC profiles and color conversions from published constants, as an oracle that needs no color management library."""

import struct
from dataclasses import dataclass
from itertools import product

import numpy as np
from PIL import Image

D50 = np.array([0.9642, 1, 0.8249])


def decode_srgb(signal):
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encode_srgb(linear):
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * np.maximum(linear, 0) ** (1 / 2.4) - 0.055)


def encode_numbers(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def encode_curve(gamma):
    """Return a tone curve tag: a power function, or sRGB's curve if `gamma` is None."""
    parameters = [gamma] if gamma else [2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045]
    return struct.pack(">4s4xH2x", b"para", 0 if gamma else 3) + encode_numbers(*parameters)


def build_profile(device_class, color_space, tags):
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + encode_numbers(*D50)}
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI4s4s4s12x4s28x", offset, 0x02400000, device_class, color_space, b"XYZ ", b"acsp")
    return (header + encode_numbers(*D50)).ljust(128, b"\0") + table + b"".join(tags.values())


@dataclass
class RgbSpace:
    colorants: list
    """The XYZ of red, green and blue, adapted to D50."""
    gamma: float | None = None

    def build_profile(self):
        tags = {}
        for channel, colorant in zip((b"r", b"g", b"b"), self.colorants, strict=True):
            tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + encode_numbers(*colorant)
            tags[channel + b"TRC"] = encode_curve(self.gamma)
        return build_profile(b"mntr", b"RGB ", tags)

    def convert_from_srgb(self, pixels):
        linear = (decode_srgb(np.asarray(pixels) / 255) @ SRGB.colorants @ np.linalg.inv(self.colorants)).clip(0, 1)
        signal = linear ** (1 / self.gamma) if self.gamma else encode_srgb(linear)
        return Image.fromarray((255 * signal).round().astype(np.uint8))


SRGB = RgbSpace([[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.71410]])
DISPLAY_P3 = RgbSpace([[0.51512, 0.24120, -0.00105], [0.29198, 0.69225, 0.04189], [0.15710, 0.06657, 0.78407]])
PROPHOTO = RgbSpace([[0.79767, 0.28804, 0], [0.13519, 0.71188, 0], [0.03134, 0.00009, 0.82491]], gamma=1.8)


def build_gray_profile(gamma):
    return build_profile(b"mntr", b"GRAY", {b"kTRC": encode_curve(gamma)})


def build_cmyk_profile():
    """Return a profile of ideal inks, in which the first channel prints magenta and the second cyan."""
    linear = [np.array([1 - m, 1 - c, 1 - y]) * (1 - k) for c, m, y, k in product((0, 1), repeat=4)]
    table = (np.array(linear) @ SRGB.colorants * 32768).round().astype(">u2").tobytes()
    identity_curve = struct.pack(">2H", 0, 65535)
    header = struct.pack(">4s4x3Bx", b"mft2", 4, 3, 2) + encode_numbers(*np.eye(3).ravel()) + struct.pack(">2H", 2, 2)
    return build_profile(b"prtr", b"CMYK", {b"A2B0": header + identity_curve * 4 + table + identity_curve * 3})
