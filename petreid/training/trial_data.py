"""The rows of a split table that a trial uses, and the hashes of their content. This module does not import torch."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from safetensors import safe_open

from petreid.config.sections import TrainSettings
from petreid.cropping.cropper import Cropper
from petreid.evaluation import scoring
from petreid.evaluation.seen_photos import SEEN_PHOTOS_FILE, SeenPhotos
from petreid.hashing import compute_hash
from petreid.store.integrity import is_damaged, report_damage
from petreid.store.records import TrialRecord

SCORED_SPLITS = ("val", "query", "gallery")


def get_split_indices(table: pd.DataFrame, split: str) -> list[int]:
    indices: list[int] = np.flatnonzero(table["split"] == split).tolist()
    return indices


def group_training_rows(table: pd.DataFrame, train: TrainSettings) -> list[NDArray[np.int64]]:
    """Return the row indices of each training animal, indexed by label and ordered by content, not by any name.

    `train.max_photos` keeps the first rows in that order, so a smaller set is a subset of every larger one.
    """
    ordered = table.reset_index(drop=True).query("split == 'train'").sort_values("digest", kind="stable")
    groups = sorted(ordered.groupby("identity").indices.values(), key=lambda indices: indices[0])
    max_photos = None if train.max_photos == "all" else train.max_photos
    return [ordered.index.to_numpy()[indices[:max_photos]] for indices in groups if len(indices) >= train.min_photos]


def get_prompt_nouns(table: pd.DataFrame, rows_by_label: list[NDArray[np.int64]]) -> list[str]:
    """Return the noun of each animal's prompt: its species, or "animal"."""
    return [species or "animal" for species in table["species"].fillna("").iloc[[rows[0] for rows in rows_by_label]]]


def list_training_groups(table: pd.DataFrame, rows_by_label: list[NDArray[np.int64]]) -> list[tuple[int, int]]:
    """Return the index among the training photos, and the group code, of each photo that has a group."""
    (codes,) = _encode_labels(table.iloc[[row for rows in rows_by_label for row in rows]], "group")
    return [(index, code) for index, code in enumerate(codes) if code >= 0]


def compute_training_key(table: pd.DataFrame, rows_by_label: list[NDArray[np.int64]], cropper: Cropper) -> str:
    """Hash all the data that training and epoch selection read. No test photo is included."""
    photo_keys = np.array([cropper.get_photo_key(row) for row in table.itertuples()])
    val_rows = get_split_indices(table, "val")
    labels = _encode_labels(table.iloc[val_rows], "identity", "group")
    return compute_hash([photo_keys[rows].tolist() for rows in rows_by_label], photo_keys[val_rows].tolist(), labels)


def compute_scoring_key(table: pd.DataFrame, cropper: Cropper) -> str:
    """Hash all the data that scoring reads, and the version of the metrics."""
    scored = table[table["split"].isin(SCORED_SPLITS)]
    photo_keys = [cropper.get_photo_key(row) for row in scored.itertuples()]
    labels = _encode_labels(scored, "identity", "group", "day", "species", "source")
    sources = scored["source"].unique().tolist()
    source_names = sources if len(sources) > 1 else None  # With several sources, metric names include them.
    return compute_hash(scoring.VERSION, photo_keys, scored["split"].tolist(), labels, source_names)


def load_seen_photos(model_path: Path, record: TrialRecord, table: pd.DataFrame) -> SeenPhotos:
    """Return the photos of a trial model's animals: from its file if that is intact, and otherwise from `table`."""
    path = model_path / SEEN_PHOTOS_FILE
    if not is_damaged(path, required=True):
        return SeenPhotos.from_directory(model_path)
    is_fitted = bool(safe_open(model_path / "weights.safetensors", "numpy").keys())  # `zero_shot` stores no tensor.
    training_rows = table[(table["split"] == "train") & is_fitted]
    photo_counts = training_rows.groupby("identity")["digest"].transform("size")
    training_rows = training_rows[photo_counts >= record.settings.get("train.min_photos", 1)]
    seen_photos = SeenPhotos.from_rows(training_rows, table[table["split"] == "val"], salt=record.trial)
    if path.exists():
        report_damage(path, "It is recomputed from the split.")
        with suppress(OSError):  # The directory may be read-only.
            seen_photos.write_to_directory(model_path)
    return seen_photos


def _encode_labels(rows: pd.DataFrame, *columns: str) -> list[list[int]]:
    return [pd.factorize(rows[column])[0].tolist() for column in columns]
