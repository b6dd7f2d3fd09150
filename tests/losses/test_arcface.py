import math

import pytest
import torch
from pytorch_metric_learning.losses import ArcFaceLoss

from petreid.losses.arcface import ArcFace


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return ArcFace(5, 16, margin=0.5, scale=64), torch.randn(12, 16), torch.arange(12) % 5


def test_arcface_matches_equation_3(batch):
    loss, embeddings, labels = batch
    total = 0
    for embedding, label in zip(embeddings, labels, strict=True):
        cosines = [torch.cosine_similarity(embedding, prototype, dim=0) for prototype in loss.prototypes.detach()]
        angles = [math.acos(cosine) for cosine in cosines]
        terms = [math.exp(64 * math.cos(angle + 0.5 * (j == label).item())) for j, angle in enumerate(angles)]
        total -= math.log(terms[label] / sum(terms))
    assert loss(embeddings, labels).item() == pytest.approx(total / 12, rel=1e-5)


def test_arcface_matches_pytorch_metric_learning_including_angles_beyond_pi(batch):
    loss, embeddings, labels = batch
    embeddings[0] = 0.02 * embeddings[0] - loss.prototypes[0].detach()
    reference = ArcFaceLoss(5, 16, margin=0.5, scale=64)
    reference.weight.data = loss.prototypes.data
    torch.testing.assert_close(loss(embeddings, labels), reference(embeddings, labels))


def test_arcface_gradient_is_finite_at_a_prototype(batch):
    loss = batch[0]
    embeddings = loss.prototypes.detach().clone().requires_grad_()
    loss(embeddings, torch.arange(5)).backward()
    assert embeddings.grad.isfinite().all()
