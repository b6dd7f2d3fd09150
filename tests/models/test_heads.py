import pytest
import torch

from petreid.models.embedder import make_head
from petreid.models.encoder import pool_top_patches
from tests import harness


def test_pool_top_patches_matches_equation_1():
    patches = torch.randn(3, 20, 8, generator=torch.Generator().manual_seed(0))
    for image_patches, pooled in zip(patches, pool_top_patches(patches, patches.norm(dim=-1), 6), strict=True):
        top = sorted(image_patches, key=torch.norm)[-6:]
        total = sum(patch.norm().exp() for patch in top)
        torch.testing.assert_close(pooled, sum(patch.norm().exp() / total * patch for patch in top))


@pytest.mark.parametrize("method", ["dual_stream", "vit"])
def test_neck_matches_equation_2(pets, method):
    head = make_head(harness.plan_test_trial(pets, {"method": method, "neck.dropout": 0}).job.recipe)
    torch.manual_seed(0)
    backbone, clip, fused = torch.randn(6, 2, 192), torch.randn(6, 2, 192), []
    for (token, part_vector), (pooled, _) in zip(backbone, clip, strict=True):
        streams = [(token + part_vector) / 2]
        if method == "dual_stream":
            projected = head.projection[0].weight @ pooled + head.projection[0].bias
            streams.insert(0, (projected - projected.mean()) / (projected.var(unbiased=False) + 1e-5).sqrt())
        fused.append(head.bottleneck[0].weight @ torch.cat(streams))
    z = torch.stack(fused)
    expected = ((z - z.mean(0)) / (z.var(0, unbiased=False) + 1e-5).sqrt()).clamp(min=0)
    torch.testing.assert_close(head({"backbone": backbone, "clip": clip}), expected, atol=1e-4, rtol=1e-4)
