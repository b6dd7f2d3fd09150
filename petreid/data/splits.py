"""Split photos into training, validation and test sets with disjoint identities."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from petreid.config.sections import SplitSettings
from petreid.data.duplicates import drop_conflicting_photos, drop_val_leaks
from petreid.data.grouping import REASON_DESCRIPTIONS, group_near_duplicates, select_conflicts, select_links
from petreid.data.holdout import (
    compute_reservation_key,
    describe_animals,
    sample_test_animals,
    sample_val_animals,
    validate_split,
)
from petreid.data.loading import PhotoSet
from petreid.data.reservations import SplitHistory, get_reservation_directory
from petreid.data.schema import (
    LABEL_COLUMNS,
    TEST_SPLITS,
    Diagnostics,
    SkippedFile,
    list_box_columns,
    select_columns,
)
from petreid.formatting import format_count, format_list
from petreid.hashing import compute_hash, derive_seed

SPLIT_NAMES = ("train", "val", "query", "gallery")
"""The values of the `split` column of a `Split`, in row order."""

_GROUP_COLUMNS = ["identity", "path", "unit", "reason"]


@dataclass(frozen=True)
class Split:
    """Photos that are ready for training and scoring."""

    table: pd.DataFrame
    """One row per photo, sorted by split and then by content. As a Parquet source, it reproduces this split."""
    name: str
    """For display only."""
    synthetic: bool
    cohort: str
    """A hash of the photos' content, labels and split. It is equal across folds and refits, and ignores paths."""
    near_duplicates: pd.DataFrame
    """The `identity`, `path`, `unit` and `reason` of the photos of each group that contains near-duplicates."""
    skipped: list[SkippedFile]
    notes: list[str]
    """One sentence per decision made while reading and splitting."""


def split_photos(photos: PhotoSet, settings: SplitSettings, previous_paths: Iterable[Path] = ()) -> Split:
    """Split `photos` by identity, or raise `InputError` if the result could not be trained and scored on.

    `previous_paths` lists the splits saved in the same output directory. Animals that were reserved to fill a small
    test set, there or by `save_reservations`, remain test animals. This function writes nothing.
    """
    diagnostics = Diagnostics([*photos.notes], [*photos.skipped])
    source_settings = {name: source.resolve_split_settings(settings) for name, source in photos.sources.items()}
    history = SplitHistory(previous_paths)
    source_tables = []
    for name, rows in photos.table.fillna(dict.fromkeys(LABEL_COLUMNS, "")).assign(reserved="").groupby("origin"):
        rows = _apply_given_split(rows, name, photos.sources[name].options.use, source_settings[name], diagnostics)
        rows = group_near_duplicates(rows, photos.links, name, source_settings[name], diagnostics)
        if (rows["split"] == "").all():
            rows = _hold_out_test(rows, name, source_settings[name], history, diagnostics)
        source_tables.append(rows)
    rows = pd.concat(source_tables)
    conflicts = select_conflicts(rows, photos.links, settings)
    rows = drop_conflicting_photos(rows, conflicts, diagnostics)
    val_conflicts = conflicts.drop(select_links(conflicts, rows[rows["is_saved_split"]]).index)
    is_test = rows["split"].isin(TEST_SPLITS)
    _report_shared_names(rows[is_test], rows[~is_test], diagnostics)
    test_tables = [
        split_query_gallery(source_rows, source_settings[name])
        for (name, _), source_rows in rows[is_test].groupby(["origin", "source"])
    ]

    def build_fold_table(fold: int, fold_diagnostics: Diagnostics, *, refit: bool = False) -> pd.DataFrame:
        training_tables = [
            source_rows.assign(split="train") if refit else _hold_out_val(source_rows, source_settings[name], fold)
            for name, source_rows in rows[~is_test].groupby("origin")
        ]
        training_rows = drop_val_leaks(pd.concat([rows[:0], *training_tables]), val_conflicts, fold_diagnostics)
        table = _sort_rows(pd.concat([training_rows, *test_tables]))
        return table.assign(group=_derive_group_names(table).to_numpy())

    if settings.folds > 1:
        validate_split(build_fold_table(settings.folds - 1, Diagnostics()), settings)  # The last fold is the smallest.
    table = build_fold_table(settings.fold, diagnostics, refit=settings.refit)
    first_fold = build_fold_table(0, Diagnostics()) if settings.fold or settings.refit else table
    diagnostics.notes += validate_split(table, settings)
    return Split(
        table=select_columns(table, ["reserved"]),
        name=photos.name,
        synthetic=photos.synthetic,
        cohort=compute_hash(_hash_content(first_fold), settings.folds, settings.seed if settings.folds > 1 else None),
        near_duplicates=rows.loc[rows["reason"].notna().groupby(rows["unit"]).transform("any"), _GROUP_COLUMNS],
        skipped=diagnostics.skipped,
        notes=diagnostics.notes,
    )


