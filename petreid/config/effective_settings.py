"""Selection of the settings that affect a trial. All others are excluded from its id and its record."""

from collections.abc import Iterable

from petreid.config.overrides import DEFAULTS, to_dotted
from petreid.config.registry import MethodEntry
from petreid.config.sections import FlatSettings
from petreid.config.settings import Settings

_COMMON_KEYS = ("method", "image_size", "picture", "crop", "precision", "split", "embed.mirror")
_SWITCH_KEYS = ("dve.weight", "prompt.weight")
"""Loss weights that disable the rest of their section when they are 0."""
_FORMAT_1_SECTIONS = {
    "": "method seed backbone weights clip image_size crop precision loss",
    "picture.": "aspect normalise positions",
    "detector.": "model classes confidence table_boxes margin segmenter",
    "parts.": "count norms",
    "neck.": "clip_dim dim dropout relu",
    "arcface.": "margin scale",
    "triplet.": "margin",
    "circle.": "margin gamma",
    "multi_similarity.": "alpha beta base epsilon",
    "dve.": "weight block dim temperature rotation scale shift detach exchange",
    "prompt.": "weight tokens meta_net pooling lr epochs warmup_epochs batch",
    "stage2.": "warmup_epochs first_decay second_decay smoothing identity triplet i2tce i2t t2i",
    "join.": "backbones blocks runs",
    "whitening.": "shrink power emphasis views",
    "embed.": "mirror whiten",
    "batch.": "p k",
    "train.": "epochs frozen_epochs warmup_epochs steps lr backbone_lr weight_decay patience select "
    "min_photos max_photos",
    "augment.": "views flip crop jitter pad erase",
    "split.": "seed published test val folds fold refit queries gallery",
    "cache.": "max_gb",
    "checkpoint.": "seconds",
}
_FORMAT_1_KEYS = {prefix + name for prefix, names in _FORMAT_1_SECTIONS.items() for name in names.split()}
"""Stored trial ids hash these keys even at their defaults. Never add a key here."""


def omit_neutral_settings(values: FlatSettings) -> FlatSettings:
    """Drop each setting that is newer than format 1 and at its default, so that adding a setting changes no id."""
    return {key: value for key, value in values.items() if key in _FORMAT_1_KEYS or value != DEFAULTS[key]}


def select_effective_settings(settings: Settings, method: MethodEntry) -> FlatSettings:
    """Return the settings that `method` reads and that no other setting disables."""
    used_keys, disabled_keys = _list_used_keys(settings, method), _list_disabled_keys(settings, method)
    return {
        key: value
        for key, value in to_dotted(settings).items()
        if _is_covered_by(key, used_keys) and (key in _SWITCH_KEYS or not _is_covered_by(key, disabled_keys))
    }


def _is_covered_by(key: str, names: Iterable[str]) -> bool:
    """Return whether one of `names` is `key` or its section."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _list_used_keys(settings: Settings, method: MethodEntry) -> list[str]:
    keys = [*_COMMON_KEYS, *method.reads]
    if "loss" in keys:
        keys.append(settings.loss)  # Each loss has a section of the same name.
    if settings.crop != "none":
        keys.append("detector")
    if "whitening" in keys or ("embed.whiten" in keys and settings.embed.whiten):
        keys += ["whitening", "train.min_photos", "train.max_photos"]
        if settings.whitening.views > 1:
            keys += ["augment.flip", "augment.crop", "augment.jitter", "augment.pad", "augment.erase"]
    return keys


def _list_disabled_keys(settings: Settings, method: MethodEntry) -> list[str]:
    train, split = settings.train, settings.split
    conditions = {
        ("detector.margin",): settings.crop != "soft",
        ("detector.segmenter",): settings.crop not in ("silhouette", "erased"),
        ("split.fold",): split.folds == 1 or split.refit,
        ("train.patience", "train.select"): split.refit,
        ("train.patience",): train.select == "last",
        ("train.backbone_lr", "train.patience"): not method.is_clip_based and train.frozen_epochs >= train.epochs,
        ("dve",): not settings.dve.weight,
        ("prompt",): not method.is_clip_based and not settings.prompt.weight,
        ("prompt.pooling",): not settings.prompt.meta_net,
    }
    return [key for keys, is_disabled in conditions.items() if is_disabled for key in keys]
