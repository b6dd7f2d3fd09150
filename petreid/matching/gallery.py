"""Searches a gallery: ranks its animals by their similarity to the query photos."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np
from PIL import Image

from petreid.cropping.detector import Box
from petreid.data.schema import BOX_COLUMNS
from petreid.errors import InputError
from petreid.evaluation.calibration import DEFAULT_FALSE_ALARM_RATE, Calibration, Threshold
from petreid.evaluation.similarity import Floats, Ints, validate_embeddings
from petreid.matching.gallery_store import MODEL_DIRECTORY, open_gallery_directory, read_entries, validate_model_key
from petreid.matching.image_quality import ANALYSIS_SIZE, detect_quality_issue
from petreid.matching.result import GalleryPhoto, Match, Query, SearchResult, Verdict
from petreid.store.cache import Cache

if TYPE_CHECKING:
    from petreid.models.inference import Model, Photo

SHORTLIST_SIZE = 300
"""The number of nearest photos that are re-ranked, so that the cost does not grow with the gallery."""

_PHOTOS_PER_MATCH = 4
_REJECTION_RATE_FACTOR = 3
"""A threshold is rejected if the gallery's impostor scores exceed it at this multiple of the requested rate."""
_REJECTION_MIN_COUNT = 10
"""The minimum number of such scores for a rejection."""


class Gallery:
    """A snapshot of a gallery that `index_photos` built. Reuse it across searches: its model loads once.

    Args:
        path: The gallery's directory.
        cache: The cache directory to use instead of the default one.

    Attributes:
        photos: The number of photos in the gallery.
        animals: The number of animals in the gallery.

    Raises:
        InputError: If `path` is not a gallery, or the gallery is empty or damaged.

    Example:
        >>> gallery = petreid.Gallery("gallery")
        >>> result = gallery.search("lost.jpg")
    """

    def __init__(self, path: str | Path, *, cache: str | Path | None = None) -> None:
        self.directory = open_gallery_directory(path)
        self._cache = Cache.from_directory(cache)
        entries = read_entries(self.directory)
        if not entries:
            raise InputError(f"The gallery {path} is empty. Add photos to it with `petreid index`.")
        self._entries = entries
        self._calibration = Calibration.from_directory(self.directory / MODEL_DIRECTORY)
        self.photos, self.animals = len(entries), len(entries.offsets) - 1

    @cached_property
    def model(self) -> Model:
        """The gallery's copy of its model, loaded on first use."""
        from petreid.models.inference import load_model

        model = load_model(self.directory / MODEL_DIRECTORY, cache=self._cache)
        validate_model_key(model.key, self._entries.model_key, self.directory / MODEL_DIRECTORY, self.directory)
        return model

    def search(
        self,
        photos: Photo | Iterable[Photo],
        *,
        top: int = 5,
        false_alarms: float = DEFAULT_FALSE_ALARM_RATE,
        crop: bool = True,
        rerank: bool = False,
        insist: bool = False,
    ) -> SearchResult:
        """Find the animals that are most similar to the one in `photos`.

        Args:
            photos: A path or a PIL image, or an iterable of them. All must show the same animal.
            top: The maximum number of candidates.
            false_alarms: The maximum fraction of searches for an absent animal that may return a likely match.
            crop: Whether to crop or mask the photos first, if the model was trained that way.
            rerank: Whether to order the candidates by k-reciprocal re-ranking. Scores and verdicts do not change.
            insist: Whether to use photos whose resolution is too low. Otherwise they are excluded.

        Returns:
            The candidates, best first, with the verdict, the threshold and any warnings.

        Raises:
            InputError: If a photo cannot be read, no usable photo remains, or `top` or `false_alarms` is out of range.

        Example:
            >>> result = petreid.Gallery("gallery").search(["lost1.jpg", "lost2.jpg"])
            >>> print(result.verdict, result.matches[0].identity)
        """
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}.")
        threshold = self.threshold(false_alarms)
        queries = self._prepare_queries(photos, crop=crop, insist=insist)
        query_embeddings = self.model.embed([query.image for query in queries if query.used], crop=False)
        gallery_embeddings, offsets = self._entries.embeddings, self._entries.offsets
        photo_scores = compute_similarities(query_embeddings, gallery_embeddings)
        ranking_scores = animal_scores = aggregate_animal_scores(photo_scores, offsets)
        if rerank:
            reranked_scores = rerank_shortlist(query_embeddings, gallery_embeddings, photo_scores)
            ranking_scores = aggregate_animal_scores(reranked_scores, offsets)
            ranking_scores[animal_scores > threshold.cutoff] += 10  # Likely matches rank above all other candidates.
        matches = [
            self._build_match(animal_index, float(animal_scores[animal_index]), photo_scores, threshold)
            for animal_index in select_top_indices(ranking_scores, top)
        ]
        return SearchResult(matches, threshold, false_alarms, queries, self.animals, self.photos)

    def threshold(self, false_alarms: float = DEFAULT_FALSE_ALARM_RATE) -> Threshold:
        """Compute the score above which a candidate is a likely match.

        Args:
            false_alarms: The maximum fraction of searches for an absent animal that may return a likely match.

        Returns:
            The score, which is None if searches are uncalibrated, and a sentence that explains it.

        Raises:
            InputError: If `false_alarms` is not strictly between 0 and 1.

        Example:
            >>> score, basis = petreid.Gallery("gallery").threshold(0.05)
        """
        if not 0 < false_alarms < 1:
            raise InputError(
                f"--false-alarms (false_alarms) must be a fraction between 0 and 1, such as 0.05, got {false_alarms:g}."
            )
        threshold = self._calibration.compute_threshold(false_alarms, self.photos, self.animals, self._entries.species)
        is_alarm = self._entries.impostor_scores > threshold.cutoff
        if is_alarm.sum() < max(_REJECTION_MIN_COUNT, _REJECTION_RATE_FACTOR * false_alarms * len(is_alarm)):
            return threshold
        return Threshold(
            None,
            f"The threshold calibrated on {self._calibration.data} is not valid for this gallery: "
            f"{is_alarm.mean():.0%} of its photos exceed it with a different animal. Either its photos are of a "
            "different kind, or some animals have two names.",
        )

    def _prepare_queries(self, photos: Photo | Iterable[Photo], *, crop: bool, insist: bool) -> list[Query]:
        """Crop each photo and check its quality. At least one of the returned queries is used."""
        from petreid.models.inference import to_photo_list

        if not (photo_list := to_photo_list(photos)):
            raise InputError("photos is empty. Pass at least one photo to search for.")
        cropper = self.model.get_cropper(crop=crop)
        model_size = max(self.model.settings.shape)
        min_sizes = [model_size, ANALYSIS_SIZE] if model_size < ANALYSIS_SIZE else [model_size]
        queries = []
        for number, photo in enumerate(photo_list, 1):
            name = f"Photo {number}" if isinstance(photo, Image.Image) else str(photo)
            detection, images = cropper.detect_and_crop(photo, min_sizes)
            issue = detect_quality_issue(images[-1])
            queries.append(Query(name, images[0], detection, issue, used=insist or not (issue and issue.rejects)))
        if not any(query.used for query in queries):
            reasons = " ".join(f"{query.name} was rejected, because {query.quality_issue}." for query in queries)
            raise InputError(f"{reasons} Use a better photo, or search anyway with --insist.")
        return queries

    def _build_match(self, animal_index: int, score: float, photo_scores: Floats, threshold: Threshold) -> Match:
        start, end = self._entries.offsets[animal_index : animal_index + 2]
        similarities = photo_scores[:, start:end]
        nearest_photos = []
        for index in select_top_indices(similarities.max(axis=0), _PHOTOS_PER_MATCH):
            row, query_scores = self._entries.get_row(start + index), similarities[:, index]
            box = None if row["box_left"] is None else Box(*(row[name] for name in BOX_COLUMNS))
            nearest_photos.append(
                GalleryPhoto(row["path"], _round_score(query_scores.max()), int(query_scores.argmax()), box)
            )
        return Match(row["identity"], _round_score(score), Verdict.from_score(score, threshold), nearest_photos)