def split_query_gallery(rows: pd.DataFrame, settings: SplitSettings) -> pd.DataFrame:
    """Assign one source's test rows to `query` or `gallery`. Published queries are kept."""
    is_published_query = rows["split"] == "query"
    if is_published_query.any() and not is_published_query.all():
        return rows.assign(split=rows["split"].where(is_published_query, "gallery"))
    if is_published_query.all() or settings.queries == "all":
        return pd.concat([rows.assign(split="query"), rows.assign(split="gallery")])

    draws = [derive_seed(settings.seed, "query", digest) for digest in rows["digest"]]
    rows = rows.assign(draw=draws).sort_values("draw", kind="stable")
    is_first_in_unit = ~rows.duplicated("unit")
    unit_ranks = is_first_in_unit.groupby(rows["identity"]).cumsum().groupby(rows["unit"]).transform("first")
    unit_counts = is_first_in_unit.groupby(rows["identity"]).transform("sum")
    if settings.queries == "half":
        in_query_unit = unit_ranks <= unit_counts // 2
        query_rows = rows[in_query_unit]
    else:
        in_query_unit = (unit_ranks == 1) & (unit_counts > 1)
        query_rows = rows[in_query_unit & is_first_in_unit]
    gallery_rows = rows[~in_query_unit]
    if settings.gallery != "rest":
        gallery_rows = gallery_rows.drop_duplicates("identity")
    return pd.concat([query_rows.assign(split="query"), gallery_rows.assign(split="gallery")])


def summarize_dataset(photos: PhotoSet, split: Split | None) -> dict[str, Any]:
    """Return the output of ``petreid data --json``. If `split` is None, as for too few photos, each split is empty."""
    result = split or photos
    table = split.table if split else photos.table[:0]
    skipped_by_split = [file.path for file in result.skipped[len(photos.skipped) :]]
    candidates = photos.table.loc[photos.table["path"].isin(skipped_by_split), ["path", "identity"]]
    is_used = pd.MultiIndex.from_frame(candidates).isin(table.set_index(["path", "identity"]).index)
    usable_rows = photos.table.drop(candidates.index[~is_used])  # A group photo may be skipped for only one animal.
    return {
        "name": photos.name,
        "synthetic": photos.synthetic,
        **_summarize_counts(usable_rows, table),
        "sources": {
            name: _summarize_counts(rows, table[table["source"] == name])
            for name, rows in usable_rows.groupby("source")
        },
        "cohort": split.cohort if split else None,
        "notes": result.notes,
        "groups": _summarize_groups(split.near_duplicates) if split else [],
        "skipped": [file._asdict() for file in result.skipped],
    }


