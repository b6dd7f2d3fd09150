"""Remove duplicate photos, so that each image counts once and never appears in both training and test data."""

import numpy as np
import pandas as pd

from petreid.data.grouping import get_link_values, select_links
from petreid.data.near_duplicates import Reason
from petreid.data.schema import TEST_SPLITS, Diagnostics, list_box_columns
from petreid.errors import InputError

_SPLIT_PRIORITY = {"query": 1, "test": 2, "gallery": 3}
"""Among duplicates, the photo with the lowest value is kept. Every other split has the value 0."""


def drop_duplicate_photos(rows: pd.DataFrame, diagnostics: Diagnostics) -> pd.DataFrame:
    """Keep one row per image, identity and box, and drop copies that are nested in another animal's directory."""
    candidates = rows[rows.duplicated("pixel_digest", keep=False)]
    if candidates.empty:
        return rows
    ranked = candidates.assign(
        priority=candidates["split"].map(_SPLIT_PRIORITY).fillna(0),
        is_undated=candidates["day"] == "",
        path_length=candidates["path"].str.len(),
    ).sort_values(["is_nested", "priority", "is_undated", "digest", "group", "day", "path_length", "path"])
    is_nested_copy = ranked["is_nested"] & ranked.duplicated("pixel_digest")
    is_copy = ranked.duplicated(["pixel_digest", "identity", *list_box_columns(rows)]) | is_nested_copy
    original_paths = ranked.groupby("pixel_digest")["path"].transform("first")
    # A file that a table lists twice is still used, so it is not reported as skipped.
    diagnostics.drop_rows(ranked, is_copy & (ranked["path"] != original_paths), "it is a copy of " + original_paths)
    return rows.drop(ranked.index[is_copy])


def drop_conflicting_photos(rows: pd.DataFrame, conflicts: pd.DataFrame, diagnostics: Diagnostics) -> pd.DataFrame:
    """Drop the photos that `conflicts` link to another animal. Every row must be assigned to training or test.

    Between a training and a test animal the training row is kept, because no test photo may affect training. Animals
    with their own boxes may share a photo if all of them are training or all are test animals.
    """
    if conflicts.empty:
        return rows
    ends = _list_link_ends(rows, conflicts, rows["split"].isin(TEST_SPLITS))
    is_leak = ends["is_held_out"] & ~ends["other_is_held_out"]
    # Training photos that are only similar may be distinct. `drop_val_leaks` separates them where it matters.
    is_ambiguous = (ends["is_held_out"] == ends["other_is_held_out"]) & (
        ends["is_held_out"] | (ends["reason"] <= Reason.COPY)
    )
    mislabeled = ends[ends["is_same_region"] & (is_leak | is_ambiguous)]
    if 2 * mislabeled["row"].nunique() >= len(rows):
        raise InputError(
            f"{mislabeled['row'].nunique():,} of the {len(rows):,} photos are assigned to more than one animal, such "
            f"as {mislabeled['identities'].iloc[0]}. Check whether a source is given twice, or whether its directory "
            "contains a copy of itself."
        )
    training_ids = _find_training_identities(rows, ends[is_leak & ends["is_same_region"]])
    rows = _drop_link_ends(rows, pd.concat([mislabeled, ends[is_leak]]), diagnostics)
    reason = "its animal shares photos with a training animal, so the two are treated as one"
    return diagnostics.drop_rows(rows, rows["identity"].isin(training_ids), reason)


def drop_val_leaks(rows: pd.DataFrame, conflicts: pd.DataFrame, diagnostics: Diagnostics) -> pd.DataFrame:
    """Drop the `val` rows that `conflicts` link to a `train` row, or to the same region of another `val` row."""
    ends = _list_link_ends(rows, conflicts, rows["split"] == "val")
    is_leak = ends["is_held_out"] & (ends["is_same_region"] | ~ends["other_is_held_out"])
    return _drop_link_ends(rows, ends[is_leak], diagnostics)


def _find_training_identities(rows: pd.DataFrame, leaks: pd.DataFrame) -> pd.Index:
    """Return the test identities that are training animals, given the `leaks` whose `row` repeats a training photo.

    One copy in another source suffices. Within a source it may be mislabeled, so most photos must be `leaks`.
    """
    leak_fractions = rows.index.to_series().isin(leaks["row"]).groupby(rows["identity"]).mean()
    is_external_copy = np.not_equal(*get_link_values(leaks, rows["origin"])) & (leaks["reason"] <= Reason.COPY)
    return leak_fractions.index[leak_fractions > 0.5].union(
        rows.loc[leaks["row"][is_external_copy], "identity"].unique()
    )


def _list_link_ends(rows: pd.DataFrame, links: pd.DataFrame, is_held_out: pd.Series) -> pd.DataFrame:
    """Return each of the `links` within `rows` twice, once with each of its ends as the `row`."""
    links = select_links(links, rows)
    links = links.assign(
        identities=[" and ".join(sorted(pair)) for pair in zip(*get_link_values(links, rows["identity"]), strict=True)]
    )
    first_is_held_out, second_is_held_out = get_link_values(links, is_held_out)
    ends = [
        links.assign(row=links["first"], is_held_out=first_is_held_out, other_is_held_out=second_is_held_out),
        links.assign(row=links["second"], is_held_out=second_is_held_out, other_is_held_out=first_is_held_out),
    ]
    return pd.concat(ends, ignore_index=True)


def _drop_link_ends(rows: pd.DataFrame, ends: pd.DataFrame, diagnostics: Diagnostics) -> pd.DataFrame:
    reasons = {}
    for end in ends.drop_duplicates("row").itertuples():
        if not end.is_same_region:
            reasons[end.row] = f"it shows both {end.identities}, and is used only for the one in training"
        else:
            photo = "the same photo" if end.reason <= Reason.COPY else "a nearly identical photo"
            reasons[end.row] = f"{photo} is assigned to {end.identities}"
    return diagnostics.drop_rows(rows, rows.index.to_series().isin(reasons), pd.Series(reasons))
