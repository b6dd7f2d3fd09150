"""Select the animals that are held out for test and validation, and check that the resulting split can be scored.

Each animal has a pseudorandom draw in [0, 1), derived from its name and the seed. It is a test animal if the draw is
below the test fraction, so its assignment depends on no other animal and is stable as the dataset grows.
"""

import re

import pandas as pd

from petreid.config.sections import SplitSettings
from petreid.errors import InputError
from petreid.formatting import format_count
from petreid.hashing import compute_hash, derive_seed

MIN_ANIMALS = 2
"""The minimum per split. Neither training nor a score is meaningful with fewer animals."""
SMALL_GALLERY_ANIMALS = 10
"""A gallery with fewer animals gets a note that its scores are unreliable."""

_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)
_DRAW_SCALE = 2**60
_GOLDEN_RATIO_STEP = 712544676207699905  # The fractional part of the golden ratio, times `_DRAW_SCALE`.


def describe_animals(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a frame indexed by identity, with the `animal` name and `is_scorable`: whether two photos can match."""
    animals = rows.groupby("identity").agg(animal=("animal", "first"), unit_count=("unit", "nunique"))
    return animals.assign(is_scorable=animals["unit_count"] > 1)


def sample_test_animals(
    animals: pd.DataFrame, settings: SplitSettings, reserved: pd.Index
) -> tuple[pd.Index, pd.Index]:
    """Return the test identities, and the subset of them that their draw alone would not select.

    That subset fills an absolute `settings.test` count, or the shortfall of a small dataset. Later runs pass it as
    `reserved`, so that it remains in the test set after the dataset has grown.
    """
    draws = pd.Series([_compute_test_draw(name, settings.seed) for name in animals["animal"]], animals.index, float)
    ranked = animals.assign(draw=draws).sort_values("draw", kind="stable")
    max_count = max(0, len(ranked) - 2 * MIN_ANIMALS)  # It grows by 1 per animal, so it never evicts a test animal.
    if settings.test < 1:
        drawn = ranked.index[ranked["draw"] < settings.test][:max_count]
        expected_count = ranked["is_scorable"].drop(drawn).sum() * settings.test / (1 - settings.test)
        min_count = max(MIN_ANIMALS, int(min(expected_count, settings.test * len(ranked)) / 2))
    else:
        drawn = ranked.index[:0]
        min_count = _validate_animal_count("test", settings.test, min(ranked["is_scorable"].sum(), max_count))
    selected = drawn.union(reserved)
    candidates = ranked.index[ranked["is_scorable"] & ~ranked.index.isin(selected)]
    shortfall = min(min_count - ranked.loc[selected, "is_scorable"].sum(), max_count - len(selected))
    selected = selected.union(candidates[: max(0, shortfall)])
    return selected, selected.difference(drawn)


def compute_reservation_key(settings: SplitSettings) -> str:
    """Hash the settings for which a reservation is valid. Another `seed` or `test` value starts with none."""
    return compute_hash(settings.seed, settings.test)[:12]


def sample_val_animals(animals: pd.DataFrame, settings: SplitSettings, fold: int) -> pd.Index:
    """Return the validation identities of `fold`, sampled from one source's non-test `animals`."""
    draws = [derive_seed(settings.seed, "val", name) for name in animals["animal"]]
    ranked = animals.assign(draw=draws).sort_values("draw", kind="stable")
    candidates = ranked.index[ranked["is_scorable"]]
    if settings.val == 0:
        return candidates[:0]
    if settings.folds > 1:
        return candidates[fold :: settings.folds]
    max_count = max(0, min(len(candidates), len(ranked) - MIN_ANIMALS))
    if settings.val >= 1:
        return candidates[: _validate_animal_count("val", settings.val, max_count)]
    return candidates[: min(max_count, max(MIN_ANIMALS, round(settings.val * len(candidates))))]


def validate_split(table: pd.DataFrame, settings: SplitSettings) -> list[str]:
    """Raise `InputError` if the split cannot give a meaningful score. Otherwise return notes on its limitations."""
    train, val, query, gallery = (table[table["split"] == split] for split in ("train", "val", "query", "gallery"))
    has_match = _has_match(query, gallery, "unit")
    animal_counts = {
        "training": train["identity"].nunique(),
        "validation": val.loc[_has_match(val, val, "unit"), "identity"].nunique(),
        "test": gallery["identity"].nunique() if has_match.any() else 0,
    }
    unit_counts = table.groupby("identity")["unit"].nunique()
    scorable_count = int((unit_counts > 1).sum())
    for split, animal_count in animal_counts.items():
        if animal_count < MIN_ANIMALS and not (settings.refit and split == "validation"):
            grouping_hint = (
                f" {table['reason'].count():,} photos are grouped as near-duplicates: if they are from separate "
                "sightings, set split.near_duplicates to copies or none."
            )
            raise InputError(
                f"Too few animals for the {split} split: it has {animal_count} and needs {MIN_ANIMALS}. There are "
                f"{format_count(table['digest'].nunique(), 'photo')} of {format_count(len(unit_counts), 'animal')}, "
                f"and {scorable_count:,} of these can be scored, which requires two photos that are neither copies nor "
                f"from one sighting. {_suggest_fix(split, scorable_count, settings)}"
                f"{grouping_hint if table['reason'].count() else ''}"
            )

    notes = []
    if unscorable_count := len(unit_counts) - scorable_count:
        notes.append(
            f"{format_count(unscorable_count, 'animal')} with one photo or sighting cannot be scored. Such an animal "
            "is used for training, or as a distractor in the gallery."
        )
    if not has_match.all():
        notes.append(
            "Queries with no match in the gallery are excluded from the ranking metrics: "
            f"{(~has_match).sum():,} of {len(query):,}."
        )
    if animal_counts["test"] < SMALL_GALLERY_ANIMALS:
        notes.append(
            f"The gallery has only {format_count(len(gallery), 'photo')} of {animal_counts['test']} animals, so test "
            "scores will be high and noisy. Add animals, or increase split.test."
        )
    if (query["day"] != "").any():
        has_other_day_match = _has_match(query[query["day"] != ""], gallery[gallery["day"] != ""], "day", "unit")
        notes.append(f"Queries with a match from another day: {has_other_day_match.sum():,} of {len(query):,}.")
    return notes


def _compute_test_draw(name: str, seed: int) -> float:
    """Map `name` to [0, 1).

    Numbered names follow the golden ratio sequence, so any consecutive range of them meets a fraction almost exactly.
    """
    if match := _NUMBERED_NAME_PATTERN.fullmatch(name):
        prefix, number, suffix = match.groups()
        offset = derive_seed(seed, "test", prefix, suffix)
        return (offset + int(number) * _GOLDEN_RATIO_STEP) % _DRAW_SCALE / _DRAW_SCALE
    return derive_seed(seed, "test", name) / _DRAW_SCALE


def _validate_animal_count(setting: str, count: float, max_count: int) -> int:
    if count > max_count:
        raise InputError(
            f"{setting}={count:.0f} exceeds the {max_count:,} animals that can be held out and scored. "
            f"Use a smaller number, or a fraction such as {setting}=0.2."
        )
    return int(count)


def _has_match(query: pd.DataFrame, gallery: pd.DataFrame, *differing_columns: str) -> pd.Series:
    """Return whether each query has a gallery photo of its identity that differs in all `differing_columns`.

    The count uses inclusion-exclusion, and supports one or two columns.
    """

    def count_equal_rows(*columns: str) -> pd.Series:
        keys = ["identity", *columns]
        return query[keys].join(gallery.groupby(keys).size().rename("count"), on=keys)["count"].fillna(0)

    excluded_counts = sum(count_equal_rows(column) for column in differing_columns)
    if len(differing_columns) > 1:
        excluded_counts -= count_equal_rows(*differing_columns)
    return count_equal_rows() > excluded_counts


def _suggest_fix(split: str, scorable_count: int, settings: SplitSettings) -> str:
    if scorable_count < 2 * MIN_ANIMALS or (scorable_count < 3 * MIN_ANIMALS and settings.folds == 1):
        return (
            f"Training, validation and test need {3 * MIN_ANIMALS} animals in total. Add photos, or add a larger "
            "--data and mark these photos with use=test."
        )
    if split == "validation":
        return "Decrease split.folds." if settings.folds > 1 else "Increase split.val, or set split.published=false."
    if split == "training":
        return "Add a --data to train on, decrease split.test or split.val, or set split.published=false."
    return "Add a --data to test on, increase split.test, or set split.published=false."
