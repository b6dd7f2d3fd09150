"""Loads a saved model, and embeds photos with it."""

import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from petreid.batches.image_cache import resize_image
from petreid.config.hardware import has_cpu_bf16
from petreid.config.overrides import DEFAULTS, to_dotted
from petreid.config.precision import supports_int8
from petreid.config.recipe import Recipe
from petreid.config.settings import Settings
from petreid.cropping.cropper import Cropper
from petreid.errors import InputError
from petreid.evaluation.seen_photos import SeenPhotos
from petreid.hashing import compute_hash
from petreid.models.backbones import load_pretrained_network, restore_network, wrap_encoder
from petreid.models.embedder import Embedder
from petreid.models.quantization import INT8_BATCH_SIZE, encode_separately, quantize_network
from petreid.models.serialization import (
    copy_detector_files,
    extract_submodule_state,
    list_required_encoders,
    read_description,
    read_weights,
    resolve_detector_files,
    resolve_model_directory,
    save_model,
    validate_state_dict,
)
from petreid.store.cache import Cache

_BATCH_SIZE = 16
_KEYED_SETTINGS = ("picture.aspect", "neck.relu", "join.blocks", "join.runs", "embed.mirror")
"""The settings that can change an embedding without changing any tensor, and so are part of `Model.key`."""

Photo = str | Path | Image.Image


class Model(Embedder):
    """Maps photos to embeddings. Create one with `load_model`."""

    def __init__(
        self,
        recipe: Recipe,
        weights: Mapping[str, Tensor],
        cache: Cache,
        directory: Path | None = None,
        stored_encoders: Collection[str] = (),
    ) -> None:
        """`directory` may hold the detector. Encoders that are not in `stored_encoders` get pretrained weights."""
        super().__init__(recipe)
        self.cache, self._directory, settings = cache, directory, recipe.settings
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.precision = _select_precision(settings.precision, self.device)
        detector = resolve_detector_files(settings.detector, directory) if directory else settings.detector
        self.cropper, self._identity_cropper = (
            Cropper(crop, detector, cache, recipe.detector_revisions, color_profiles=recipe.color_profiles)
            for crop in (settings.crop, "none")
        )
        encoder_prefixes = tuple(f"{name}.network." for name in stored_encoders)
        head_state = {key: tensor for key, tensor in weights.items() if not key.startswith(encoder_prefixes)}
        validate_state_dict(head_state, self.state_dict(), directory)
        self.load_state_dict(head_state)
        self.encoders = nn.ModuleDict()
        for name, spec in recipe.encoders.items():
            if name in stored_encoders:
                network_state = extract_submodule_state(weights, f"{name}.network.")
                network = restore_network(spec.source, network_state, f"{directory} ({name})")
            else:
                network = load_pretrained_network(spec.source, cache)
            self.encoders[name] = wrap_encoder(network, recipe, name, self.precision)
        self.to(self.device).eval().requires_grad_(False)
        if self.precision == "int8":
            quantize_network(self.encoders)

    @property
    def settings(self) -> Settings:
        return self.recipe.settings

    @property
    def batch_size(self) -> int:
        """The number of photos that `embed` encodes at once."""
        return INT8_BATCH_SIZE if self.precision == "int8" else _BATCH_SIZE

    @cached_property
    def key(self) -> str:
        """A hash that is equal for models that give the same embeddings, such as a trial and its export.

        Galleries store it, so it must stay the same in later versions.
        """
        networks = {}
        for name, spec in self.recipe.encoders.items():
            architecture = getattr(spec.source.architecture, "source", spec.source.architecture)
            networks[name] = architecture, spec.source.arguments, spec.source.mean, spec.source.std
        checksums = {
            key: zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data)
            for key, tensor in self._collect_weights().items()
        }
        parts, plugin = self.settings.parts, self.recipe.code.get("method")
        pooling = parts.count, parts.norms, "parts" in self.recipe.method.reads, plugin and plugin.source
        values = to_dotted(self.settings)
        non_default = [(key, values[key]) for key in _KEYED_SETTINGS if values[key] != DEFAULTS[key]]
        if self.settings.precision == "int8":
            non_default.append(("precision", "int8"))
        if self.recipe.color_profiles:
            non_default.append(("color_profiles", True))
        return compute_hash(self.recipe.framing, self.settings.image_size, networks, pooling, checksums, *non_default)

    def forward(self, images: Tensor) -> Tensor:
        """Embed a batch of images that are already cropped and resized.

        Args:
            images: RGB in [0, 1] on `self.device`, with shape ``(batch, 3, *self.settings.shape)``.

        Returns:
            Unit-length embeddings, with shape ``(batch, self.embedding_dim)``.

        Example:
            >>> model = petreid.load_model("model")
            >>> embeddings = model(torch.rand(2, 3, *model.settings.shape, device=model.device))
        """
        views = [images, images.flip(-1)] if self.settings.embed.mirror else [images]
        encode = encode_separately if self.precision == "int8" else nn.Module.__call__
        return self.embed_readouts(
            [{name: encode(encoder, view) for name, encoder in self.encoders.items()} for view in views]
        )

    def quantize(self) -> None:
        """Switch to `precision=int8` in place, which is faster on an x86 CPU and changes the embeddings slightly.

        Example:
            >>> model = petreid.load_model("model")
            >>> model.quantize()
        """
        settings = self.settings.model_copy(update={"precision": "int8"})
        self.recipe = self.recipe.model_copy(update={"settings": settings})
        self.precision = _select_precision("int8", self.device)
        vars(self).pop("key", None)
        for name, encoder in self.encoders.items():
            self.encoders[name] = wrap_encoder(encoder.get_submodule("network"), self.recipe, name, self.precision).to(
                self.device
            )
        if self.precision == "int8":
            quantize_network(self.encoders)

    def crop_photos(
        self, photos: Photo | Iterable[Photo], min_size: int, *, crop: bool = True
    ) -> Iterator[Image.Image]:
        """Decode photos, and crop or mask them as in training, without resizing them.

        Args:
            photos: A path or a PIL image, or an iterable of them.
            min_size: The minimum side of each result in pixels, if the photo's resolution allows.
            crop: Whether to apply the model's `crop` setting.

        Returns:
            An iterator over one upright RGB image per photo.

        Example:
            >>> (image,) = petreid.load_model("model").crop_photos("lost.jpg", min_size=224)
        """
        return self.get_cropper(crop=crop).crop_photos(to_photo_list(photos), min_size)

    def get_cropper(self, *, crop: bool = True) -> Cropper:
        """Return the cropper that decodes photos as in training.

        Args:
            crop: Whether it also applies the model's `crop` setting.

        Returns:
            `self.cropper`, or one that only decodes.

        Example:
            >>> (image,) = petreid.load_model("model").get_cropper(crop=False).crop_photos(["lost.jpg"], 224)
        """
        return self.cropper if crop else self._identity_cropper

    @torch.inference_mode()
    def embed(self, photos: Photo | Iterable[Photo], *, crop: bool = True) -> NDArray[np.float32]:
        """Embed photos.

        Args:
            photos: A path or a PIL image, or an iterable of them.
            crop: Whether to crop or mask the photos first, as in training.

        Returns:
            One unit-length row per photo, so that the dot product of two rows is their cosine similarity.

        Raises:
            InputError: If `photos` is empty, or a photo cannot be read.

        Example:
            >>> lost, found = petreid.load_model("model").embed(["lost.jpg", "found.jpg"])
            >>> similarity = lost @ found
        """
        shape = self.settings.shape
        images = self.crop_photos(photos, max(shape), crop=crop)
        embeddings = []
        while batch := [resize_image(image, shape) for image in islice(images, self.batch_size)]:
            embeddings.append(self(torch.from_numpy(np.stack(batch)).to(self.device) / 255).cpu().numpy())
        if not embeddings:
            raise InputError("photos is empty: there are no photos to embed.")
        return np.concatenate(embeddings)

    def save(self, directory: str | Path) -> None:
        """Save the model with its frozen encoders and its detector, so that loading it needs no other file.

        Args:
            directory: Where to write `model.json` and `weights.safetensors`. It is created if needed.

        Example:
            >>> petreid.load_model("runs/trials/2e01edf56fec").save("model")
        """
        directory = Path(directory).expanduser()
        copy_detector_files(self.cropper, directory)
        if self._directory and (seen_photos := SeenPhotos.from_directory(self._directory)).hashes:
            seen_photos.write_to_directory(directory)
        save_model(directory, self.recipe, self._collect_weights())

    def _collect_weights(self) -> dict[str, Tensor]:
        return {key.removeprefix("encoders."): tensor for key, tensor in self.state_dict().items()}


