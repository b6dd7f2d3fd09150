"""Compute query-gallery cosine similarities in blocks of bounded size, and iterate over them per query.

A gallery photo is genuine if it has the query's identity, and an impostor otherwise.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from petreid.errors import InputError

MAX_BLOCK_ELEMENTS = 2**25
"""The maximum number of similarities in memory at once."""
TILE_SIZE = 4096
"""The number of embeddings normalized at once, so that the whole gallery is never copied."""

_TIE_TOLERANCE = 1e-6
"""Similarities within this relative difference are tied, because float32 rounds equal dot products differently."""
_MAX_LINEAR_SCANS = 12
"""Up to this many genuine photos, one scan for each is faster than sorting the impostor scores."""

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]


class Embeddings:
    """A validated matrix whose rows are L2-normalized on access. A zero row stays zero, so its similarities are 0."""

    def __init__(self, rows: ArrayLike, name: str) -> None:
        self._rows = np.asarray(rows)
        if self._rows.ndim != 2 or self._rows.dtype.kind not in "fiub":
            raise InputError(
                f"The {name} embeddings must be a numeric array with one row per photo, "
                f"got {self._rows.dtype} of shape {self._rows.shape}."
            )
        self.embedding_dim: int = self._rows.shape[1]
        norms = np.sqrt(np.einsum("ij,ij->i", self._rows, self._rows, dtype=np.float64))
        if not np.isfinite(norms).all():
            raise InputError(f"Row {np.argmin(np.isfinite(norms))} of the {name} embeddings contains NaN or infinity.")
        self._scales = (1 / np.where(norms > 0, norms, 1)).astype(np.float32)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice) -> Floats:
        normalized: Floats = np.multiply(self._rows[rows], self._scales[rows, None], dtype=np.float32)
        return normalized


@dataclass(frozen=True, slots=True)
class QueryScores:
    """The similarities of one query to the whole gallery."""

    query_index: int
    genuine_indices: Ints
    """The gallery indices of the photos with the query's identity."""
    genuine_scores: Floats
    impostor_scores: Floats
    """The similarity to every gallery photo, with -inf at `genuine_indices`. It is valid until the next query."""

    def count_impostors_ahead(self) -> Ints:
        """Return the number of impostors that rank before each genuine photo. Ties count against the query."""
        thresholds = self.genuine_scores - _TIE_TOLERANCE * np.abs(self.genuine_scores)
        if len(thresholds) <= _MAX_LINEAR_SCANS:
            return np.array([np.count_nonzero(self.impostor_scores >= threshold) for threshold in thresholds], np.int64)
        candidates = np.sort(self.impostor_scores[self.impostor_scores >= thresholds.min()])
        return len(candidates) - candidates.searchsorted(thresholds)


class LabelComparator:
    """Compares a label, such as the day, between a query and its genuine photos.

    A missing label (None or NaN) is neither the same as nor different from any other.
    """

    def __init__(self, query_labels: Iterable[Hashable], gallery_labels: Iterable[Hashable]) -> None:
        codes: dict[Hashable, int] = {}

        def encode_labels(labels: Iterable[Hashable]) -> Ints:
            labels = (label if label == label else None for label in labels)  # NaN differs from itself.
            return np.array([-1 if label is None else codes.setdefault(label, len(codes)) for label in labels], np.intp)

        self._query_codes, self._gallery_codes = encode_labels(query_labels), encode_labels(gallery_labels)

    def is_same(self, scores: QueryScores) -> NDArray[Any]:
        """Return the mask of the genuine photos that are known to have the query's label."""
        query_code, codes = self._query_codes[scores.query_index], self._gallery_codes[scores.genuine_indices]
        return codes == query_code if query_code >= 0 else np.zeros(len(codes), bool)

    def is_different(self, scores: QueryScores) -> NDArray[Any]:
        """Return the mask of the genuine photos that are known to have another label."""
        query_code, codes = self._query_codes[scores.query_index], self._gallery_codes[scores.genuine_indices]
        return np.logical_and(codes >= 0, codes != query_code) if query_code >= 0 else np.zeros(len(codes), bool)


def validate_embeddings(query: ArrayLike, gallery: ArrayLike) -> tuple[Embeddings, Embeddings]:
    """Wrap both arrays as `Embeddings`, and check that their dimensions are equal."""
    query_embeddings, gallery_embeddings = Embeddings(query, "query"), Embeddings(gallery, "gallery")
    if query_embeddings.embedding_dim != gallery_embeddings.embedding_dim:
        raise InputError(
            "The query and gallery embeddings must have the same dimension, "
            f"got {query_embeddings.embedding_dim} and {gallery_embeddings.embedding_dim}."
        )
    return query_embeddings, gallery_embeddings


def iter_similarity_blocks(query: Embeddings, gallery: Embeddings) -> Iterator[Floats]:
    """Yield the similarities of consecutive queries to the whole gallery. Each block overwrites the previous one."""
    block_rows = max(1, min(len(query), TILE_SIZE, MAX_BLOCK_ELEMENTS // max(len(gallery), 1)))
    buffer = np.empty((block_rows, len(gallery)), np.float32)
    for query_start in range(0, len(query), block_rows):
        query_tile = query[query_start : query_start + block_rows]
        block = buffer[: len(query_tile)]
        for gallery_start in range(0, len(gallery), TILE_SIZE):
            columns = slice(gallery_start, gallery_start + TILE_SIZE)
            np.matmul(query_tile, gallery[columns].T, out=block[:, columns])
        yield block


def iter_query_scores(
    blocks: Iterable[Floats], query_ids: Sequence[Hashable], gallery_ids: Sequence[Hashable]
) -> Iterator[QueryScores]:
    """Yield each query's genuine and impostor scores. This modifies `blocks` in place."""
    queried_ids = set(query_ids)
    indices_by_id = group_indices(identity if identity in queried_ids else None for identity in gallery_ids)
    no_indices = np.empty(0, np.intp)
    for query_index, similarities in enumerate(chain.from_iterable(blocks)):
        genuine_indices = indices_by_id.get(query_ids[query_index], no_indices)
        genuine_scores = similarities[genuine_indices]
        similarities[genuine_indices] = -np.inf
        yield QueryScores(query_index, genuine_indices, genuine_scores, similarities)


def group_indices(labels: Iterable[Hashable]) -> dict[Hashable, Ints]:
    """Return the indices at which each label other than None occurs."""
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        if label is not None:
            indices_by_label[label].append(index)
    return {label: np.array(indices) for label, indices in indices_by_label.items()}
