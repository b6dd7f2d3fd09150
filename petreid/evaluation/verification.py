"""ROC curves for pair verification and open-set search, over any number of pairs in constant memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from petreid.evaluation.retrieval import Retrieval
from petreid.evaluation.similarity import Floats, QueryScores, group_indices

BINS_PER_UNIT = 2**20
"""The bins per unit of similarity. Their width is about the rounding error of a float32 dot product."""

_CURVE_POINT_COUNT = 100
_PAIR_SEED = 42


class ScoreHistogram:
    """A histogram of similarities in [-1, 1]."""

    def __init__(self) -> None:
        self.counts = np.zeros(2 * BINS_PER_UNIT + 2, np.int64)

    def add_scores(self, similarities: Floats) -> None:
        """Count `similarities`, ignoring -inf, which marks an excluded pair."""
        bins = np.maximum(similarities * BINS_PER_UNIT + (BINS_PER_UNIT + 1.5), 0).astype(np.intp)
        np.add.at(self.counts, np.minimum(bins, 2 * BINS_PER_UNIT + 1, out=bins), 1)
        self.counts[0] = 0


@dataclass(frozen=True)
class Roc:
    """The false and true acceptance rates (FAR and TAR) at every threshold, in descending order of threshold."""

    far: Floats
    tar: Floats
    impostor_count: int
    """The number of distinct impostor comparisons from which `far` is estimated."""

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.tar, self.far))

    @property
    def eer(self) -> float:
        """The equal error rate, at which the false acceptance and false rejection rates are equal."""
        return float(np.interp(1, self.far + self.tar, self.far))

    def get_tar(self, far: float) -> float | None:
        """Return the TAR at the largest FAR up to `far`, or None if there are too few impostors to resolve `far`."""
        if self.impostor_count * far < 1:
            return None
        return float(self.tar[self.far.searchsorted(far, side="right") - 1])

    def sample_curve(self) -> tuple[Floats, Floats]:
        """Return FAR and TAR at points that are evenly spaced on a logarithmic FAR axis."""
        far = np.geomspace(1 / self.impostor_count, 1, _CURVE_POINT_COUNT)
        return far, self.tar[self.far.searchsorted(far, side="right") - 1]


class Verification:
    """Accumulates the genuine and impostor scores of each query, and computes ROC curves from them."""

    def __init__(self, query_species: Sequence[Hashable], gallery_species: Sequence[Hashable]) -> None:
        self._query_species = query_species
        self._gallery_indices_by_species = group_indices(gallery_species)
        self._rng = np.random.default_rng(_PAIR_SEED)
        self._genuine, self._impostors, self._sampled_impostors = ScoreHistogram(), ScoreHistogram(), ScoreHistogram()
        self._max_match_scores = np.full(len(query_species), -np.inf, np.float32)
        self._max_impostor_scores = np.full(len(query_species), -np.inf, np.float32)

    def add_query(self, scores: QueryScores, match_scores: Floats) -> None:
        """Accumulate one query. `match_scores` is the subset of its genuine scores that count as matches."""
        species = self._query_species[scores.query_index]
        species_indices = self._gallery_indices_by_species.get(species, scores.genuine_indices[:0])
        impostor_scores = scores.impostor_scores
        if len(species_indices) != len(impostor_scores):
            impostor_scores = impostor_scores[species_indices]
        impostor_scores = impostor_scores[impostor_scores > -np.inf]
        self._genuine.add_scores(match_scores)
        self._impostors.add_scores(impostor_scores)
        if len(impostor_scores):
            sampled_indices = self._rng.integers(len(impostor_scores), size=len(match_scores))
            self._sampled_impostors.add_scores(impostor_scores[sampled_indices])
        self._max_match_scores[scores.query_index] = match_scores.max(initial=-np.inf)
        self._max_impostor_scores[scores.query_index] = scores.impostor_scores.max(initial=-np.inf)

    def compute_all_pairs_roc(self, *, symmetric: bool = False) -> Roc | None:
        """Compare all genuine pairs with all impostor pairs of one species.

        Set `symmetric` if the queries are the gallery, so that each pair was added twice.
        """
        return _compute_roc(self._genuine, self._impostors, multiplicity=2 if symmetric else 1)

    def compute_balanced_roc(self) -> Roc | None:
        """Compare each genuine pair with one random impostor pair of the same query and species."""
        return _compute_roc(self._genuine, self._sampled_impostors)

    def compute_open_set_roc(self, retrieval: Retrieval) -> Roc | None:
        """Return the detection and identification rate against the false alarm rate per search.

        A query is identified if a match ranks first and passes the threshold. Each query also simulates an absent
        animal: with its genuine photos removed from the gallery, any score that passes is a false alarm.
        """
        identified, false_alarms = ScoreHistogram(), ScoreHistogram()
        identified.add_scores(self._max_match_scores[retrieval.first == 1])
        false_alarms.add_scores(self._max_impostor_scores)
        roc = _compute_roc(identified, false_alarms)
        return roc and replace(roc, tar=roc.tar * retrieval.rank(1))


def _compute_roc(genuine: ScoreHistogram, impostors: ScoreHistogram, *, multiplicity: int = 1) -> Roc | None:
    """Return the ROC curve, or None if a histogram is empty. Each pair was counted `multiplicity` times."""
    bins = np.flatnonzero(np.logical_or(genuine.counts, impostors.counts))[::-1]
    true_accepts, false_accepts = (
        np.concatenate([[0], histogram.counts[bins].cumsum()]) for histogram in (genuine, impostors)
    )
    genuine_count, impostor_count = true_accepts[-1], false_accepts[-1]
    if not genuine_count or not impostor_count:
        return None
    return Roc(
        false_accepts / impostor_count, true_accepts / genuine_count, max(int(impostor_count) // multiplicity, 1)
    )
