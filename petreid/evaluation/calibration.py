"""Calibrate a gallery's match threshold on the similarities between different validation animals."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from petreid.evaluation.similarity import Floats, iter_similarity_blocks, validate_embeddings
from petreid.evaluation.verification import BINS_PER_UNIT, ScoreHistogram
from petreid.formatting import format_count
from petreid.store.file_io import read_versioned, write_bytes

if TYPE_CHECKING:
    from pandas import DataFrame

CALIBRATION_FILE = "calibration.json"
FORMAT = 1
DEFAULT_FALSE_ALARM_RATE = 0.1
"""The default false alarm rate: the fraction of searches for an absent animal that may return a likely match."""
SAFETY_FACTOR = 3
"""The threshold targets the false alarm rate divided by this factor, because few animals give a noisy estimate."""

_ANIMALS_PER_PAIR = 3
"""A gallery may have this many animals per pair of validation animals, times the false alarm rate. A larger gallery
contains impostors more similar than any that the validation set could have sampled."""
_STORED_RANK_COUNT = 400


class Threshold(NamedTuple):
    score: float | None
    """An animal that scores above it is a likely match. None if the search is uncalibrated."""
    basis: str
    """A sentence that explains how the threshold was set, or why there is none."""

    @property
    def cutoff(self) -> float:
        """`score`, or infinity if there is none."""
        return np.inf if self.score is None else self.score


class Impostors(BaseModel, frozen=True):
    """The score distribution of impostor pairs: validation photos of two different animals of one species."""

    species: str | None
    animals: int
    pairs: int
    scores: dict[int, float]
    """The similarity at geometrically spaced ranks, where rank 1 is the most similar pair."""

    @classmethod
    def from_embeddings(cls, rows: DataFrame, embeddings: Floats, species: str | None) -> Self:
        labels, photo_codes = rows["identity"].factorize()[0], rows["digest"].factorize()[0]
        histogram, start = ScoreHistogram(), 0
        for block in iter_similarity_blocks(*validate_embeddings(embeddings, embeddings)):
            for index, similarities in enumerate(block, start):
                histogram.add_scores(similarities[(labels > labels[index]) & (photo_codes != photo_codes[index])])
            start += len(block)
        cumulative_counts = histogram.counts[::-1].cumsum()
        pair_count = int(cumulative_counts[-1])
        ranks = np.unique(np.geomspace(1, max(pair_count, 1), _STORED_RANK_COUNT).astype(np.int64))
        scores = 1 + (1.5 - cumulative_counts.searchsorted(ranks)) / BINS_PER_UNIT  # At or above the bin's upper edge
        score_by_rank = dict(zip(ranks.tolist(), scores.round(6).tolist(), strict=True))
        return cls(species=species, animals=int(labels.max()) + 1, pairs=pair_count, scores=score_by_rank)

    def get_max_photos(self, false_alarm_rate: float) -> int:
        """Return the most gallery photos for which these pairs can calibrate a threshold."""
        return int(false_alarm_rate * self.pairs / SAFETY_FACTOR)

    def get_max_animals(self, false_alarm_rate: float) -> int:
        """Return the most gallery animals for which these pairs can calibrate a threshold."""
        return int(false_alarm_rate * _ANIMALS_PER_PAIR * self.animals * (self.animals - 1) / 2)

    def compute_threshold(self, false_alarm_rate: float, photo_count: int) -> float:
        """Return the threshold that divides `false_alarm_rate` equally among a search's `photo_count` comparisons."""
        max_photos = self.get_max_photos(false_alarm_rate)
        return self.scores[max(rank for rank in self.scores if rank * photo_count <= max_photos)]


class Calibration(BaseModel, frozen=True):
    """A model's impostor score distributions, one per species. There are none without validation animals."""

    format: int = FORMAT
    data: str = ""
    """The name of the dataset of the validation animals."""
    impostors: list[Impostors] = []

    @classmethod
    def from_validation(cls, rows: DataFrame, embeddings: Floats, dataset_name: str) -> Self:
        """Calibrate on a split's validation `rows`. Pairs of two species are excluded, because they are trivial."""
        indices_by_species = rows.groupby(rows["species"].fillna(rows["source"])).indices
        known_species = set(rows["species"].dropna())
        distributions = [
            Impostors.from_embeddings(rows.iloc[indices], embeddings[indices], key if key in known_species else None)
            for key, indices in indices_by_species.items()
        ]
        return cls(data=dataset_name, impostors=[impostors for impostors in distributions if impostors.pairs])

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the calibration in `directory`, or return an empty one if it has none."""
        return (
            read_versioned(cls, directory / CALIBRATION_FILE, FORMAT)
            if (directory / CALIBRATION_FILE).exists()
            else cls()
        )

    def write_to_directory(self, directory: Path) -> None:
        write_bytes(directory / CALIBRATION_FILE, self.model_dump_json(indent=1).encode())

    def compute_threshold(
        self, false_alarm_rate: float, photo_count: int, animal_count: int, species: Collection[str | None] = (None,)
    ) -> Threshold:
        """Return the strictest threshold among a gallery's `species`, where None means any species."""
        if not self.impostors:
            return Threshold(None, "This model has no validation animals to set a match threshold on.")
        relevant = [
            impostors for impostors in self.impostors if impostors.species in (None, *species) or None in species
        ]
        if not relevant:
            return Threshold(None, f"The validation animals of {self.data} are not of the gallery's species.")
        validation_count = sum(impostors.animals for impostors in relevant)
        origin = f"{format_count(validation_count, 'validation animal')} of {self.data}"
        rate_text = f"{false_alarm_rate * 100:g}% false alarms a search"
        max_photos = min(impostors.get_max_photos(false_alarm_rate) for impostors in relevant)
        max_animals = min(impostors.get_max_animals(false_alarm_rate) for impostors in relevant)
        if not (max_photos and max_animals):
            return Threshold(None, f"The {origin} are too few to set a match threshold for {rate_text}.")
        if photo_count > max_photos or animal_count > max_animals:
            return Threshold(
                None,
                f"At {rate_text}, the {origin} support a gallery of up to {format_count(max_animals, 'animal')} and "
                f"{format_count(max_photos, 'photo')}. This one has {animal_count:,} and {photo_count:,}.",
            )
        score = max(impostors.compute_threshold(false_alarm_rate, photo_count) for impostors in relevant)
        return Threshold(score, f"A likely match scores over {score:.3f}: set on {origin}, to keep under {rate_text}.")
