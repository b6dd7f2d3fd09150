"""The result of a gallery search, with its JSON and terminal representations."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from PIL import Image

from petreid.cropping.detector import Box, DetectionResult
from petreid.evaluation.calibration import Threshold
from petreid.matching.image_quality import QualityIssue
from petreid.rendering.tables import Table


class Verdict(StrEnum):
    LIKELY = "likely match"
    NONE = "no confident match"
    UNCALIBRATED = "uncalibrated"

    @classmethod
    def from_score(cls, score: float, threshold: Threshold) -> "Verdict":
        if threshold.score is None:
            return cls.UNCALIBRATED
        return cls.LIKELY if score > threshold.score else cls.NONE


class Query(NamedTuple):
    """A query photo after cropping and the quality check."""

    name: str
    image: Image.Image
    """The model's input, before it is resized."""
    detection: DetectionResult | None
    """None if the photo was not cropped."""
    quality_issue: QualityIssue | None
    used: bool
    """False if its quality issue excluded it from the search."""

    @property
    def warnings(self) -> Iterator[str]:
        advice = "If that is not your animal, crop the photo yourself and search with --no-crop."
        if self.detection and not self.detection.box:
            yield f"No animal was found in {self.name}, so a centre crop was used. {advice}"
        if self.detection and self.detection.animal_count > 1:
            yield f"{self.name} shows {self.detection.animal_count} animals, and the largest was used. {advice}"
        if self.quality_issue:
            yield f"{self.name} {'may match poorly' if self.used else 'was excluded'}, because {self.quality_issue}."


class GalleryPhoto(NamedTuple):
    path: str
    score: float
    query: int
    """The index, among the used queries, of the most similar one. `score` is the similarity to that query."""
    box: Box | None


class Match(NamedTuple):
    """A candidate: a gallery animal that the query photos may show."""

    identity: str
    score: float
    """The cosine similarity of each query photo to the animal's nearest photo, averaged over the queries."""
    verdict: Verdict
    photos: list[GalleryPhoto]
    """The animal's nearest photos, in descending order of similarity."""


@dataclass(frozen=True)
class SearchResult:
    """The return value of `Gallery.search`."""

    matches: list[Match]
    """The candidates, best first. They are listed regardless of the verdict."""
    threshold: Threshold
    false_alarms: float
    queries: list[Query]
    animals: int
    """The number of animals in the gallery."""
    photos: int
    """The number of photos in the gallery."""

    @property
    def verdict(self) -> Verdict:
        """The verdict of the best candidate."""
        return self.matches[0].verdict

    @property
    def headline(self) -> str:
        return {
            Verdict.LIKELY: f"Likely match: {self.matches[0].identity}",
            Verdict.NONE: "No confident match. Check the candidates anyway.",
            Verdict.UNCALIBRATED: "Uncalibrated: compare the candidates visually.",
        }[self.verdict]

    @property
    def warnings(self) -> list[str]:
        return [warning for query in self.queries for warning in query.warnings]

    def as_json(self) -> dict[str, Any]:
        """Convert the result to JSON-serializable values.

        Returns:
            The object that `petreid search --json` prints.

        Example:
            >>> json.dumps(petreid.Gallery("gallery").search("lost.jpg").as_json())
        """
        matches = [
            {"identity": match.identity, "score": match.score, "verdict": match.verdict, "photo": match.photos[0].path}
            for match in self.matches
        ]
        return {
            "verdict": self.verdict,
            "matches": matches,
            "threshold": self.threshold.score,
            "false_alarms": self.false_alarms,
            "basis": self.threshold.basis,
            "warnings": self.warnings,
            "gallery": {"animals": self.animals, "photos": self.photos},
        }

    def __rich__(self) -> Table:
        cells = [
            [str(rank), match.identity, f"{match.score:.3f}", match.verdict, match.photos[0].path]
            for rank, match in enumerate(self.matches, 1)
        ]
        header = ["#", "animal", "score", "verdict", "nearest photo"]
        return Table(self.headline, header, cells, [self.threshold.basis], text_columns=(1, 3, 4))
