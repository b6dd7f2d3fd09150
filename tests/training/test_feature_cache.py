import torch

from petreid.batches.transforms import View
from petreid.models.backbones import get_frozen_encoder
from petreid.store.cache import Cache
from tests import harness


def test_frozen_encoder_on_another_device_leaves_the_cached_network_on_the_host(pets):
    recipe, cache = harness.plan_test_trial(pets).job.recipe, Cache.from_directory()
    host_network = get_frozen_encoder(recipe, "backbone", cache).network
    copy = get_frozen_encoder(recipe, "backbone", cache, "meta")
    assert {tensor.device.type for tensor in [*copy.parameters(), *copy.buffers()]} == {"meta"}
    assert {tensor.device.type for tensor in host_network.parameters()} == {"cpu"}
    assert get_frozen_encoder(recipe, "backbone", cache).network is host_network


def test_released_encoder_is_restored_on_a_cache_miss(pets):
    features = harness.make_test_method(pets).context.feature_caches["clip"]
    encoder, expected = features.encoder, features.fetch_features([View(0, 987)])
    features.release_encoder()
    assert torch.equal(features.fetch_features([View(0, 987)]), expected)
    assert features.encoder is not encoder
