import pytest
import torch
from pytorch_metric_learning import distances, losses, miners, reducers

from petreid.losses.indivaid import compute_contrastive_loss, compute_hard_triplet_loss


@pytest.mark.parametrize("seed", range(5))
def test_contrastive_loss_matches_equation_2_with_multiple_positives(seed):
    torch.manual_seed(seed)
    images, texts, labels = torch.randn(9, 5), torch.randn(9, 5), torch.randint(4, (9,))
    terms = []
    for image, label in zip(images, labels, strict=True):
        total = sum((image @ text).exp() for text in texts)
        terms.append(torch.stack([-((image @ text).exp() / total).log() for text in texts[labels == label]]).mean())
    torch.testing.assert_close(compute_contrastive_loss(images, texts, labels), torch.stack(terms).mean())


@pytest.mark.parametrize("seed", range(5))
def test_hard_triplet_loss_matches_pytorch_metric_learning(seed):
    torch.manual_seed(seed)
    features, labels = 3 * torch.randn(32, 6), torch.arange(32) // 4
    features[1] = features[0]
    features.requires_grad_()
    distance = distances.LpDistance(normalize_embeddings=False)
    reference = losses.TripletMarginLoss(0.3, distance=distance, reducer=reducers.MeanReducer())
    actual = compute_hard_triplet_loss(features, labels, 0.3)
    triplets = miners.BatchHardMiner(distance=distance)(features, labels)
    torch.testing.assert_close(actual, reference(features, labels, triplets))
    assert torch.autograd.grad(actual, features)[0].isfinite().all()
