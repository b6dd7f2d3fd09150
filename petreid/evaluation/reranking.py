"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), with every photo-by-photo matrix kept sparse."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from petreid.errors import InputError
from petreid.evaluation.similarity import Embeddings, Floats, Ints, iter_similarity_blocks, validate_embeddings

K1, K2, ORIGINAL_WEIGHT = 20, 6, 0.3

_ROW_CHUNK_SIZE = 32
"""The rows processed at once by steps that allocate several arrays as wide as the gallery."""
_PAIR_CHUNK_SIZE = 256
"""The embedding pairs gathered at once, few enough to fit in the CPU cache."""


def rerank(
    query: ArrayLike,
    gallery: ArrayLike,
    top: int = 100,
    *,
    k1: int = K1,
    k2: int = K2,
    original_weight: float = ORIGINAL_WEIGHT,
) -> Ints:
    """Rank the gallery for each query with k-reciprocal re-ranking (Zhong et al., CVPR 2017).

    The queries are also neighbors of one another, so a query's result depends on the other queries in the call.

    Args:
        query: Embeddings of shape ``(query_count, embedding_dim)``. They need not be normalized.
        gallery: Embeddings of shape ``(gallery_count, embedding_dim)``.
        top: The number of gallery indices to return per query.
        k1: The neighborhood size of the k-reciprocal sets.
        k2: The neighborhood size of the local query expansion.
        original_weight: The paper's lambda: the weight of the original distance against the Jaccard distance. At 1,
            the ranking is by cosine similarity alone.

    Returns:
        Gallery indices of shape ``(query_count, min(top, gallery_count))``, nearest first.

    Raises:
        InputError: If the embeddings are malformed, the gallery is empty, or a parameter is out of range.

    Example:
        >>> indices = petreid.rerank(query_embeddings, gallery_embeddings, top=10)
    """
    if top < 1:
        raise InputError(f"top must be at least 1, got {top}.")
    query_embeddings, gallery_embeddings = validate_embeddings(query, gallery)
    blocks = iter_reranked_blocks(query_embeddings, gallery_embeddings, k1=k1, k2=k2, original_weight=original_weight)
    empty = np.empty((0, min(top, len(gallery_embeddings))), np.intp)
    return np.concatenate([empty, *(_select_top_k(block, top) for block in blocks)])


def iter_reranked_blocks(
    query: Embeddings, gallery: Embeddings, *, k1: int = K1, k2: int = K2, original_weight: float = ORIGINAL_WEIGHT
) -> Iterator[Floats]:
    """Yield 1 minus the re-ranked distance of consecutive queries to the whole gallery."""
    if k1 < 1:
        raise InputError(f"k1 must be at least 1, got {k1}.")
    if k2 < 1:
        raise InputError(f"k2 must be at least 1, got {k2}.")
    if not 0 <= original_weight <= 1:
        raise InputError(f"original_weight must be between 0 and 1, got {original_weight}.")
    if not len(gallery):
        raise InputError("gallery is empty, so there is nothing to rank.")
    if not len(query):
        return
    embeddings = np.concatenate([query[:], gallery[:]])
    neighbors, max_distances = _find_neighbors(embeddings, max(k1 + 1, k2))
    features = _compute_reciprocal_features(_expand_reciprocal_sets(neighbors, k1), embeddings, max_distances)
    local_neighbors = neighbors[:, :k2]  # Local query expansion averages their features.
    features = (_build_adjacency(local_neighbors) @ features / local_neighbors.shape[1]).astype(np.float32)
    inverted_index = features[len(query) :].T.tocsr()

    start = 0
    for block in iter_similarity_blocks(query, gallery):
        for similarities in _iter_row_chunks(block):
            rows = slice(start, start := start + len(similarities))
            intersections = _compute_intersections(features[rows], inverted_index)
            original_scores = 1 - (1 - similarities) / max_distances[rows, None]
            # Each feature sums to 1, so the union in the Jaccard similarity is 2 minus the intersection.
            yield original_weight * original_scores + (1 - original_weight) * intersections / (2 - intersections)


