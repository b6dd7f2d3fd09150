import numpy as np
import pytest
from scipy.spatial.distance import cdist

from petreid.errors import InputError
from petreid.evaluation import similarity
from petreid.evaluation.reranking import iter_reranked_blocks, rerank
from petreid.evaluation.retrieval import retrieval_metrics


def compute_reference_distances(query, gallery, k1, k2, weight):
    """Compute the paper's distance naively, with sets and loops."""
    embeddings = np.concatenate([query, gallery])
    distance = cdist(embeddings, embeddings, "cosine")
    distance /= distance.max(axis=1, keepdims=True)
    order = distance.argsort(axis=1)

    def find_reciprocal_set(index, k):
        return {neighbor for neighbor in order[index, : k + 1] if index in order[neighbor, : k + 1]}

    half_sets = [find_reciprocal_set(index, round(k1 / 2)) for index in range(len(embeddings))]
    features = np.zeros_like(distance)
    for index in range(len(embeddings)):
        full_set = find_reciprocal_set(index, k1)
        expansions = [
            half_sets[neighbor]
            for neighbor in full_set
            if 3 * len(half_sets[neighbor] & full_set) > 2 * len(half_sets[neighbor])
        ]
        members = list(full_set.union(*expansions))
        features[index, members] = np.exp(-distance[index, members])
    features /= features.sum(axis=1, keepdims=True)
    features = features[order[:, :k2]].mean(axis=1)
    query_features, gallery_features = features[: len(query), None], features[None, len(query) :]
    jaccard = 1 - np.minimum(query_features, gallery_features).sum(axis=2) / np.maximum(
        query_features, gallery_features
    ).sum(axis=2)
    return (1 - weight) * jaccard + weight * distance[: len(query), len(query) :]


def generate_clusters(seed, query_count, gallery_count):
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(12, 16))
    return [centers[np.arange(count) % 12] + rng.normal(size=(count, 16)) for count in (query_count, gallery_count)]


@pytest.mark.parametrize(("query_count", "gallery_count"), [(40, 90), (1, 30), (3, 2), (1, 1)])
@pytest.mark.parametrize(("k1", "k2", "weight"), [(20, 6, 0.3), (5, 1, 0.1), (1, 9, 0.5), (500, 6, 0.3)])
def test_rerank_matches_dense_reference(monkeypatch, query_count, gallery_count, k1, k2, weight):
    monkeypatch.setattr(similarity, "TILE_SIZE", 37)
    query, gallery = generate_clusters(k1, query_count, gallery_count)
    expected = compute_reference_distances(query, gallery, k1, k2, weight)
    options = {"k1": k1, "k2": k2, "original_weight": weight}

    scores = np.concatenate(list(iter_reranked_blocks(*similarity.validate_embeddings(query, gallery), **options)))
    top = rerank(query, gallery, top=10, **options)

    np.testing.assert_allclose(1 - scores, expected, atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(expected, top, axis=1), np.sort(expected)[:, :10], atol=1e-5)


def test_rerank_improves_map():
    query, gallery = generate_clusters(0, 60, 180)
    is_genuine = rerank(query, gallery, top=500) % 12 == np.arange(60)[:, None] % 12
    precision = is_genuine.cumsum(axis=1) / np.arange(1, 181)
    baseline_map = retrieval_metrics(query, gallery, np.arange(60) % 12, np.arange(180) % 12).map
    assert precision[is_genuine].mean() > baseline_map + 0.03


def test_rerank_returns_permutation_for_equal_embeddings():
    ranked = rerank(np.ones((3, 4)), np.ones((40, 4)))
    assert (np.sort(ranked) == np.arange(40)).all()


def test_rerank_accepts_empty_query():
    assert rerank(np.empty((0, 4)), np.eye(4)).shape == (0, 4)


@pytest.mark.parametrize(
    ("gallery", "options", "message"),
    [
        (np.empty((0, 4)), {}, "empty"),
        (np.eye(4), {"top": 0}, "top"),
        (np.eye(4), {"k1": 0}, "k1"),
        (np.eye(4), {"k2": 0}, "k2"),
        (np.eye(4), {"original_weight": 2}, "original_weight.*got 2"),
    ],
)
def test_rerank_error_names_invalid_parameter(gallery, options, message):
    with pytest.raises(InputError, match=message):
        rerank(np.eye(4), gallery, **options)
