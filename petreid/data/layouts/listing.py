"""The result type of every layout."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from petreid.data.schema import BOX_COLUMNS, LABEL_COLUMNS, SkippedFile


class Listing:
    """The paths and labels of a source's photos.

    `rows` requires the columns `path` and `animal`, which is the name as written, or empty. The optional columns are:

    - `source`, `LABEL_COLUMNS`, `BOX_COLUMNS` in pixels or fractions, `ANGLE_COLUMN` and metadata columns.
    - `capture_time`: the seconds since the epoch.
    - `parent`: the directories above the animal's, which may distinguish animals of equal names.
    - `identity`: the unique name of the animal. `assign_identities` adds it, unless the layout defines it.
    - `is_dataset`: `source` or `parent` is a dataset with its own names, and not, for example, the photographer.
    - `is_nested`: the photo is in a subdirectory of its animal's directory that is not a sighting.
    - `is_saved_split`: the row is from a split that petreid saved.

    `used_files` are the files that the labels were read from.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        notes: Iterable[str],
        skipped: Iterable[SkippedFile] = (),
        used_files: Iterable[Path] = (),
    ) -> None:
        defaults = {
            **dict.fromkeys([*LABEL_COLUMNS, "source", "parent"], ""),
            **dict.fromkeys(BOX_COLUMNS, float("nan")),
            **dict.fromkeys(["is_dataset", "is_nested", "is_saved_split"], False),
        }
        missing_columns = {column: value for column, value in defaults.items() if column not in rows}
        self.rows = rows.assign(**missing_columns).reset_index(drop=True)
        self.notes = list(notes)
        self.skipped = list(skipped)
        self.used_files = set(used_files)