def _iter_row_chunks(block: Floats) -> Iterator[Floats]:
    return (block[start : start + _ROW_CHUNK_SIZE] for start in range(0, len(block), _ROW_CHUNK_SIZE))


def _select_top_k(scores: Floats, k: int) -> Ints:
    """Return the column indices of each row's `k` largest scores, in descending order of score."""
    k = min(k, scores.shape[1])
    indices = np.sort(np.argpartition(scores, -k, axis=1)[:, -k:], axis=1)
    order = np.argsort(-np.take_along_axis(scores, indices, axis=1), axis=1, kind="stable")
    return np.take_along_axis(indices, order, axis=1)


def _find_neighbors(embeddings: Floats, k: int) -> tuple[Ints, Floats]:
    """Return each row's `k` nearest neighbors, itself first, and its maximum distance, which scales its distances."""
    validated = Embeddings(embeddings, "photo")
    neighbors, max_distances, start = [], [], 0
    for block in iter_similarity_blocks(validated, validated):
        max_distances.append(1 - block.min(axis=1))
        np.fill_diagonal(block[:, start:], np.inf)
        neighbors += [_select_top_k(chunk, k) for chunk in _iter_row_chunks(block)]
        start += len(block)
    return np.concatenate(neighbors), np.maximum(np.concatenate(max_distances), np.finfo(np.float32).eps)


def _build_adjacency(neighbors: Ints) -> csr_array:
    """Return the square matrix with a 1 at (i, j) for each j in `neighbors[i]`."""
    row_count, k = neighbors.shape
    ones = np.ones(neighbors.size, np.float32)
    return csr_array((ones, neighbors.flatten(), np.arange(row_count + 1) * k), shape=(row_count, row_count))


def _find_reciprocal_sets(neighbors: Ints, k: int) -> csr_array:
    adjacency = _build_adjacency(neighbors[:, : k + 1])
    return adjacency.multiply(adjacency.T).tocsr()


def _expand_reciprocal_sets(neighbors: Ints, k1: int) -> csr_array:
    """Extend each k1-reciprocal set by its members' (k1 / 2)-reciprocal sets that overlap it by more than 2/3."""
    full_sets, half_sets = _find_reciprocal_sets(neighbors, k1), _find_reciprocal_sets(neighbors, round(k1 / 2))
    overlaps = (full_sets @ half_sets.T).multiply(full_sets).tocsr()
    overlaps.data = (3 * overlaps.data > 2 * half_sets.sum(axis=1)[overlaps.indices]).astype(np.float32)
    overlaps.eliminate_zeros()
    return full_sets + overlaps @ half_sets


def _compute_reciprocal_features(sets: csr_array, embeddings: Floats, max_distances: Floats) -> csr_array:
    """Weight the members of each set by exp(-distance), and normalize each row to sum to 1."""
    rows, columns = sets.nonzero()
    chunks = [slice(start, start + _PAIR_CHUNK_SIZE) for start in range(0, len(rows), _PAIR_CHUNK_SIZE)]
    similarities = np.concatenate([np.vecdot(embeddings[rows[chunk]], embeddings[columns[chunk]]) for chunk in chunks])
    weights = np.exp(-np.clip((1 - similarities) / max_distances[rows], 0, 1))
    return csr_array((weights / np.bincount(rows, weights)[rows], (rows, columns)), shape=sets.shape)


def _compute_intersections(features: csr_array, inverted_index: csr_array) -> Floats:
    """Sum the elementwise minima of each feature and each gallery feature, which is a column of `inverted_index`."""
    postings = inverted_index[features.indices]
    posting_counts = np.diff(postings.indptr)
    intersections = np.zeros((features.shape[0], inverted_index.shape[1]), np.float32)
    row_offsets = np.repeat(np.arange(len(intersections)) * inverted_index.shape[1], np.diff(features.indptr))
    flat_indices = np.repeat(row_offsets, posting_counts) + postings.indices
    minima = np.minimum(postings.data, np.repeat(features.data, posting_counts))
    np.add.at(intersections.reshape(-1), flat_indices, minima)
    return intersections
