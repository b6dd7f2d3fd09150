"""Persist the animals that were reserved to fill a test set, so that they remain test animals in every later run.

A reservation is a row of a split table whose `reserved` column is not null. It identifies a photo by its content, and
so survives moves and renames. Reservations are stored in each saved split and in the user's state directory.
"""

import hashlib
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import pandas as pd

from petreid.console import print_to_stderr
from petreid.data.schema import BOX_COLUMNS, TEST_SPLITS
from petreid.errors import InputError
from petreid.store.file_io import write_bytes

_PHOTO_KEY_COLUMNS = ["digest", *BOX_COLUMNS]
_COLUMNS = ["reserved", "split", *_PHOTO_KEY_COLUMNS]


def get_reservation_directory() -> Path:
    """Return the directory of reservations, in ``$PETREID_STATE`` or else in the user's state directory."""
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "petreid")
    return Path(os.environ.get("PETREID_STATE") or default).expanduser() / "reservations"


def save_reservations(split_table: pd.DataFrame) -> None:
    """Store the reservations of `split_table` in the state directory.

    Each file is immutable, atomically written and named by its content, so concurrent commands need no lock.
    """
    rows = split_table.loc[split_table["reserved"].notna(), _COLUMNS]
    if rows.empty:
        return
    content = rows.to_parquet(index=False)
    path = get_reservation_directory() / f"{hashlib.sha256(content).hexdigest()[:16]}.parquet"
    try:
        if not path.exists():
            write_bytes(path, content)
    except OSError as error:
        print_to_stderr(
            f"Warning: {path.parent} is not writable ({error.strerror}), so the test animals are reserved only in "
            "this output directory. Set PETREID_STATE to a writable directory."
        )


class SplitHistory:
    """The saved splits of one output directory, and the reservations of all output directories."""

    def __init__(self, split_paths: Iterable[Path]) -> None:
        self._split_paths = list(split_paths)

    def find_local_reservations(self, rows: pd.DataFrame, reservation_key: str) -> pd.Index:
        """Return the identities in `rows` that a split of this output directory reserved."""
        return _find_reserved_identities(rows, self._saved_splits, reservation_key)

    def find_shared_reservations(self, rows: pd.DataFrame, reservation_key: str, test_ids: pd.Index) -> pd.Index:
        """Return the identities in `rows`, other than `test_ids`, that any output directory reserved.

        The result is empty if this output directory has already trained on all of them and on none of `test_ids`.
        Its split then predates the reservations, and changing it would retrain every trial of a resumed study.
        """
        tables = [_read_table(path) for path in sorted(get_reservation_directory().glob("*.parquet"))]
        reserved_ids = _find_reserved_identities(rows, tables, reservation_key).difference(test_ids)
        for table in self._saved_splits if len(reserved_ids) else ():
            trained_ids = _match_identities(rows, table[~table["split"].isin(TEST_SPLITS)])
            if reserved_ids.isin(trained_ids).all() and not test_ids.isin(trained_ids).any():
                return reserved_ids[:0]
        return reserved_ids

    @cached_property
    def _saved_splits(self) -> list[pd.DataFrame]:
        return [_read_table(path) for path in self._split_paths]


def _read_table(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path, columns=_COLUMNS)
    except ValueError:
        raise InputError(f"The saved split {path} is truncated or damaged. Restore or delete it.") from None


def _find_reserved_identities(rows: pd.DataFrame, tables: list[pd.DataFrame], reservation_key: str) -> pd.Index:
    reserved = [table[table["reserved"] == reservation_key] for table in tables]
    return _match_identities(rows, pd.concat(reserved)) if reserved else pd.Index(rows["identity"][:0])


def _match_identities(rows: pd.DataFrame, photos: pd.DataFrame) -> pd.Index:
    """Return the identities in `rows` that have one of `photos`. In a photo of several animals, the box must match."""
    rows = rows[rows["digest"].isin(photos["digest"])]
    is_shared = rows.duplicated("digest", keep=False)
    box_matches = rows[is_shared].merge(photos[_PHOTO_KEY_COLUMNS].drop_duplicates())
    return pd.Index(pd.concat([rows.loc[~is_shared, "identity"], box_matches["identity"]]).unique())
