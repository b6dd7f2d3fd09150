"""Compute a trial's metrics, named as the columns of `results.parquet`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from petreid.evaluation.retrieval import Retrieval
from petreid.evaluation.similarity import (
    Floats,
    LabelComparator,
    QueryScores,
    group_indices,
    iter_query_scores,
    iter_similarity_blocks,
    validate_embeddings,
)
from petreid.evaluation.verification import Roc, Verification

if TYPE_CHECKING:
    from pandas import DataFrame

VERSION = 1
"""Increment this when a metric changes, so that stored trials are scored again."""

_COMPARED_SPLITS = {"val": ("val", "val"), "test": ("query", "gallery")}
"""The splits of the queries and of the gallery, by the prefix of their metrics."""
_RANKS = (1, 5, 10)
_VERIFICATION_FARS = {"1e2": 0.01, "1e3": 0.001}
_OPEN_SET_FARS = {"1e1": 0.1, "1e2": 0.01}
"""False acceptance rates, keyed by their suffix in metric names."""

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Scores:
    metrics: Metrics = field(default_factory=dict)
    """A value is None if the data cannot define that metric."""
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The per-query results and the points of the curves."""

    def __or__(self, other: Scores) -> Scores:
        return Scores(self.metrics | other.metrics, self.arrays | other.arrays)

    def add_prefix(self, prefix: str) -> Scores:
        return Scores(
            {f"{prefix}_{name}": value for name, value in self.metrics.items()},
            {f"{prefix}_{name}": array for name, array in self.arrays.items()},
        )


def score_validation(embeddings: ArrayLike, val_rows: DataFrame) -> Scores:
    """Score retrieval only, with each validation photo as a query against the rest. It is cheap enough per epoch."""
    blocks = iter_similarity_blocks(*validate_embeddings(embeddings, embeddings))
    return score_rankings(blocks, val_rows, val_rows).add_prefix("val")


def score_trial(table: DataFrame, embeddings: Mapping[str, ArrayLike]) -> Scores:
    """Compute every metric from the embeddings of the split table's `val`, `query` and `gallery` rows."""
    scores = Scores()
    for prefix, splits in _COMPARED_SPLITS.items():
        query_rows, gallery_rows = (table[table["split"] == split] for split in splits)
        blocks: Iterable[Floats] = ()
        if len(query_rows):
            blocks = iter_similarity_blocks(*validate_embeddings(*(embeddings[split] for split in splits)))
        verification = Verification(_get_species_keys(query_rows), _get_species_keys(gallery_rows))
        ranking_scores = score_rankings(blocks, query_rows, gallery_rows, verification)
        retrieval = Retrieval(ranking_scores.arrays["ap"], ranking_scores.arrays["first"])
        symmetric = set(query_rows["digest"]) == set(gallery_rows["digest"])
        verification_scores = _score_verification(verification, retrieval, symmetric=symmetric)
        scores |= (ranking_scores | verification_scores).add_prefix(prefix)
    return scores | Scores(compute_chance_metrics(table) | compute_source_metrics(table, embeddings))


def compute_source_metrics(table: DataFrame, embeddings: Mapping[str, ArrayLike]) -> Metrics:
    """Score each source's queries against that source's gallery alone, in the splits that pool several sources.

    A source whose gallery has one animal gets no score, because every ranking of it is perfect.
    """
    metrics: Metrics = {}
    for prefix, splits in _COMPARED_SPLITS.items():
        rows = [table[table["split"] == split] for split in splits]
        query_indices, gallery_indices = (group_indices(split_rows["source"]) for split_rows in rows)
        if len(query_indices | gallery_indices) < 2:
            continue
        for source in query_indices:
            indices = query_indices[source], gallery_indices.get(source, query_indices[source][:0])
            query_rows, gallery_rows = rows[0].iloc[indices[0]], rows[1].iloc[indices[1]]
            query, gallery = (
                np.asarray(embeddings[split])[index] for split, index in zip(splits, indices, strict=True)
            )
            if gallery_rows["identity"].nunique() < 2:
                query_rows, query = query_rows[:0], query[:0]
            blocks = iter_similarity_blocks(*validate_embeddings(query, gallery))
            arrays = score_rankings(blocks, query_rows, gallery_rows).arrays
            source_metrics = _summarize_retrieval(Retrieval(arrays["ap"], arrays["first"]))
            source_metrics |= _summarize_chance(query_rows, gallery_rows)
            metrics |= {f"{prefix}_{name}/{source}": value for name, value in source_metrics.items()}
    return metrics


def compute_chance_metrics(table: DataFrame) -> Metrics:
    """Return the metrics that depend only on the split table: the animal counts, and the scores of a random ranking."""
    return {
        f"{prefix}_{name}": value
        for prefix, splits in _COMPARED_SPLITS.items()
        for name, value in _summarize_chance(*(table[table["split"] == split] for split in splits)).items()
    }


