"""IndivAID's losses: image-text contrastive (Eq. 2 and 3) and batch-hard triplet (Eq. 9)."""

import math

import torch
from torch import Tensor


def compute_contrastive_loss(anchors: Tensor, candidates: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of each anchor over `candidates`, with a uniform target on its positives.

    The logits are unnormalized dot products, as in CLIP-ReID. Unscaled cosines would give a flat softmax.
    """
    is_positive = labels[:, None] == labels
    return -(((anchors @ candidates.T).log_softmax(1) * is_positive).sum(1) / is_positive.sum(1)).mean()


def compute_hard_triplet_loss(features: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return the batch-hard triplet loss on unnormalized features.

    pytorch-metric-learning's miner synchronizes with the GPU, and stage 2 calls this three times per step.
    """
    distances, is_positive = torch.cdist(features, features), labels[:, None] == labels
    hardest_positive = (distances * is_positive).amax(1)
    hardest_negative = distances.masked_fill(is_positive, math.inf).amin(1)
    return (hardest_positive - hardest_negative + margin).relu().mean()
