"""Presets: named sets of overrides of the default settings."""

from dataclasses import dataclass, field

from petreid.config.overrides import DEFAULTS, from_dotted
from petreid.config.sections import FlatSettings
from petreid.config.settings import Settings
from petreid.errors import InputError, format_suggestion

MethodOverrides = dict[tuple[str, ...], FlatSettings]


@dataclass(frozen=True)
class Preset:
    settings: FlatSettings = field(default_factory=dict)
    by_method: MethodOverrides = field(default_factory=dict)
    """Additional overrides, each for a group of methods."""


_CLIP_METHODS = ("clip_zs", "clip_ft", "clip_reid", "indivaid")
_INDIVAID: FlatSettings = {
    "image_size": 256,
    "picture.aspect": 0.5,
    "picture.normalise": "half",
    "picture.positions": "bilinear",
    "augment.views": "unlimited",
    "augment.crop": 0.0,
    "augment.jitter": 0.0,
    "augment.pad": 10,
    "augment.erase": 0.5,
    "batch.p": 8,
    "train.epochs": 60,
    "train.backbone_lr": 5e-6,
    "train.weight_decay": 1e-4,
    "train.select": "last",
}
_JOINED: FlatSettings = {"whitening.shrink": 8.0, "whitening.power": 1.0, "whitening.emphasis": "auto"}
_FULL_SIZE: MethodOverrides = {
    ("resnet",): {"backbone": "resnet50.a1_in1k"},
    _CLIP_METHODS: _INDIVAID,
    ("joined",): _JOINED,
}

_SMALL_ENCODERS = {
    "backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "clip": "vit_base_patch32_clip_quickgelu_224.openai",
}
_REDUCED_SIZE: MethodOverrides = _FULL_SIZE | {("resnet",): {"backbone": "resnet18.a1_in1k"}}
_SHORT_SCHEDULE: FlatSettings = {
    "train.backbone_lr": 1e-5,
    "prompt.lr": 2e-3,
    "prompt.warmup_epochs": 1,
    "stage2.warmup_epochs": 0,
}

PRESETS = {
    "paper": Preset(by_method=_FULL_SIZE),
    "small": Preset(
        _SMALL_ENCODERS
        | {
            "image_size": 128,
            "augment.views": 4,
            "train.epochs": 20,
            "train.warmup_epochs": 2,
            "train.patience": 5,
            "train.lr": 1e-3,
            "train.backbone_lr": 3e-5,
        },
        _REDUCED_SIZE | {_CLIP_METHODS: _INDIVAID | _SHORT_SCHEDULE | {"prompt.epochs": 5, "train.epochs": 10}},
    ),
    "demo": Preset(
        _SMALL_ENCODERS
        | {
            "image_size": 64,
            "augment.views": 2,
            "batch.p": 8,
            "batch.k": 3,
            "train.epochs": 6,
            "train.frozen_epochs": 3,
            "train.warmup_epochs": 1,
            "train.steps": 5,
            "train.lr": 1e-3,
            "train.backbone_lr": 2e-4,
        },
        _REDUCED_SIZE
        | {
            _CLIP_METHODS: _INDIVAID
            | _SHORT_SCHEDULE
            | {"image_size": 128, "augment.pad": 5, "prompt.epochs": 1, "train.epochs": 2}
        },
    ),
    "fast": Preset({"method": "joined"}, _FULL_SIZE),
    "best": Preset(
        {"method": "joined"},
        _FULL_SIZE | {("joined",): _JOINED | {"join.backbones": "vit_base_patch14_reg4_dinov2.lvd142m"}},
    ),
}


def apply_preset(name: str, overrides: FlatSettings) -> Settings:
    """Return the settings of preset `name` with `overrides` applied. A value of ``None`` keeps the preset's."""
    if name not in PRESETS:
        raise InputError(f"There is no preset '{name}'.{format_suggestion(name, PRESETS)}")
    preset = PRESETS[name]
    user_overrides = {key: value for key, value in overrides.items() if value is not None}
    method = (DEFAULTS | preset.settings | user_overrides)["method"]
    method_overrides = next((values for methods, values in preset.by_method.items() if method in methods), {})
    return from_dotted(preset.settings | method_overrides | user_overrides)
