"""Builds the model card of an exported model: its settings, its data and scores, and its match thresholds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from petreid.analysis.metrics import MISSING, SPLIT_LABELS, format_value
from petreid.evaluation.calibration import DEFAULT_FALSE_ALARM_RATE, Calibration
from petreid.formatting import SYNTHETIC_NOTE, format_count
from petreid.rendering.tables import Table
from petreid.store.records import TrialRecord

if TYPE_CHECKING:
    from pandas import DataFrame

_SETTING_KEYS = (
    "method",
    "backbone",
    "join.backbones",
    "clip",
    "image_size",
    "crop",
    "detector.model",
    "detector.segmenter",
    "loss",
    "seed",
)
_METRIC_LABELS = {
    "map": "mAP",
    "rank1": "Rank-1",
    "rank5": "Rank-5",
    "chance_map": "chance mAP",
    "chance_rank1": "chance Rank-1",
}
_SPLITS_BY_LABEL = {"training": ["train"], "validation": ["val"], "test": ["query", "gallery"]}


def build_model_card(record: TrialRecord, split_table: DataFrame, calibration: Calibration) -> list[Table]:
    return [_build_settings_table(record), _build_data_table(record, split_table), _build_threshold_table(calibration)]


def _build_settings_table(record: TrialRecord) -> Table:
    cells = [[key, str(record.settings[key])] for key in _SETTING_KEYS if key in record.settings]
    return Table(f"petreid model of trial {record.trial}", ["setting", "value"], cells, text_columns=(0, 1))


def _build_data_table(record: TrialRecord, split_table: DataFrame) -> Table:
    prefixes = {label: prefix for prefix, label in SPLIT_LABELS.items()}
    cells = []
    for label, splits in _SPLITS_BY_LABEL.items():
        rows = split_table[split_table["split"].isin(splits)]
        scores = [_format_metric(record, f"{prefixes.get(label)}_{metric}") for metric in _METRIC_LABELS]
        cells.append([label, f"{rows['identity'].nunique():,}", f"{rows['digest'].nunique():,}", *scores])
    notes = ["Scores are percentages. No animal is in two splits."]
    if record.data.synthetic:
        notes.append(SYNTHETIC_NOTE)
    return Table(f"Data: {record.data.name}", ["split", "animals", "photos", *_METRIC_LABELS.values()], cells, notes)


def _format_metric(record: TrialRecord, column: str) -> str:
    value = record.metrics.get(column)
    return MISSING if value is None else format_value(value, column)


def _build_threshold_table(calibration: Calibration) -> Table:
    """List each species' threshold at gallery sizes of 10, 100, ... photos, up to the largest that it supports."""
    cells = []
    for impostors in calibration.impostors:
        max_photos = impostors.get_max_photos(DEFAULT_FALSE_ALARM_RATE)
        max_animals = impostors.get_max_animals(DEFAULT_FALSE_ALARM_RATE)
        if not (max_photos and max_animals):
            continue
        for photo_count in [*(10**power for power in range(1, 9) if 10**power < max_photos), max_photos]:
            animal_count = min(photo_count, max_animals)
            gallery_size = f"{format_count(photo_count, 'photo')} of up to {format_count(animal_count, 'animal')}"
            threshold = impostors.compute_threshold(DEFAULT_FALSE_ALARM_RATE, photo_count)
            cells.append([impostors.species or "any", gallery_size, f"{threshold:.3f}"])
    note = "A larger gallery is uncalibrated." if cells else "There were too few validation animals to set a threshold."
    title = f"Match thresholds for a false alarm rate below {DEFAULT_FALSE_ALARM_RATE:.0%} per search"
    return Table(title, ["species", "gallery", "threshold"], cells, [note], text_columns=(0, 1))
