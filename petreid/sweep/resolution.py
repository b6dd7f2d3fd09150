"""Turns settings into recipes: resolves the plug-ins, weights and precision that they name, and validates them."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import safetensors
from pydantic import ValidationError

from petreid.config.effective_settings import select_effective_settings
from petreid.config.encoder_spec import EncoderSpec, TextEncoderSpec
from petreid.config.overrides import from_dotted
from petreid.config.plugins import Plugin
from petreid.config.precision import resolve_auto_precision
from petreid.config.recipe import Recipe, get_method_entry, load_plugins, validate_recipe
from petreid.config.settings import Precision, Settings
from petreid.cropping.cropper import Cropper
from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.store.cache import Cache
from petreid.store.weights import describe_weights, fetch_hub_file, locate_weights, parse_hub_name

VERSION = 3
"""The version of the cached encoder specs."""
_TOKENIZER_FILE = "tokenizer.json"
_REQUIRED_CLIP_TENSORS = {"visual.proj", "text_projection", "token_embedding.weight"}


class RecipeResolver:
    """Inspects each encoder once, however many trials use it. `precision` is the hardware's fastest float one."""

    def __init__(self, precision: Precision, cache: Cache) -> None:
        self._precision, self._cache = precision, cache
        self._encoder_specs: dict[str, EncoderSpec] = {}

    def resolve_recipe(self, settings: Settings) -> Recipe:
        plugins = load_plugins(settings)
        method = get_method_entry(settings, plugins)
        values = select_effective_settings(settings, method)
        weights = None
        if values.get("weights", "pretrained") != "pretrained":
            weights = _resolve_existing_path("weights", settings.weights)
            if "backbone" in plugins:
                raise InputError(
                    f"weights={settings.weights} applies only to timm backbones. A custom backbone must load its "
                    "weights itself."
                )
            values["weights"] = str(weights)
        for key in {"backbone", "clip"} & values.keys() - plugins.keys():
            values[key] = _normalize_model_name(key, values[key])

        backbone = plugins.get("backbone") or values["clip" if method.is_clip_based else "backbone"]
        encoders = {"backbone": self._get_encoder_spec(backbone, weights, settings)}
        if "clip" in values and not method.is_clip_based:
            encoders["clip"] = self._get_encoder_spec(values["clip"], None, settings)
        if method.reads_all_blocks and settings.join.extra_backbones:
            names = [_normalize_model_name("join.backbones", name) for name in settings.join.extra_backbones]
            values["join.backbones"] = "+".join(names)
            for number, name in enumerate(names, 1):
                encoders[f"join{number}"] = self._get_encoder_spec(name, None, settings)
        if settings.precision == "auto":
            values["precision"] = resolve_auto_precision(self._precision, method, encoders.values())
        text_encoder = None
        if method.is_clip_based or values.get("prompt.weight"):
            text_encoder = resolve_text_encoder(values["clip"], encoders.get("clip", encoders["backbone"]), self._cache)

        cropper = Cropper(settings.crop, settings.detector, self._cache)
        recipe = Recipe(
            settings=from_dotted(values),
            encoders=encoders,
            text=text_encoder,
            code=plugins,
            framing=cropper.key,
            detector_revisions=cropper.revisions,
        )
        validate_recipe(recipe)
        return recipe

    def _get_encoder_spec(self, name: str | Plugin, weights: Path | None, settings: Settings) -> EncoderSpec:
        key = compute_hash(repr(name), str(weights), settings.shape, dict(settings.picture))
        if key not in self._encoder_specs:
            self._encoder_specs[key] = resolve_encoder_spec(name, weights, settings, self._cache)
        return self._encoder_specs[key]


def resolve_encoder_spec(name: str | Plugin, weights: Path | None, settings: Settings, cache: Cache) -> EncoderSpec:
    """Return an encoder's spec, from the cache if possible, so that planning it again does not import torch.

    Plug-ins and local models are inspected every time, because they may read files whose changes cannot be detected.
    """
    cache_path = None
    if isinstance(name, str) and not Path(name).is_absolute():
        key = compute_hash(VERSION, name, str(weights), settings.shape, dict(settings.picture), version("timm"))
        cache_path = cache.get_path("encoder-specs", key)
        with suppress(FileNotFoundError, ValidationError, InputError):
            spec = EncoderSpec.model_validate_json(cache_path.read_bytes())
            if spec.source.weights and locate_weights(spec.source.weights, cache):  # Raises if the weights changed.
                return spec

    from petreid.models.introspection import inspect_encoder

    spec = inspect_encoder(name, weights, settings, cache)
    if cache_path:
        cache.store_file(cache_path, spec.model_dump_json().encode())
    return spec


def resolve_text_encoder(name: str, image_encoder: EncoderSpec, cache: Cache) -> TextEncoderSpec:
    """Return the spec of the text encoder and tokenizer that belong to CLIP's `image_encoder`.

    Both encoders must be in one file, in open_clip's layout, with the tokenizer in the same directory.
    """
    source, weights = image_encoder.source, image_encoder.source.weights
    path = locate_weights(weights, cache) if weights else Path()
    embedding_dim = _read_clip_embedding_dim(path) if path.suffix == ".safetensors" else None
    if weights is None or embedding_dim is None:
        raise InputError(
            f"clip={name} has no text encoder, which this method needs. Name a CLIP with a ViT, such as "
            "vit_base_patch32_clip_quickgelu_224.openai, or a local open_clip_model.safetensors."
        )
    if weights.repository:
        tokenizer_path = fetch_hub_file(weights.repository, _TOKENIZER_FILE, weights.revision)
    else:
        tokenizer_path = path.with_name(_TOKENIZER_FILE)
    if not tokenizer_path.exists():
        raise InputError(f"clip={name} needs its {_TOKENIZER_FILE} in {tokenizer_path.parent}.")
    tokenizer = describe_weights(tokenizer_path, weights.repository, cache)
    quick_gelu = "quickgelu" in str(source.architecture) or source.arguments.get("act_layer") == "quick_gelu"
    return TextEncoderSpec(weights=weights, tokenizer=tokenizer, width=embedding_dim, quick_gelu=quick_gelu)


def _read_clip_embedding_dim(path: Path) -> int | None:
    """Return the dimension of the joint image-text space, or ``None`` if the file lacks either encoder."""
    with safetensors.safe_open(path, "np") as file:
        return file.get_slice("visual.proj").get_shape()[1] if set(file.keys()) >= _REQUIRED_CLIP_TENSORS else None


def _normalize_model_name(key: str, value: str) -> str:
    """Return a timm name, ``hf-hub:OWNER/NAME`` for another repository, or the absolute path of a local model."""
    if hub_name := parse_hub_name(value):
        return hub_name
    value = value.removeprefix("local-dir:")  # timm's prefix for a directory.
    name = value.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    is_path = len(Path(name).parts) > 1 or Path(name).is_file() or Path(name, "config.json").exists()
    return str(_resolve_existing_path(key, value)) if is_path else name


def _resolve_existing_path(key: str, value: str) -> Path:
    path = Path(value).expanduser().absolute()
    if not path.exists():
        raise InputError(f"{key} names {value}, which does not exist.")
    return path
