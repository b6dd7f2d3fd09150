"""Error analysis: the test queries with the lowest average precision, and their top-ranked gallery photos."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from petreid.analysis.page import Photo, PhotoRow
from petreid.analysis.trials import Trial
from petreid.data.image_io import load_thumbnail, to_data_url
from petreid.evaluation.similarity import validate_embeddings

_MAX_QUERIES = 6
_TOP_K = 5


@dataclass(frozen=True)
class FailedQuery:
    query: pd.Series
    """The query's row of the split table."""
    average_precision: float
    first_match_rank: int
    top_results: pd.DataFrame
    """The top-ranked gallery rows, with a `similarity` column."""


def find_worst_queries(trial: Trial) -> list[FailedQuery]:
    """Return the queries with the lowest average precision below 1, at most one per animal."""
    embeddings = trial.read_arrays("embeddings")
    split_path = trial.directory.get_split_path(trial.record.data.split)
    if not (embeddings and "test_ap" in trial.scores and split_path.exists()):
        return []
    table = trial.directory.read_split(trial.record)
    queries, gallery = (table[table["split"] == split].reset_index(drop=True) for split in ("query", "gallery"))
    queries = queries.assign(ap=trial.scores["test_ap"], first=trial.scores["test_first"])
    worst = queries[queries["ap"] < 1].sort_values("ap", kind="stable").drop_duplicates("identity").head(_MAX_QUERIES)
    query_embeddings, gallery_embeddings = validate_embeddings(
        embeddings["query"][worst.index.to_numpy()], embeddings["gallery"]
    )
    similarities = query_embeddings[:] @ gallery_embeddings[:].T
    return [
        FailedQuery(query, query["ap"], query["first"], _rank_gallery(query, gallery.assign(similarity=similarity)))
        for (_, query), similarity in zip(worst.iterrows(), similarities, strict=True)
    ]


def build_photo_row(failure: FailedQuery) -> PhotoRow:
    identity, path = failure.query["identity"], failure.query["path"]
    photos = [Photo(f"query: {identity}", _load_thumbnail_url(path), "query")]
    for result in failure.top_results.itertuples():
        is_match = result.identity == identity
        caption = f"{'right' if is_match else f'wrong: {result.identity}'} ({result.similarity:.2f})"
        photos.append(Photo(caption, _load_thumbnail_url(result.path), "match" if is_match else "mismatch"))
    return PhotoRow(
        f"{Path(path).name}: average precision {100 * failure.average_precision:.1f}, "
        f"first match at rank {failure.first_match_rank}",
        photos,
    )


def _rank_gallery(query: pd.Series, gallery: pd.DataFrame) -> pd.DataFrame:
    """Return the top rows by `similarity`, without the matches that scoring excludes: copies and the same group."""
    is_match = gallery["identity"] == query["identity"]
    is_same_group = gallery["group"].eq(query["group"]).fillna(False) & gallery["group"].notna()
    is_excluded = (is_match & ((gallery["digest"] == query["digest"]) | is_same_group)).to_numpy(bool)
    order = np.lexsort((is_match, -gallery["similarity"]))  # As in scoring, a tie ranks the match last.
    return gallery.iloc[order[~is_excluded[order]][:_TOP_K]]


def _load_thumbnail_url(path: str) -> str | None:
    thumbnail = load_thumbnail(path)
    return to_data_url(thumbnail) if thumbnail else None