def compute_similarities(queries: Floats, gallery: Floats) -> Floats:
    """Return the (query, gallery photo) matrix of dot products, in one single-threaded pass over `gallery`.

    A matrix product would leave BLAS threads spinning, which slows torch's next forward pass.
    """
    products: Floats = np.vecdot(gallery[:, None], queries)
    return products.T


def aggregate_animal_scores(photo_scores: Floats, offsets: Ints) -> Floats:
    """Return each animal's score: the maximum over its photos, averaged over the queries."""
    scores: Floats = np.maximum.reduceat(photo_scores, offsets[:-1], axis=1).mean(axis=0)
    return scores


def select_top_indices(scores: Floats, count: int) -> Ints:
    """Return the indices of the `count` largest scores, in descending order. Ties go to the lower index."""
    count = min(count, len(scores))
    candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def rerank_shortlist(queries: Floats, gallery: Floats, photo_scores: Floats) -> Floats:
    """Return `photo_scores` after k-reciprocal re-ranking. Photos outside the shortlist keep their order, below it."""
    from petreid.evaluation.reranking import iter_reranked_blocks  # SciPy is slow to import.

    shortlist = select_top_indices(photo_scores.max(axis=0), SHORTLIST_SIZE)
    scores = photo_scores - 2
    scores[:, shortlist] = np.concatenate(list(iter_reranked_blocks(*validate_embeddings(queries, gallery[shortlist]))))
    return scores


def _round_score(score: SupportsFloat) -> float:
    return round(min(float(score), 1), 6)