def to_photo_list(photos: Photo | Iterable[Photo]) -> list[Photo]:
    return [photos] if isinstance(photos, Photo) else list(photos)


def load_model(path: str | Path, *, trust_code: bool = False, cache: str | Path | Cache | None = None) -> Model:
    """Load a saved model, on the GPU if there is one.

    Args:
        path: The directory of a model, or of the trial or gallery that holds one.
        trust_code: Whether to run the custom backbone or method that the model may contain. Setting
            ``PETREID_TRUST_CODE=1`` in the environment has the same effect.
        cache: The cache directory, instead of the default one.

    Returns:
        The model, in evaluation mode.

    Raises:
        InputError: If `path` is not a model, if any tensor is missing or unexpected, or if its code is not trusted.

    Example:
        >>> embeddings = petreid.load_model("model").embed(["lost.jpg"])
    """
    directory = resolve_model_directory(path)
    description = read_description(directory)
    recipe = description.recipe
    has_plugin = "method" in recipe.code or any(
        not isinstance(spec.source.architecture, str) for spec in recipe.encoders.values()
    )
    if has_plugin and not (trust_code or os.environ.get("PETREID_TRUST_CODE") == "1"):
        raise InputError(
            f"{path} holds Python code, which loading it would run. If you trust its author, set "
            "PETREID_TRUST_CODE=1, or pass trust_code=True to load_model."
        )
    weights, directory = read_weights(directory), directory.resolve()
    stored_encoders = list_required_encoders(directory, description, weights)
    cache = cache if isinstance(cache, Cache) else Cache.from_directory(cache)
    return Model(recipe, weights, cache, directory, stored_encoders)


def _select_precision(training_precision: str, device: torch.device) -> str:
    """Return the training precision where the device supports it natively, and otherwise fp32."""
    if training_precision == "int8":
        is_native = supports_int8(device.type)
    elif device.type == "cuda":
        is_native = training_precision != "bf16" or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and training_precision == "bf16" and has_cpu_bf16()
    return training_precision if is_native else "fp32"
