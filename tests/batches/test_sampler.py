from collections import Counter

import numpy as np
import pytest

from petreid.batches.sampler import PKSampler
from petreid.config.overrides import from_dotted


@pytest.mark.parametrize("seed", range(20))
def test_sample_epoch_gives_p_animals_and_k_distinct_views_of_each(seed):
    rng = np.random.default_rng(seed)
    photo_counts, p, k = rng.integers(1, 9, 12), int(rng.integers(2, 12)), int(rng.integers(1, 5))
    row_labels = np.arange(12).repeat(photo_counts)
    settings = from_dotted({"seed": seed, "batch.p": p, "batch.k": k, "augment.views": ["unlimited", 4][seed % 2]})
    batches = PKSampler([np.flatnonzero(row_labels == label) for label in range(12)], settings).sample_epoch(3)

    assert len(row_labels) <= len(batches) * p * k < len(row_labels) + p * k
    for batch in batches:
        assert list(Counter(batch.labels).values()) == [k] * p
        assert [row_labels[view.row] for view in batch.views] == list(batch.labels)
        assert len(set(batch.views)) == p * k
        assert len({view.row for view in batch.views}) == np.minimum(photo_counts[batch.labels[::k]], k).sum()
        assert seed % 2 == 0 or max(view.number for view in batch.views) < 4


def test_sample_epoch_depends_only_on_the_seed_and_the_epoch():
    def sample_views(epoch, **changes):
        sampler = PKSampler(list(np.arange(60).reshape(12, 5)), from_dotted(changes))
        return [batch.views for batch in sampler.sample_epoch(epoch)]

    assert sample_views(2) == sample_views(2, **{"dve.weight": 1, "train.epochs": 7})
    assert sample_views(3) != sample_views(2) != sample_views(2, seed=1)


def test_sample_epoch_repeats_no_view_and_seeds_mostly_overlap():
    def collect_views(seed):
        sampler = PKSampler(list(np.arange(200).reshape(25, 8)), from_dotted({"seed": seed}))
        return [view for epoch in range(30) for batch in sampler.sample_epoch(epoch) for view in batch.views]

    views, other_seed_views = collect_views(1), collect_views(2)
    assert len(set(views)) == len(views)
    assert len(set(views) & set(other_seed_views)) > 0.8 * len(views)
    assert 0.35 < np.mean([view.number % 2 for view in views[:80]]) < 0.65


def test_sample_epoch_does_not_depend_on_earlier_calls():
    fresh, used = (PKSampler(list(np.arange(60).reshape(12, 5)), from_dotted({})) for _ in range(2))
    used.sample_epoch(5)
    assert [batch.views for batch in used.sample_epoch(3)] == [batch.views for batch in fresh.sample_epoch(3)]
