"""ArcFace, Eq. 3 of the dual-stream paper.

pytorch-metric-learning's version has an infinite gradient where an embedding equals its prototype, and synchronizes
with the GPU.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize


class ArcFace(nn.Module):
    def __init__(self, class_count: int, dim: int, *, margin: float, scale: float) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(nn.init.xavier_uniform_(torch.empty(class_count, dim)))
        self.margin, self.scale = margin, scale

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        cosines = normalize(embeddings) @ normalize(self.prototypes).T
        target_cosines = cosines.gather(1, labels[:, None]).clamp(-1 + 1e-6, 1 - 1e-6)
        angle = target_cosines.acos() + self.margin
        # The cosine increases beyond π, which would reward a larger angle, so there the margin is a fixed penalty.
        penalized = torch.where(angle <= math.pi, angle.cos(), target_cosines - self.margin * math.sin(self.margin))
        return cross_entropy(self.scale * cosines.scatter(1, labels[:, None], penalized), labels)
