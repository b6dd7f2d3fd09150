"""The schema of the photo table that every layout produces, and the diagnostics that accompany it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from petreid.errors import InputError

if TYPE_CHECKING:  # `petreid search` imports this module, and pandas would slow its start.
    import pandas as pd

BOX_COLUMNS = ["box_left", "box_top", "box_right", "box_bottom"]
LABEL_COLUMNS = ["species", "group", "day", "split"]
"""Optional text columns. A missing value is an empty string inside this package, and null in returned tables."""
COLUMNS = ["path", "digest", "identity", "source", "species", "group", "day", *BOX_COLUMNS, "split"]
ANGLE_COLUMN = "box_angle"
"""The rotation of a box about its center in radians."""
OPTIONAL_DEFAULTS = {ANGLE_COLUMN: 0.0, "color_converted": False}
"""A table has each of these columns only if a row differs from its default. `color_converted` is from `FileInfo`."""
METADATA_PREFIX = "meta."
"""The prefix of the optional text columns that hold the unused columns of a source's table."""
EMBEDDING_COLUMNS = ["path", "identity", "embedding"]
"""The columns that `petreid embed` writes."""

TEST_SPLITS = ["test", "query", "gallery"]
"""The `split` values of test rows. `test` marks rows that are not yet divided into queries and gallery."""

MAX_BOX_FRACTION = 1.5
"""Larger coordinates are pixels. Fractions may slightly exceed 1, and no box in pixels is this small."""


class SkippedFile(NamedTuple):
    path: str
    reason: str

    def __str__(self) -> str:
        return f"Skipped {self.path}: {self.reason}."


@dataclass
class Diagnostics:
    """The decisions and skipped files that reading and splitting report to the user."""

    notes: list[str] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)

    def drop_rows(self, rows: pd.DataFrame, mask: pd.Series, reason: str | pd.Series) -> pd.DataFrame:
        """Return `rows` without those in `mask`, and record these as skipped. `reason` is one string or one per row."""
        if not mask.any():
            return rows
        dropped = rows.loc[mask, ["path"]].assign(reason=reason)
        self.skipped += map(SkippedFile, dropped["path"], dropped["reason"])
        return rows[~mask]


def list_box_columns(rows: pd.DataFrame) -> list[str]:
    """Return `BOX_COLUMNS`, and `ANGLE_COLUMN` if `rows` has it."""
    return [*BOX_COLUMNS, ANGLE_COLUMN] if ANGLE_COLUMN in rows else BOX_COLUMNS


def select_columns(rows: pd.DataFrame, extra_columns: list[str]) -> pd.DataFrame:
    """Return `COLUMNS`, `extra_columns` and the optional columns, with null for empty text and a new index."""
    optional_columns = [column for column in OPTIONAL_DEFAULTS if column in rows and rows[column].any()]
    metadata_columns = [column for column in rows.columns if column.startswith(METADATA_PREFIX)]
    nullable = rows[[*LABEL_COLUMNS, *extra_columns, *metadata_columns]]
    table = rows.assign(**{column: values.mask(values == "") for column, values in nullable.items()})
    return table[[*COLUMNS, *extra_columns, *optional_columns, *metadata_columns]].reset_index(drop=True)


def normalize_boxes(rows: pd.DataFrame) -> pd.DataFrame:
    """Convert boxes in pixels to fractions of the upright `width` and `height`, and clip unrotated boxes to [0, 1]."""
    boxes = rows[BOX_COLUMNS]
    fractions = boxes / rows[["width", "height", "width", "height"]].to_numpy()
    boxes = boxes.mask(boxes.max(axis=1) > MAX_BOX_FRACTION, fractions, axis=0)
    clipped = boxes.clip(0, 1).round(6)
    is_empty = (clipped["box_right"] <= clipped["box_left"]) | (clipped["box_bottom"] <= clipped["box_top"])
    if is_empty.any():
        row = rows[is_empty].iloc[0]
        raise InputError(
            f"The box of {row['path']}, from ({row['box_left']:g}, {row['box_top']:g}) to ({row['box_right']:g}, "
            f"{row['box_bottom']:g}), covers none of its {row['width']} × {row['height']} pixels. "
            "Correct or delete the box."
        )
    if ANGLE_COLUMN in rows:
        clipped = clipped.mask(rows[ANGLE_COLUMN].fillna(0) != 0, boxes.round(6), axis=0)
    return rows.assign(**{column: clipped[column] for column in BOX_COLUMNS})
