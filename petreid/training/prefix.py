"""A trial's prefix: its frozen epochs, which other trials can branch from. This module does not import torch."""

from petreid.config.overrides import DEFAULTS, from_dotted, to_dotted
from petreid.config.recipe import Recipe

_UNFROZEN_KEYS = ("train.backbone_lr", "train.patience", "dve.detach")
"""The settings that take effect only at the unfreeze."""
_STAGE_TWO_KEYS = ("stage2.", "triplet.", "batch.", "augment.", "train.epochs", "train.steps")
"""The further settings that stage 1 of IndivAID and CLIP-ReID does not read."""
_LOSS_WEIGHT_KEYS = ("dve.weight", "prompt.weight")
"""In the frozen epochs, these only turn a loss on: see `FineTuning.end_prefix`."""


def compute_prefix_key(recipe: Recipe) -> str | None:
    """Return a hash that is equal for recipes with equal frozen epochs, or ``None`` if there are none to share.

    A plug-in method could read any setting in any epoch, so it shares nothing.
    """
    if "method" in recipe.code or not (recipe.unfreezes and recipe.frozen_epochs):
        return None
    values = to_dotted(recipe.settings)
    unread_keys = _UNFROZEN_KEYS + _STAGE_TWO_KEYS * recipe.method.is_clip_based
    values |= {key: default for key, default in DEFAULTS.items() if key.startswith(unread_keys)}
    values |= {key: 1.0 for key in _LOSS_WEIGHT_KEYS if values[key]}
    return recipe.model_copy(update={"settings": from_dotted(values)}).compute_trial_id("prefix")
