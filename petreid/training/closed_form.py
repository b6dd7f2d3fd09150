"""The methods that take no gradient step."""

import torch

from petreid.models.clip_text import load_image_projection
from petreid.models.heads import ClipHead, JoinedBlocks, WhitenedToken
from petreid.models.whitening import Whitening
from petreid.store.weights import locate_weights
from petreid.training.method import Method
from petreid.training.whitening import fit_whitenings


class Whitened(Method):
    """Pretrained backbones, whitened on the training animals."""

    head: WhitenedToken | JoinedBlocks

    def fit_closed_form(self) -> None:
        whitenings = [module for module in self.head.modules() if isinstance(module, Whitening)]
        fit_whitenings(whitenings, lambda views: self.collect_features(self.head.extract_streams, views), self.context)


class ClipZeroShot(Method):
    """CLIP's image encoder with its pretrained projection."""

    head: ClipHead

    @torch.no_grad()
    def fit_closed_form(self) -> None:
        weights_path = locate_weights(self.recipe.text_encoder.weights, self.context.cache)
        self.head.projection.copy_(load_image_projection(weights_path))
