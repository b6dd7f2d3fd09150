"""Storage of audit results: one Parquet file per audit, with one row per trial, test set and condition."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from filelock import FileLock
from numpy.typing import NDArray

from petreid.store.file_io import write_parquet
from petreid.store.integrity import is_damaged, report_damage
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import TrialRecord

AuditName = Literal["corruptions", "background", "reranking"]

REFERENCE = "original"
"""The condition against which the others are compared. It is a trial's first row in every audit."""
METRICS = ["test_map", "test_rank1", "test_rank5", "test_rank10"]
COLUMNS = ["trial", "scoring", "cohort", "method", "seed", "crop", "condition", "detail", *METRICS, "test_queries"]


def get_audit_path(directory: OutputDirectory, audit: AuditName) -> Path:
    return directory.path / "audits" / f"{audit}.parquet"


def read_audit(directory: OutputDirectory, audit: AuditName) -> pd.DataFrame:
    """Return an audit's rows of the evaluations that exist. A damaged file is reported, and has none."""
    rows = _read_rows(get_audit_path(directory, audit))
    if rows.empty:
        return rows
    evaluations = (evaluation for record in directory.iter_records() for evaluation in record.list_evaluations())
    return rows[match_evaluations(rows, evaluations)].reset_index(drop=True)


def update_audit(directory: OutputDirectory, audit: AuditName, rows: pd.DataFrame) -> None:
    """Store `rows`, replacing any existing rows of the same trials and test sets."""
    with FileLock(directory.path / "audits.lock"):
        existing = _read_rows(path := get_audit_path(directory, audit))
        retained = existing[~_get_keys(existing).isin(_get_keys(rows))]
        merged = pd.concat([retained, rows], ignore_index=True) if len(retained) else rows
        write_parquet(path, merged[COLUMNS].astype({"seed": "Int64"}))


def match_evaluations(rows: pd.DataFrame, records: Iterable[TrialRecord]) -> NDArray[np.bool_]:
    """Return the mask of the audit `rows` that have the trial and the test set of one of `records`."""
    return np.asarray(_get_keys(rows).isin({(record.trial, record.scoring) for record in records}))


def _get_keys(rows: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(rows[["trial", "scoring"]])


def _read_rows(path: Path) -> pd.DataFrame:
    if is_damaged(path):
        report_damage(path, f"`petreid audit {path.stem}` recomputes it.")
    return pd.DataFrame(columns=COLUMNS) if is_damaged(path, required=True) else pd.read_parquet(path)
