import math

import pytest
import torch

from petreid.losses import pairwise

EMBEDDINGS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 4


def iter_anchor_cosines(embeddings):
    """Yield each anchor's cosine similarities to its positives and to its negatives."""
    for i in range(12):
        cosines = {j: torch.cosine_similarity(embeddings[i], embeddings[j], dim=0).item() for j in range(12) if j != i}
        yield [[c for j, c in cosines.items() if (LABELS[j] == LABELS[i]) == same] for same in (True, False)]


def compute_naive_triplet(positives, negatives):
    return max(0, math.sqrt(2 - 2 * min(positives)) - math.sqrt(2 - 2 * max(negatives)) + 0.3)


def compute_naive_circle(positives, negatives):
    positive_sum = sum(math.exp(-64 * max(0, 1.25 - s) * (s - 0.75)) for s in positives)
    return math.log1p(positive_sum * sum(math.exp(64 * max(0, s + 0.25) * (s - 0.25)) for s in negatives))


def compute_naive_multi_similarity(positives, negatives):
    positive_sum = sum(math.exp(-2 * (s - 0.5)) for s in positives if s - 0.1 < max(negatives))
    negative_sum = sum(math.exp(50 * (s - 0.5)) for s in negatives if s + 0.1 > min(positives))
    return math.log1p(positive_sum) / 2 + math.log1p(negative_sum) / 50


@pytest.mark.parametrize(
    ("loss", "naive_loss"),
    [
        (pairwise.create_triplet_loss(4, 4, margin=0.3), compute_naive_triplet),
        (pairwise.create_circle_loss(4, 4, margin=0.25, gamma=64), compute_naive_circle),
        (
            pairwise.create_multi_similarity_loss(4, 4, alpha=2, beta=50, base=0.5, epsilon=0.1),
            compute_naive_multi_similarity,
        ),
    ],
)
def test_pairwise_loss_matches_a_naive_loop(loss, naive_loss):
    expected = sum(naive_loss(*cosines) for cosines in iter_anchor_cosines(EMBEDDINGS)) / 12
    assert loss(EMBEDDINGS, LABELS).item() == pytest.approx(expected, rel=1e-4)


def test_multi_similarity_averages_over_anchors_without_mined_pairs_too():
    embeddings = torch.eye(4)[LABELS.clamp(max=2)] + 0.05 * EMBEDDINGS  # Only labels 2 and 3 overlap.
    anchor_losses = [compute_naive_multi_similarity(*cosines) for cosines in iter_anchor_cosines(embeddings)]
    assert anchor_losses.count(0) == 6
    loss = pairwise.create_multi_similarity_loss(4, 4, alpha=2, beta=50, base=0.5, epsilon=0.1)
    assert loss(embeddings, LABELS).item() == pytest.approx(sum(anchor_losses) / 12, rel=1e-4)


def test_multi_similarity_is_differentiable_when_no_pair_is_mined():
    embeddings = torch.eye(4)[LABELS].requires_grad_()
    value = pairwise.create_multi_similarity_loss(4, 4, alpha=2, beta=50, base=0.5, epsilon=0.1)(embeddings, LABELS)
    value.backward()
    assert value.item() == 0
    assert not embeddings.grad.any()
