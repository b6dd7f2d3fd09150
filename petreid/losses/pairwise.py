"""The pair-based losses of the paper's comparison, from pytorch-metric-learning. They have no class prototypes."""

from typing import Any

from pytorch_metric_learning import losses, miners, reducers
from torch import Tensor, nn


class MinedLoss(nn.Module):
    """A loss over the pairs that a miner selects."""

    def __init__(self, loss: nn.Module, miner: nn.Module) -> None:
        super().__init__()
        self.loss, self.miner = loss, miner

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        value: Tensor = self.loss(embeddings, labels, self.miner(embeddings, labels))
        return value


class BatchMeanReducer(reducers.SumReducer):
    """Divides by the batch size. `MeanReducer` would omit the anchors for which the miner found no pair."""

    def forward(self, loss_dict: Any, embeddings: Tensor, labels: Tensor | None) -> Tensor:
        return super().forward(loss_dict, embeddings, labels) / len(embeddings)


def create_triplet_loss(class_count: int, dim: int, *, margin: float) -> nn.Module:
    return MinedLoss(losses.TripletMarginLoss(margin, reducer=reducers.MeanReducer()), miners.BatchHardMiner())


def create_circle_loss(class_count: int, dim: int, *, margin: float, gamma: float) -> nn.Module:
    loss: nn.Module = losses.CircleLoss(margin, gamma)
    return loss


def create_multi_similarity_loss(
    class_count: int, dim: int, *, alpha: float, beta: float, base: float, epsilon: float
) -> nn.Module:
    loss = losses.MultiSimilarityLoss(alpha, beta, base, reducer=BatchMeanReducer())
    return MinedLoss(loss, miners.MultiSimilarityMiner(epsilon))
