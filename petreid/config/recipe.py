"""Recipes: settings with every reference resolved, so that they define the same model on any machine."""

from pathlib import Path

from pydantic import BaseModel

from petreid.config.effective_settings import omit_neutral_settings, select_effective_settings
from petreid.config.encoder_spec import EncoderSpec, TextEncoderSpec, WeightsFile
from petreid.config.plugins import Plugin, is_plugin_reference
from petreid.config.registry import LOSSES, METHODS, MethodEntry
from petreid.config.sections import FlatSettings, PartsSettings
from petreid.config.settings import Settings
from petreid.errors import InputError, format_suggestion
from petreid.hashing import compute_hash

VERSION = 2
"""Increment it when the same recipe would train a different model. The golden loss curve test detects that."""
MAX_DVE_PATCHES = 56 * 56
"""DVE compares all pairs of patches, so its memory is quadratic in their number."""

_STAGE_TWO_TERMS = ("identity", "triplet", "i2tce", "i2t", "t2i")


class Recipe(BaseModel, frozen=True):
    """Everything that determines a trial's model, except for its data."""

    settings: Settings
    """The precision is resolved, and settings that have no effect are reset to their defaults."""
    encoders: dict[str, EncoderSpec]
    """`backbone` first, then either `clip` or the extra backbones of `joined`, as `join1`, `join2` and so on."""
    text: TextEncoderSpec | None = None
    code: dict[str, Plugin] = {}
    """The plug-ins, by setting key."""
    framing: str
    """A hash of the cropping configuration, including the detector's weights."""
    detector_revisions: dict[str, str] = {}
    """The commit of the detector's and the segmenter's Hugging Face repository, by repository name."""
    color_profiles: bool = True
    """Whether photos are converted from their color profiles to sRGB. Models stored without it ignore them."""

    @property
    def method(self) -> MethodEntry:
        return get_method_entry(self.settings, self.code)

    @property
    def frozen_epochs(self) -> int:
        """The number of initial epochs in which the backbone is frozen. IndivAID calls them stage 1."""
        if self.method.is_clip_based:
            return self.settings.prompt.epochs * self.has_prompts
        return self.settings.train.frozen_epochs

    @property
    def epochs(self) -> int:
        return self.settings.train.epochs + self.frozen_epochs * self.method.is_clip_based

    @property
    def unfreezes(self) -> bool:
        return self.method.trains and self.epochs > self.frozen_epochs

    @property
    def has_prompts(self) -> bool:
        return "prompt.epochs" in self.method.reads or bool(self.settings.prompt.weight)

    @property
    def text_encoder(self) -> TextEncoderSpec:
        assert self.text is not None
        return self.text

    @property
    def weight_files(self) -> list[WeightsFile]:
        """The files that a machine must have, or download, to run this recipe."""
        weights = [spec.source.weights for spec in self.encoders.values() if spec.source.weights]
        return [*weights, self.text.tokenizer] if self.text else weights

    def get_parts_settings(self, encoder: str) -> PartsSettings:
        """Return the defaults for all encoders but the backbone, so that their features do not depend on `parts.*`."""
        return self.settings.parts if encoder == "backbone" else PartsSettings()

    def get_readout_shape(self, encoder: str) -> tuple[int, ...]:
        """Return the shape of an encoder's output for one image."""
        spec = self.encoders[encoder]
        return (spec.depth, 2, spec.width) if self.method.reads_all_blocks else (2, spec.width)

    def get_effective_settings(self) -> FlatSettings:
        """Return the settings for the trial record, in which files are identified by name and hash instead of path."""
        values = omit_neutral_settings(select_effective_settings(self.settings, self.method))
        backbone, *other_encoders = self.encoders.values()
        for key in {"backbone", "weights", "clip"} & values.keys():
            values[key] = _to_portable_name(values[key], self.encoders.get(key, backbone))
        if extra_backbones := self.settings.join.extra_backbones:
            values["join.backbones"] = "+".join(map(_to_portable_name, extra_backbones, other_encoders))
        for key, plugin in self.code.items():
            values |= {key: plugin.label} | {f"own.{name}": value for name, value in plugin.options.items()}
        return values

    def compute_trial_id(self, training_key: str) -> str:
        """Return the id of the trial with this recipe and the training and validation data of `training_key`.

        The `split.*` and `detector.*` settings are hashed only indirectly, through `training_key` and `framing`.
        """
        values = {
            key: value
            for key, value in self.get_effective_settings().items()
            if not key.startswith(("split.", "detector."))
        }
        encoder_keys = {name: spec.key for name, spec in self.encoders.items()}
        sources = {key: plugin.source for key, plugin in self.code.items()}
        tokenizer_hash = self.text and self.text.tokenizer.sha256
        return compute_hash(VERSION, values, encoder_keys, tokenizer_hash, sources, self.framing, training_key)[:12]


