"""Previews a crop on a set of photos: detection counts, a table of boxes, and a self-contained HTML contact sheet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw

from petreid.cropping.cropper import Cropper
from petreid.cropping.detector import Box
from petreid.data.image_io import THUMBNAIL_SIZE, to_data_url
from petreid.data.schema import ANGLE_COLUMN, BOX_COLUMNS
from petreid.hashing import derive_seed
from petreid.rendering.html import write_html
from petreid.store.file_io import write_parquet

if TYPE_CHECKING:  # `petreid search` imports this module, and pandas would slow its start.
    import pandas as pd

_OUTLINE_COLOR = "#ff2d95"


class PreviewItem(NamedTuple):
    """One entry of a contact sheet: the original image with its box, and the cropped or masked image."""

    title: str
    path: str
    original: Image.Image
    box: Box
    cropped: Image.Image


@dataclass(frozen=True)
class CropPreview:
    """The detection results of a table's photos."""

    cropper: Cropper
    table: pd.DataFrame
    """The input table, plus the columns `score` (the detector's confidence) and `animals` (the animal count)."""

    @classmethod
    def from_table(cls, cropper: Cropper, table: pd.DataFrame) -> Self:
        cropper.prepare_detections(table)
        detections = [cropper.detections.get_detection(row) for row in table.itertuples()]
        scores = [detection.score for detection in detections]
        return cls(cropper, table.assign(score=scores, animals=[detection.animal_count for detection in detections]))

    @property
    def rows_by_outcome(self) -> dict[str, pd.DataFrame]:
        animal_counts = self.table["animals"]
        return {
            "No animal detected, so the centre square is used": self.table[animal_counts == 0],
            "Several animals, of which the largest is used": self.table[animal_counts > 1],
            "One animal": self.table[animal_counts == 1],
        }

    def count_outcomes(self) -> dict[str, float]:
        """Return the counts that `petreid crop --json` prints."""
        photo_count = len(self.table)
        fallback_count, multi_animal_count, _ = map(len, self.rows_by_outcome.values())
        return {
            "photos": photo_count,
            "fallbacks": fallback_count,
            "fallback_share": fallback_count / photo_count,
            "several_animals": multi_animal_count,
            "several_animals_share": multi_animal_count / photo_count,
        }

    def format_summary(self) -> list[str]:
        photo_count = len(self.table)
        return [
            f"{outcome}: {len(rows):,} of {photo_count:,} ({len(rows) / photo_count:.1%})"
            for outcome, rows in self.rows_by_outcome.items()
        ]

    def write_boxes(self, path: Path) -> None:
        """Write the table with each photo's box, without its margin. The box is NaN if no animal was detected."""
        detections = list(map(self.cropper.detections.get_detection, self.table.itertuples()))
        boxes = np.array([detection.box or [np.nan] * 4 for detection in detections], float)
        table = self.table.assign(**dict(zip(BOX_COLUMNS, boxes.T, strict=True)))
        if ANGLE_COLUMN in table:  # A detector's box may have replaced a rotated one.
            table[ANGLE_COLUMN] = [detection.angle for detection in detections]
        write_parquet(path, table.drop(columns="color_converted", errors="ignore"))

    def write_sheet(self, path: Path, title: str, sample_size: int) -> None:
        """Write a contact sheet with at most `sample_size` photos per outcome."""
        caption = f"Up to {sample_size} random photos per outcome, each next to the model's input image."
        sections = {
            outcome: self._iter_items(sample_rows(rows, sample_size)) for outcome, rows in self.rows_by_outcome.items()
        }
        write_contact_sheet(path, title, [*self.format_summary(), caption], sections)

    def _iter_items(self, rows: pd.DataFrame) -> Iterator[PreviewItem]:
        for row in rows.itertuples():
            title = Path(row.path).name
            if row.animals:
                title += ", box from the table" if np.isnan(row.score) else f", score {row.score:.2f}"
            yield build_preview_item(self.cropper, row, title)


def sample_rows(table: pd.DataFrame, size: int, seed: int = 0) -> pd.DataFrame:
    """Return random rows, ordered by a hash of `seed` and their content, so a sample is a prefix of any larger one."""
    return table.iloc[np.argsort([derive_seed(seed, digest) for digest in table["digest"]], kind="stable")[:size]]


def build_preview_item(cropper: Cropper, row: Any, title: str) -> PreviewItem:
    original = cropper.detections.load_row(row, THUMBNAIL_SIZE)
    box = cropper.detections.get_detection(row).resolve_box(original.size)
    return PreviewItem(title, row.path, original, box, cropper.render_row(row, THUMBNAIL_SIZE))


def write_contact_sheet(
    path: Path, title: str, lines: Sequence[str], sections: Mapping[str, Iterable[PreviewItem]]
) -> None:
    """Write `sections`, keyed by heading. Items become thumbnails one at a time, so generators keep memory low."""
    thumbnails = {
        heading: [
            (item.title, item.path, to_thumbnail_url(item.original, item.box), to_thumbnail_url(item.cropped))
            for item in items
        ]
        for heading, items in sections.items()
    }
    write_html(path, "contact_sheet.html", title=title, lines=lines, sections=thumbnails, thumbnail_size=THUMBNAIL_SIZE)


def to_thumbnail_url(image: Image.Image, box: Box | None = None) -> str:
    """Return a data URL of a thumbnail of `image`, with the outline of `box` drawn on it."""
    scale = THUMBNAIL_SIZE / max(image.size)  # A small image is upscaled, or the outline would cover it.
    thumbnail = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    if box:
        ImageDraw.Draw(thumbnail).rectangle(box.to_pixels(thumbnail.size), outline=_OUTLINE_COLOR, width=3)
    return to_data_url(thumbnail)
