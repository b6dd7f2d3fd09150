"""Retrieval metrics: mean average precision (mAP) and the cumulative matching characteristic (CMC)."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from petreid.errors import InputError
from petreid.evaluation.similarity import (
    Floats,
    Ints,
    LabelComparator,
    iter_query_scores,
    iter_similarity_blocks,
    validate_embeddings,
)


@dataclass(frozen=True)
class Retrieval:
    """The retrieval result of each query. The means exclude the `unmatched` queries."""

    ap: Floats
    """Each query's average precision, or NaN if the gallery has no match."""
    first: Ints
    """The 1-based rank of each query's first match, or 0 if the gallery has none."""

    @classmethod
    def create_empty(cls, query_count: int) -> Self:
        return cls(np.full(query_count, np.nan), np.zeros(query_count, np.int64))

    @property
    def queries(self) -> int:
        """The number of queries with a match in the gallery."""
        return int(np.count_nonzero(self.first))

    @property
    def unmatched(self) -> int:
        """The number of queries without a match in the gallery."""
        return len(self.first) - self.queries

    @property
    def map(self) -> float:
        """The mean average precision, or NaN if no query has a match."""
        return self._average_matched(self.ap)

    def rank(self, k: int) -> float:
        """Return the Rank-k accuracy.

        Args:
            k: The number of nearest gallery photos to consider.

        Returns:
            The fraction of queries with a match among their `k` nearest photos, or NaN if no query has a match.

        Raises:
            InputError: If `k` is less than 1.

        Example:
            >>> rank5 = petreid.retrieval_metrics(query, gallery, query_ids, gallery_ids).rank(5)
        """
        if k < 1:
            raise InputError(f"k must be at least 1, got {k}.")
        return self._average_matched(self.first <= k)

    def record_query(self, query_index: int, impostors_ahead: Ints) -> None:
        """Store a query's result, given the number of impostors that rank before each of its matches."""
        if len(impostors_ahead):
            match_counts = np.arange(1, len(impostors_ahead) + 1)
            ranks = np.sort(impostors_ahead) + match_counts
            self.ap[query_index] = (match_counts / ranks).sum() / len(match_counts)
            self.first[query_index] = ranks[0]

    def _average_matched(self, values: NDArray[Any]) -> float:
        return float(values[self.first > 0].mean()) if self.queries else float("nan")


def retrieval_metrics(
    query: ArrayLike,
    gallery: ArrayLike,
    query_ids: ArrayLike,
    gallery_ids: ArrayLike,
    *,
    query_groups: ArrayLike | None = None,
    gallery_groups: ArrayLike | None = None,
) -> Retrieval:
    """Rank the gallery by cosine similarity for each query, and score the rankings. Ties count against the query.

    Args:
        query: Embeddings of shape ``(query_count, embedding_dim)``. They need not be normalized.
        gallery: Embeddings of shape ``(gallery_count, embedding_dim)``.
        query_ids: The identity of each query.
        gallery_ids: The identity of each gallery photo.
        query_groups: The sighting, video or camera of each query, or None where it is unknown. Gallery photos with
            both the query's identity and its group are excluded from its ranking.
        gallery_groups: The group of each gallery photo. Pass both group arguments or neither.

    Returns:
        The result, with `map`, `rank(k)`, each query's `ap`, and the counts `queries` and `unmatched`.

    Raises:
        InputError: If the embeddings are malformed, a label array has the wrong shape, or no query's identity occurs
            in the gallery.

    Example:
        >>> result = petreid.retrieval_metrics([[1, 0]], [[1, 0.5], [1, 0]], ["Rex"], ["Rex", "Tom"])
        >>> result.map, result.rank(1)
        (0.5, 0.0)
    """
    query_embeddings, gallery_embeddings = validate_embeddings(query, gallery)
    query_count, gallery_count = len(query_embeddings), len(gallery_embeddings)
    query_labels = _validate_labels(query_ids, query_count, "query_ids")
    gallery_labels = _validate_labels(gallery_ids, gallery_count, "gallery_ids")
    if set(query_labels).isdisjoint(gallery_labels):
        raise InputError("No value of query_ids occurs in gallery_ids, so no query has a match.")
    groups = None
    if query_groups is not None or gallery_groups is not None:
        groups = LabelComparator(
            _validate_labels(query_groups, query_count, "query_groups"),
            _validate_labels(gallery_groups, gallery_count, "gallery_groups"),
        )
    result = Retrieval.create_empty(query_count)
    blocks = iter_similarity_blocks(query_embeddings, gallery_embeddings)
    for scores in iter_query_scores(blocks, query_labels, gallery_labels):
        impostors_ahead = scores.count_impostors_ahead()
        result.record_query(scores.query_index, impostors_ahead[~groups.is_same(scores)] if groups else impostors_ahead)
    return result


def _validate_labels(values: ArrayLike | None, expected_count: int, parameter: str) -> list[Hashable]:
    labels = np.asarray(values, dtype=object)
    if labels.shape != (expected_count,):
        raise InputError(
            f"{parameter} must have one label for each of {expected_count} embeddings, got shape {labels.shape}."
        )
    return list(labels)
