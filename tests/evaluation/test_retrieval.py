import tracemalloc

import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN

from petreid.errors import InputError
from petreid.evaluation import similarity
from petreid.evaluation.retrieval import retrieval_metrics


def generate_clusters(seed, identity_count, query_count=40, photo_count=150):
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(identity_count, 16))
    query_ids, gallery_ids = rng.integers(identity_count, size=query_count), np.arange(photo_count) % identity_count
    query, gallery = (centers[ids] + 1.5 * rng.normal(size=(len(ids), 16)) for ids in (query_ids, gallery_ids))
    return query, gallery, query_ids, gallery_ids


@pytest.mark.parametrize("identity_count", [3, 30, 150])
@pytest.mark.parametrize("seed", range(3))
def test_retrieval_metrics_match_pytorch_metric_learning(seed, identity_count):
    query, gallery, query_ids, gallery_ids = arrays = generate_clusters(seed, identity_count)
    knn = CustomKNN(CosineSimilarity())
    calculator = AccuracyCalculator(("mean_average_precision", "precision_at_1"), knn_func=knn)
    expected = calculator.get_accuracy(query, query_ids, gallery, gallery_ids)
    nearest = knn(torch.tensor(query), 10, torch.tensor(gallery), False)[1].numpy()

    result = retrieval_metrics(*arrays)

    assert result.map == pytest.approx(expected["mean_average_precision"], abs=1e-6)
    assert result.rank(1) == pytest.approx(expected["precision_at_1"])
    for k in (5, 10):
        assert result.rank(k) == (gallery_ids[nearest[:, :k]] == query_ids[:, None]).any(axis=1).mean()


def test_retrieval_metrics_are_invariant_to_block_size_scale_and_type(monkeypatch):
    query, gallery, *ids = generate_clusters(0, 30)
    expected = retrieval_metrics(query, gallery, *ids)
    monkeypatch.setattr(similarity, "MAX_BLOCK_ELEMENTS", 1000)
    monkeypatch.setattr(similarity, "TILE_SIZE", 7)
    scaled = torch.tensor(gallery * np.arange(1, 151)[:, None], dtype=torch.float32)

    actual = retrieval_metrics(query.tolist(), scaled, ids[0].tolist(), torch.tensor(ids[1]))

    np.testing.assert_array_equal(actual.ap, expected.ap)


@pytest.mark.parametrize("row", [np.zeros(512), np.random.default_rng(0).normal(size=512)])
@pytest.mark.parametrize("photo_count", [1, 20])
def test_retrieval_metrics_rank_matches_last_for_collapsed_embeddings(row, photo_count):
    ids = np.arange(7 * photo_count) % 7
    result = retrieval_metrics(np.tile(row, (7, 1)), np.tile(row, (len(ids), 1)), range(7), ids)
    assert result.first.tolist() == [6 * photo_count + 1] * 7


def test_retrieval_metrics_exclude_unmatched_queries_from_means():
    result = retrieval_metrics([[1, 0], [0, 1]], [[1, 0.5], [1, 0]], ["007", "7"], ["007", "Rex"])
    assert (result.map, result.rank(1), result.rank(50), result.queries, result.unmatched) == (0.5, 0, 1, 1, 1)


def test_retrieval_metrics_exclude_only_same_identity_in_same_group():
    gallery = [[1, 0], [1, 0.1], [1, 0.2]]
    arrays = [[1, 0], [1, 0]], gallery, ["a", "a"], ["a", "b", "a"]
    result = retrieval_metrics(*arrays, query_groups=["v", None], gallery_groups=["v", "v", None])
    assert result.ap.tolist() == pytest.approx([1 / 2, (1 + 2 / 3) / 2])


def test_retrieval_metrics_use_bounded_memory(monkeypatch):
    monkeypatch.setattr(similarity, "MAX_BLOCK_ELEMENTS", 2**16)
    arrays = generate_clusters(0, 500, query_count=1000, photo_count=10_000)
    tracemalloc.start()
    retrieval_metrics(*arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 10_000 * 4 / 10


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([[1, np.nan]], [[1, 0]], [1], [1]), "Row 0 of the query embeddings contains NaN"),
        (([1, 0], [[1, 0]], [1], [1]), "one row per photo"),
        (([[1, 0]], [[1, 0, 0]], [1], [1]), "same dimension, got 2 and 3"),
        (([[1, 0]], [[1, 0]], [1], [1, 2]), "gallery_ids must have one label"),
        (([[1, 0]], [[1, 0]], [1], ["1"]), "No value of query_ids occurs in gallery_ids"),
    ],
)
def test_retrieval_metrics_error_names_invalid_array(arrays, message):
    with pytest.raises(InputError, match=message):
        retrieval_metrics(*arrays)
