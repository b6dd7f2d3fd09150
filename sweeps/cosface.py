"""A loss of your own, as own_loss.py uses it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot


class CosFace(nn.Module):
    """A loss takes the number of animals and the embedding's width. Its keyword-only arguments are its settings."""

    def __init__(self, classes: int, dim: int, *, margin: float = 0.35, scale: float = 64.0) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(nn.init.xavier_uniform_(torch.empty(classes, dim)))
        self.margin, self.scale = margin, scale

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        cosines = normalize(embeddings) @ normalize(self.prototypes).T
        return cross_entropy(self.scale * (cosines - self.margin * one_hot(labels, len(self.prototypes))), labels)
