"""The corruption audit: the dual-stream paper's nine query corruptions, scored against the uncorrupted gallery."""

import io
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from PIL import Image

from petreid.audits.context import AuditContext
from petreid.cropping.cropper import FILL_COLOR, Cropper
from petreid.cropping.detector import Box
from petreid.errors import InputError
from petreid.evaluation.scoring import Metrics
from petreid.hashing import derive_seed
from petreid.store.audit_results import REFERENCE, AuditName

BLUR_FRACTION = 15 / 224
"""The length of the blur kernel as a fraction of the image's width: the paper uses 15 of 224 pixels."""
NOISE_STD = 25
NOISE_SEED = 42
JPEG_QUALITY = 20
DOWNSAMPLING_FACTOR = 4


class CorruptionAudit:
    name: AuditName = "corruptions"
    detail = "version 1"

    def evaluate_trial(self, context: AuditContext) -> dict[str, Metrics]:
        model = context.model
        cropper = Cropper.from_recipe(model.recipe, context.cache)
        if cropper.key != model.recipe.framing:
            raise InputError(f"The detector's weights have changed since trial {context.record.trial} was trained.")
        # A photo gets the same noise in every trial, so that trials differ only in their models.
        seeds = (derive_seed(NOISE_SEED, digest) for digest in context.query_rows["digest"])
        embedding_chunks = defaultdict(list)
        for images in context.iter_images(context.query_rows, cropper):
            rngs = [np.random.default_rng(next(seeds)) for _ in images]
            for name, corrupt_image in CORRUPTIONS.items():
                embedding_chunks[name].append(model.embed(list(map(corrupt_image, images, rngs)), crop=False))
        gallery = context.embeddings["gallery"]
        return {REFERENCE: context.record.metrics} | {
            name: context.score_embeddings(np.concatenate(chunks), gallery) for name, chunks in embedding_chunks.items()
        }


def mask_box(box: Box, image: Image.Image, rng: Generator) -> Image.Image:
    masked = image.copy()
    masked.paste(FILL_COLOR, box.to_pixels(image.size))
    return masked


def apply_motion_blur(image: Image.Image, rng: Generator) -> Image.Image:
    length = max(2, round(BLUR_FRACTION * image.width))
    padded = np.pad(np.asarray(image), ((0, 0), (length // 2, (length - 1) // 2), (0, 0)), mode="edge")
    return Image.fromarray(sliding_window_view(padded, length, axis=1).mean(axis=-1).round().astype(np.uint8))


def add_gaussian_noise(image: Image.Image, rng: Generator) -> Image.Image:
    return Image.fromarray(rng.normal(np.asarray(image), NOISE_STD).round().clip(0, 255).astype(np.uint8))


def darken_image(image: Image.Image, rng: Generator) -> Image.Image:
    return image.point(lambda level: level // 2)


def compress_as_jpeg(image: Image.Image, rng: Generator) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return Image.open(buffer).convert("RGB")


def reduce_resolution(image: Image.Image, rng: Generator) -> Image.Image:
    reduced_size = max(image.width // DOWNSAMPLING_FACTOR, 1), max(image.height // DOWNSAMPLING_FACTOR, 1)
    return image.resize(reduced_size, Image.Resampling.BILINEAR).resize(image.size, Image.Resampling.BILINEAR)


CORRUPTIONS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "hide_top": partial(mask_box, Box(0, 0, 1, 0.25)),
    "hide_bottom": partial(mask_box, Box(0, 0.75, 1, 1)),
    "hide_left": partial(mask_box, Box(0, 0, 0.25, 1)),
    "hide_centre": partial(mask_box, Box(0.25, 0.25, 0.75, 0.75)),
    "motion_blur": apply_motion_blur,
    "noise": add_gaussian_noise,
    "dark": darken_image,
    "jpeg": compress_as_jpeg,
    "low_resolution": reduce_resolution,
}
"""By the stored `condition`. Each function returns a new RGB image of the same size."""