def load_plugins(settings: Settings) -> dict[str, Plugin]:
    """Return the plug-ins that `settings` use, by setting key. Reject an unknown method or loss."""
    plugins = {}
    for key, registry in (("method", METHODS), ("loss", LOSSES), ("backbone", None)):
        value = getattr(settings, key)
        if is_plugin_reference(value):
            plugins[key] = Plugin.from_reference(value, settings.own)
        elif registry and value not in registry:
            raise InputError(f"There is no {key} '{value}'.{format_suggestion(value, registry)}")
    used_keys = ("method", *get_method_entry(settings, plugins).reads)
    return {key: plugin for key, plugin in plugins.items() if key in used_keys}


def get_method_entry(settings: Settings, plugins: dict[str, Plugin]) -> MethodEntry:
    """Return the method's registry entry. A plug-in method uses the entry that its `like` attribute names."""
    if "method" not in plugins:
        return METHODS[settings.method]
    like = getattr(plugins["method"].load_object(), "like", None)
    if like not in METHODS:
        raise InputError(f"method={settings.method} should subclass petreid.training.fine_tuning.FineTuning.")
    return METHODS[like]


def validate_recipe(recipe: Recipe) -> None:
    """Raise `InputError` if the settings conflict with each other or with the encoders, before any training."""
    settings, backbone = recipe.settings, recipe.encoders["backbone"]
    if settings.method == "resnet" and not backbone.convolutional:
        raise InputError(f"method=resnet needs a convolutional backbone, not {settings.backbone}. Use method=vit.")
    if "parts" in recipe.method.reads:
        _validate_parts(settings, backbone)
    if not recipe.method.trains:
        return
    if settings.precision == "int8":
        raise InputError(
            f"method={settings.method} cannot train with precision=int8. Train it in another precision, and then "
            "pass --int8 to petreid export, embed or index."
        )
    _validate_losses(recipe)
    if recipe.has_prompts and not (recipe.frozen_epochs and recipe.unfreezes):
        raise InputError(
            f"prompt.weight={settings.prompt.weight} needs train.frozen_epochs above 0 and below "
            f"train.epochs={settings.train.epochs}, got {settings.train.frozen_epochs}. Prompts are trained in the "
            "frozen epochs and supervise the later ones."
        )
    if settings.dve.weight:
        _validate_dve(settings, backbone)


def _validate_parts(settings: Settings, backbone: EncoderSpec) -> None:
    # Up to the default count is always valid: a backbone with fewer patches pools all of them.
    if settings.parts.count > max(backbone.patches, PartsSettings().count):
        raise InputError(
            f"parts.count is {settings.parts.count}, but {_describe_backbone(settings)} gives {backbone.patches} "
            "patches. Lower parts.count or raise image_size."
        )
    if settings.parts.norms == "before" and not backbone.blocks:
        raise InputError(
            f"parts.norms=before needs the blocks of {settings.backbone}, which it does not expose. "
            "Use parts.norms=after."
        )


def _validate_losses(recipe: Recipe) -> None:
    settings = recipe.settings
    if recipe.method.is_clip_based and settings.stage2.triplet:
        _require_positive_pairs(settings, "The triplet loss", "set stage2.triplet=0")
    if settings.loss in LOSSES and LOSSES[settings.loss].needs_pairs:
        _require_positive_pairs(settings, f"loss={settings.loss}", "use loss=arcface")
    if recipe.method.is_clip_based and not any(
        recipe.get_effective_settings().get(f"stage2.{term}") for term in _STAGE_TWO_TERMS
    ):
        raise InputError(
            f"method={settings.method} has nothing to learn from: all its stage2 loss weights are 0. "
            "Set one, such as stage2.identity, above 0."
        )


def _require_positive_pairs(settings: Settings, loss_name: str, alternative: str) -> None:
    for key, value in (("batch.k", settings.batch.k), ("train.max_photos", settings.train.max_photos)):
        if value == 1:
            raise InputError(
                f"{loss_name} cannot learn with {key}=1: it needs two photos of an animal in a batch. "
                f"Raise {key}, or {alternative}."
            )


def _validate_dve(settings: Settings, backbone: EncoderSpec) -> None:
    if not backbone.blocks:
        raise InputError(
            f"dve.weight={settings.dve.weight} needs the blocks of {settings.backbone}, which it does not expose. "
            "Use another backbone, or set dve.weight=0."
        )
    valid_blocks = [
        index for index, (_, height, width) in enumerate(backbone.blocks) if 4 <= height * width <= MAX_DVE_PATCHES
    ]
    if settings.dve.block not in valid_blocks:
        raise InputError(
            f"dve.block cannot be {settings.dve.block}: {_describe_backbone(settings)} has {len(backbone.blocks)} "
            f"blocks, and those with 4 to {MAX_DVE_PATCHES} patches are {', '.join(map(str, valid_blocks)) or 'none'}."
        )


def _describe_backbone(settings: Settings) -> str:
    return f"{settings.backbone} at image_size={settings.image_size}"


def _to_portable_name(name: str, spec: EncoderSpec) -> str:
    """Replace an absolute path with its file name and a hash of the weights."""
    return f"{Path(name).name}@{spec.fingerprint[:8]}" if Path(name).is_absolute() else name