def _apply_given_split(
    rows: pd.DataFrame, source_name: str, use: str, settings: SplitSettings, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Assign one source's animals by its `use` option or its published split. Otherwise clear `split`."""
    if not settings.published:
        rows = rows.assign(split="", is_saved_split=False)
    if use == "all":
        return _apply_published_split(rows, source_name, diagnostics)
    purpose = "training" if use == "train" else "testing"
    diagnostics.notes.append(f"{source_name}: all its animals are used for {purpose}.")
    return rows.assign(split=rows["split"].where((rows["split"] == "query") & (use == "test"), use))


def _hold_out_test(
    rows: pd.DataFrame, source_name: str, settings: SplitSettings, history: SplitHistory, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Assign each animal of one source to training or test by sampling."""
    reservation_key = compute_reservation_key(settings)
    animals = describe_animals(rows)
    local_ids = history.find_local_reservations(rows, reservation_key)
    test_ids, reserved_ids = sample_test_animals(animals, settings, local_ids)
    shared_ids = history.find_shared_reservations(rows, reservation_key, test_ids)
    if len(shared_ids):
        test_ids, reserved_ids = sample_test_animals(animals, settings, local_ids.union(shared_ids))
    note = f"{source_name}: {len(test_ids):,} of its {format_count(len(animals), 'animal')} are sampled for testing"
    if len(reserved_ids) and (settings.test < 1 or len(shared_ids)):
        note += (
            f", {len(reserved_ids):,} of them reserved to fill a test set. A sweep records these in "
            f"{get_reservation_directory()}, and they remain test animals in every output directory"
        )
    diagnostics.notes.append(f"{note}.")
    return rows.assign(
        split=rows["identity"].isin(test_ids).map({True: "test", False: "train"}),
        reserved=rows["reserved"].mask(rows["identity"].isin(reserved_ids), reservation_key),
    )


def _apply_published_split(rows: pd.DataFrame, source_name: str, diagnostics: Diagnostics) -> pd.DataFrame:
    """Make one source's published split disjoint in identities, or clear `split` if a test set must be sampled."""
    rows = _resolve_published_val(_fill_missing_splits(rows), source_name, diagnostics)
    is_test = rows["split"].isin(TEST_SPLITS)
    test_ids = rows.loc[is_test, "identity"].unique()
    if not len(test_ids):
        return rows.assign(split="")
    is_leak = ~is_test & rows["identity"].isin(test_ids)
    leaked_ids = rows.loc[is_leak, "identity"].unique()
    if 2 * len(leaked_ids) >= len(test_ids):
        diagnostics.notes.append(
            f"{source_name}: {len(leaked_ids):,} of its {format_count(len(test_ids), 'test animal')} also have "
            "training photos, so it is split again, by animal. If equal names in its two splits are different "
            "animals, pass the splits as two sources, with use=train and use=test."
        )
        return rows.assign(split="")
    diagnostics.notes.append(f"{source_name}: its published split is kept.")
    if len(leaked_ids):
        diagnostics.notes.append(
            f"{source_name}: the training photos of test animals are skipped ({format_list(sorted(leaked_ids))})."
        )
    return diagnostics.drop_rows(rows, is_leak, "it is a training photo of a test animal")


def _fill_missing_splits(rows: pd.DataFrame) -> pd.DataFrame:
    """Assign each photo that the published split omits to its animal's split, or to `train` for a new animal."""
    is_missing = rows["split"] == ""
    if is_missing.all() or not is_missing.any():
        return rows
    split_by_identity = rows.loc[~is_missing].sort_values("split").groupby("identity")["split"].first()
    inferred_splits = rows["identity"].map(split_by_identity.replace("query", "gallery")).fillna("train")
    return rows.assign(split=rows["split"].mask(is_missing, inferred_splits))


def _resolve_published_val(rows: pd.DataFrame, source_name: str, diagnostics: Diagnostics) -> pd.DataFrame:
    """Decide whether the published `val` rows are training, validation or test data."""
    is_val = rows["split"] == "val"
    if not is_val.any():
        return rows
    in_train = rows["identity"].isin(rows.loc[rows["split"] == "train", "identity"])
    if 2 * rows.loc[is_val & in_train, "identity"].nunique() >= rows.loc[is_val, "identity"].nunique():
        split, note = "train", "its val split contains the training animals, so it is used for training"
    elif rows["split"].isin(TEST_SPLITS).any():
        split, note = "val", "its val split has separate animals, so it is used for validation"
    else:
        split, note = "test", "its val split has separate animals and there is no test split, so it is used for testing"
    diagnostics.notes.append(f"{source_name}: {note}.")
    return rows.assign(split=rows["split"].mask(is_val, split).mask(is_val & in_train, "train"))


def _report_shared_names(test_rows: pd.DataFrame, training_rows: pd.DataFrame, diagnostics: Diagnostics) -> None:
    """Name the test animals whose name another source trains on. Numbers are ignored, since they often repeat."""
    test_animals, training_animals = (
        rows[["animal", "origin"]].drop_duplicates() for rows in (test_rows, training_rows)
    )
    pairs = test_animals.merge(training_animals, on="animal")
    names = pairs.loc[(pairs["origin_x"] != pairs["origin_y"]) & ~pairs["animal"].str.isdecimal(), "animal"].unique()
    if len(names):
        diagnostics.notes.append(
            f"Test animals that have the name of another source's training animal ({format_list(sorted(names))}) are "
            "treated as different animals. If they are the same, test scores are too high: merge the sources."
        )


def _hold_out_val(rows: pd.DataFrame, settings: SplitSettings, fold: int) -> pd.DataFrame:
    """Assign one source's non-test rows to `train` or `val`. Without folds, a published `val` split is kept."""
    if settings.folds == 1 and settings.val > 0 and (rows["split"] == "val").any():
        return rows
    val_ids = sample_val_animals(describe_animals(rows), settings, fold)
    return rows.assign(split=rows["identity"].isin(val_ids).map({True: "val", False: "train"}))


def _sort_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort by split, and then by the index, which `read_photos` ordered by content."""
    return rows.sort_index(kind="stable").sort_values("split", key=pd.Index(SPLIT_NAMES).get_indexer, kind="stable")


def _derive_group_names(table: pd.DataFrame) -> pd.Series:
    """Name each group by the digest of its first photo, so that names are unique across animals and sources."""
    return table.groupby("unit")["digest"].transform("first").str[:16].where(table["group"] != "", "")


def _hash_content(table: pd.DataFrame) -> str:
    """Hash the digests, splits, boxes and labels. Labels are factorized, so their spelling has no effect."""
    hasher = hashlib.sha256("".join((table["digest"] + table["split"]).tolist()).encode())
    hasher.update(table[list_box_columns(table)].fillna(-1).to_numpy("<f8").tobytes())
    for column in ("identity", "source", "species", "group", "day"):
        hasher.update(table[column].mask(table[column] == "").factorize()[0].astype("<i8").tobytes())
    return hasher.hexdigest()


def _summarize_groups(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the `identity`, `reasons` and `paths` of each group, the largest first."""
    groups: dict[int, dict[str, Any]] = {}
    for identity, path, unit, reason in rows.sort_values("path").to_numpy().tolist():
        group = groups.setdefault(unit, {"identity": identity, "reasons": [], "paths": []})
        group["paths"].append(path)
        if (description := REASON_DESCRIPTIONS.get(reason)) and description not in group["reasons"]:
            group["reasons"].append(description)
    return sorted(groups.values(), key=lambda group: -len(group["paths"]))


def _summarize_counts(usable_rows: pd.DataFrame, split_table: pd.DataFrame) -> dict[str, Any]:
    splits = {split: _count_photos(split_table[split_table["split"] == split]) for split in SPLIT_NAMES}
    return {**_count_photos(usable_rows), "splits": splits}


def _count_photos(rows: pd.DataFrame) -> dict[str, int]:
    return {"photos": len(rows), "identities": rows["identity"].nunique()}