def score_rankings(
    blocks: Iterable[Floats], query_rows: DataFrame, gallery_rows: DataFrame, verification: Verification | None = None
) -> Scores:
    """Score retrieval from similarity `blocks`: overall, and on matches from another day.

    Each query's scores are also added to `verification`, if given.
    """
    days = LabelComparator(_get_labels(query_rows, "day"), _get_labels(gallery_rows, "day"))
    overall, other_day = Retrieval.create_empty(len(query_rows)), Retrieval.create_empty(len(query_rows))
    for scores, is_match in _iter_matches(blocks, query_rows, gallery_rows):
        impostors_ahead = scores.count_impostors_ahead()
        overall.record_query(scores.query_index, impostors_ahead[is_match])
        other_day.record_query(scores.query_index, impostors_ahead[is_match & days.is_different(scores)])
        if verification:
            verification.add_query(scores, scores.genuine_scores[is_match])

    metrics = _summarize_retrieval(overall) | {"unmatched": overall.unmatched}
    if query_rows["day"].notna().any():
        metrics |= {f"other_day_{name}": value for name, value in _summarize_retrieval(other_day).items()}
    identity_codes = query_rows["identity"].factorize()[0].astype(np.int64)
    return Scores(metrics, {"ap": overall.ap, "first": overall.first, "animal": identity_codes})


def _iter_matches(
    blocks: Iterable[Floats], query_rows: DataFrame, gallery_rows: DataFrame
) -> Iterator[tuple[QueryScores, NDArray[np.bool_]]]:
    """Yield each query's scores, and the mask of its genuine photos that are neither the query nor in its group."""
    digests, groups = (
        LabelComparator(_get_labels(query_rows, column), _get_labels(gallery_rows, column))
        for column in ("digest", "group")
    )
    for scores in iter_query_scores(blocks, query_rows["identity"].tolist(), gallery_rows["identity"].tolist()):
        yield scores, ~(digests.is_same(scores) | groups.is_same(scores))


def _summarize_chance(query_rows: DataFrame, gallery_rows: DataFrame) -> Metrics:
    """Return the number of animals with a scored query, and the expected mAP and Rank-1 of a random ranking."""
    placeholder_blocks = repeat(np.zeros((1, len(gallery_rows)), np.float32), len(query_rows))
    counts = [
        (is_match.sum(), len(is_match)) for _, is_match in _iter_matches(placeholder_blocks, query_rows, gallery_rows)
    ]
    match_counts, genuine_counts = np.array(counts, np.int64).reshape(-1, 2).T
    if not (is_scored := match_counts > 0).any():
        return {"animals": 0, "chance_map": None, "chance_rank1": None}
    matches, ranked = match_counts[is_scored], (len(gallery_rows) - genuine_counts + match_counts)[is_scored]
    harmonic = np.cumsum(1 / np.arange(1, len(gallery_rows) + 1))[ranked - 1]
    # At rank k, which is uniform, a match has (k - 1) * (matches - 1) / (ranked - 1) other matches ahead on average.
    ap = (harmonic + (ranked - harmonic) * (matches - 1) / np.maximum(ranked - 1, 1)) / ranked
    animal_count = query_rows["identity"][is_scored].nunique()
    return {"animals": animal_count, "chance_map": float(ap.mean()), "chance_rank1": float((matches / ranked).mean())}


def _summarize_retrieval(retrieval: Retrieval) -> Metrics:
    means = {"map": retrieval.map} | {f"rank{k}": retrieval.rank(k) for k in _RANKS}
    metrics: Metrics = {name: value if retrieval.queries else None for name, value in means.items()}
    return metrics | {"queries": retrieval.queries}


def _score_verification(verification: Verification, retrieval: Retrieval, *, symmetric: bool) -> Scores:
    all_pairs_roc = verification.compute_all_pairs_roc(symmetric=symmetric)
    open_set_roc = verification.compute_open_set_roc(retrieval)
    scores = _summarize_roc(all_pairs_roc) | _summarize_roc(verification.compute_balanced_roc()).add_prefix("balanced")
    scores.metrics.update(_get_tar_metrics("found", open_set_roc, _OPEN_SET_FARS))
    if all_pairs_roc:
        scores.arrays["roc_far"], scores.arrays["roc_tar"] = all_pairs_roc.sample_curve()
    if open_set_roc:
        scores.arrays["open_far"], scores.arrays["open_found"] = open_set_roc.sample_curve()
    return scores


def _summarize_roc(roc: Roc | None) -> Scores:
    metrics: Metrics = {"auc": None, "eer": None, "impostors": 0}
    if roc:
        metrics = {"auc": roc.auc, "eer": roc.eer, "impostors": roc.impostor_count}
    return Scores(metrics | _get_tar_metrics("tar", roc, _VERIFICATION_FARS))


def _get_tar_metrics(prefix: str, roc: Roc | None, far_by_suffix: Mapping[str, float]) -> Metrics:
    return {f"{prefix}_{suffix}": roc.get_tar(far) if roc else None for suffix, far in far_by_suffix.items()}


def _get_labels(rows: DataFrame, column: str) -> list[Hashable]:
    return list(rows[column].to_numpy(dtype=object, na_value=None))


def _get_species_keys(rows: DataFrame) -> list[Hashable]:
    """Return each row's species. The rows of one source without a species count as one species."""
    return [species or (source,) for species, source in zip(_get_labels(rows, "species"), rows["source"], strict=True)]
