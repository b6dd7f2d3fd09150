"""Generate the synthetic demo dataset, for trying petreid without any photos.

An identity is a coat: two colors and a pattern. Background, pose, scale and brightness vary between photos and mislead
an untrained encoder, so training improves the scores.
"""

import io
from colorsys import hsv_to_rgb
from dataclasses import dataclass
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from petreid.hashing import derive_seed
from petreid.store.cache import Cache
from petreid.store.file_io import write_bytes

VERSION = 2
SYNTHETIC_MARKER = b"petreid synthetic"
"""The JPEG comment that identifies a demo photo, even after it is copied elsewhere."""

ANIMAL_COUNT = 72
TEST_ANIMAL_COUNT = 20
PHOTOS_PER_ANIMAL = 8
IMAGE_SIZE = 96

_CANVAS_SIZE = 160
_PATTERNS = ("spots", "stripes", "patches", "saddle")
_BACKGROUNDS = (  # The sky color, the ground color, and the color, width and height of the scattered objects.
    ("#9fc4e0", "#6f9156", "#f0f0f0", 30, 14),
    ("#55684f", "#4a3f33", "#2b241d", 7, 120),
    ("#e6dcc3", "#c9b283", "#8c8478", 60, 6),
    ("#1c2238", "#33363d", "#8f8f80", 7, 7),
)

type _Color = tuple[int, int, int]


@dataclass(frozen=True)
class _Coat:
    base_color: _Color
    pattern_color: _Color
    pattern: str


def generate_demo_dataset(cache: Cache) -> Path:
    """Render any missing demo photo, and return the dataset's directory. Its 2 MB are written even to a full cache."""
    root = cache.get_path(f"demo-{VERSION}", "demo")
    for animal_index in range(ANIMAL_COUNT):
        split = "test" if animal_index < TEST_ANIMAL_COUNT else "train"
        animal_directory = root / split / f"synthetic-{animal_index:02}"
        for photo_index in range(PHOTOS_PER_ANIMAL):
            if not (path := animal_directory / f"{photo_index}.jpg").exists():
                rng = Random(derive_seed("demo photo", animal_index, photo_index))
                image = _render_scene(_sample_coat(animal_index), rng)
                image.save(buffer := io.BytesIO(), "JPEG", quality=90, comment=SYNTHETIC_MARKER)
                write_bytes(path, buffer.getvalue(), durable=False)
    return root


def _sample_coat(animal_index: int) -> _Coat:
    rng = Random(derive_seed("demo coat", animal_index))
    return _Coat(
        base_color=_sample_color(rng, saturation_range=(0.6, 1), value_range=(0.55, 1)),
        pattern_color=_sample_color(rng, saturation_range=(0.3, 1), value_range=(0.1, 1)),
        pattern=_PATTERNS[animal_index % len(_PATTERNS)],
    )


def _sample_color(rng: Random, saturation_range: tuple[float, float], value_range: tuple[float, float]) -> _Color:
    red, green, blue = hsv_to_rgb(rng.random(), rng.uniform(*saturation_range), rng.uniform(*value_range))
    return int(255 * red), int(255 * green), int(255 * blue)


def _render_scene(coat: _Coat, rng: Random) -> Image.Image:
    scene = _render_background(rng)
    size = int(_CANVAS_SIZE * rng.uniform(0.9, 1.2))
    animal = _render_animal(coat, rng).rotate(rng.uniform(-20, 20)).resize((size, size), Image.Resampling.NEAREST)
    if rng.random() < 0.5:
        animal = animal.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    left, top = (int((_CANVAS_SIZE - size) / 2 + rng.uniform(-14, 14)) for _ in range(2))
    scene.paste(animal, (left, top), animal)
    image = scene.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.15))


def _render_background(rng: Random) -> Image.Image:
    """Render one of `_BACKGROUNDS`, with its objects at random positions."""
    sky_color, ground_color, object_color, width, height = _BACKGROUNDS[int(rng.random() * len(_BACKGROUNDS))]
    background = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), sky_color)
    draw = ImageDraw.Draw(background)
    draw.rectangle((0, rng.uniform(60, 100), _CANVAS_SIZE, _CANVAS_SIZE), ground_color)
    for _ in range(16):
        x, y = rng.uniform(-width, _CANVAS_SIZE), rng.uniform(-height, _CANVAS_SIZE)
        draw.rounded_rectangle((x, y, x + width, y + height), 10, object_color)
    return background.filter(ImageFilter.BoxBlur(1))


def _render_animal(coat: _Coat, rng: Random) -> Image.Image:
    """Render `coat` as RGBA, masked by a four-legged silhouette in a random pose."""
    silhouette = Image.new("L", (_CANVAS_SIZE, _CANVAS_SIZE))
    draw = ImageDraw.Draw(silhouette)
    draw.ellipse((24, 52, 120, 112), 255)  # Body
    for leg_x in (40, 55, 90, 105):
        draw.line((leg_x, 92, leg_x + rng.uniform(-16, 16), rng.uniform(122, 142)), 255, 11)
    draw.line((32, 74, rng.uniform(4, 20), rng.uniform(30, 100)), 255, 8)  # Tail
    x, y = rng.uniform(112, 128), rng.uniform(48, 84)
    draw.circle((x, y), 23, 255)  # Head
    for sign in (-1, 1):  # Ears
        draw.polygon([(x + 22 * sign, y - 6), (x + 19 * sign, y - 36), (x + 2 * sign, y - 20)], 255)

    animal = _render_coat(coat, rng)
    draw = ImageDraw.Draw(animal)
    for sign in (-1, 1):  # Eyes
        draw.circle((x + 9 * sign, y - 3), 5, "white")
        draw.circle((x + 9 * sign, y - 3), 2.5, "black")
    draw.circle((x, y + 9), 3, "black")  # Nose
    animal.putalpha(silhouette)
    return animal


def _render_coat(coat: _Coat, rng: Random) -> Image.Image:
    texture = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), coat.base_color)
    draw = ImageDraw.Draw(texture)
    offset = rng.uniform(-6, 6)
    if coat.pattern == "spots":
        for row in range(8):
            for column in range(8):
                draw.circle((22 * column + 11 * (row % 2) + offset, 20 * row + offset), 6, coat.pattern_color)
    elif coat.pattern == "stripes":
        for column in range(8):
            draw.line((22 * column + offset, 0, 22 * column - 12 + offset, _CANVAS_SIZE), coat.pattern_color, 8)
    elif coat.pattern == "patches":
        for x, y in ((42, 92), (84, 64), (134, 52)):
            draw.circle((x + offset, y), 19, coat.pattern_color)
    else:
        draw.rectangle((0, 0, 100 + offset, 76 + offset), coat.pattern_color)
    return texture
