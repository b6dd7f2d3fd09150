"""From encoder readouts to embeddings: the recipe's head, and the optional whitening after it."""

from functools import cached_property
from pkgutil import resolve_name

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from petreid.config.recipe import Recipe
from petreid.models.whitening import Whitening
from petreid.runtime.device import seed_rng


def make_head(recipe: Recipe) -> nn.Module:
    """Create a seeded head. A plug-in method may supply its class as the attribute `Head`."""
    custom_head = getattr(recipe.code["method"].load_object(), "Head", None) if "method" in recipe.code else None
    with seed_rng(recipe.settings.seed, "head"):
        head: nn.Module = (custom_head or resolve_name(recipe.method.head))(recipe)
    return head


class Embedder(nn.Module):
    """Maps the encoders' readouts to unit embeddings. A trial's method and a saved model both subclass it."""

    STATE_PREFIXES = ("head.", "whitening.")
    """The prefixes of its keys in a state dict."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.head = recipe, make_head(recipe)
        self.whitening = Whitening(self.embedding_dim) if recipe.settings.embed.whiten else None

    @cached_property
    def embedding_dim(self) -> int:
        dummy_readouts = {name: torch.ones(1, *self.recipe.get_readout_shape(name)) for name in self.recipe.encoders}
        return len(make_head(self.recipe).eval()(dummy_readouts)[0])

    def embed_readouts(self, view_readouts: list[dict[str, Tensor]]) -> Tensor:
        """Return unit embeddings: the head's outputs, averaged over the views and optionally whitened.

        `view_readouts` has the readouts of a batch of images and, with `embed.mirror`, those of their flips.
        """
        merged = normalize(torch.stack([normalize(self.head(readouts)) for readouts in view_readouts]).sum(0))
        return merged if self.whitening is None else self.whitening.whiten_features(merged)
