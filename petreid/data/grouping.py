"""Merge near-duplicates and the groups that a source gives into units. The photos of one unit never match."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from petreid.config.sections import SplitSettings
from petreid.data.near_duplicates import Reason
from petreid.data.schema import TEST_SPLITS, Diagnostics
from petreid.formatting import format_count, format_list

REASON_DESCRIPTIONS = {
    Reason.COPY: "resized or recompressed copies",
    Reason.CLIP: "frames of one clip by file name",
    Reason.BURST: "bursts by capture time",
    Reason.SIMILAR: "nearly identical images",
}

_MAX_REASON_BY_SETTING = {"none": Reason.IDENTICAL, "copies": Reason.COPY, "all": Reason.SIMILAR}


def group_near_duplicates(
    rows: pd.DataFrame, links: pd.DataFrame, source_name: str, settings: SplitSettings, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Group one source's `rows`, whose `split` is the published split that is kept, or empty.

    It adds three columns: `unit`, `max_reason` (the last `Reason` that applies to the row) and `reason` (the first
    key of `REASON_DESCRIPTIONS` that linked the row, or NaN). `group` is not empty for each grouped row.
    """
    rows = rows.assign(max_reason=_get_max_reasons(rows, settings))
    links = select_links(links[links["is_same_animal"]], rows)
    given_keys = rows["group"].where(rows["group"] != "", rows["digest"])
    given_units = rows.index.to_series().groupby([rows["identity"], given_keys]).transform("min")
    links = links[np.not_equal(*get_link_values(links, given_units))]
    is_applied = links["reason"] <= np.minimum(*get_link_values(links, rows["max_reason"]))
    applied = links.assign(reason=links["reason"].clip(lower=Reason.COPY))[is_applied]

    node_count = rows.index.max() + 1
    graph = coo_array((np.ones(len(applied)), get_link_values(applied, given_units)), shape=(node_count, node_count))
    components = connected_components(graph, directed=False)[1][given_units]
    rows = rows.assign(
        unit=given_units.groupby(components).transform("min"),
        reason=applied.melt("reason", ["first", "second"]).groupby("value")["reason"].min(),
    )
    is_merged = rows["unit"].isin(rows.loc[rows["reason"].notna(), "unit"])
    if is_merged.any():
        diagnostics.notes.append(f"{source_name}: {_describe_groups(rows[is_merged])}")
    if settings.near_duplicates == "all" and (query_count := _count_linked_queries(rows, links[~is_applied])):
        diagnostics.notes.append(
            f"{source_name}: its split is scored as given, although {format_count(query_count, 'query', 'queries')} "
            "can match a photo from the same moment. Set split.published=false to prevent that."
        )
    return rows.assign(group=rows["group"].mask(is_merged, "near-duplicates"))


def select_conflicts(rows: pd.DataFrame, links: pd.DataFrame, settings: SplitSettings) -> pd.DataFrame:
    """Return the links between different animals that apply to the grouped `rows` of all sources."""
    links = select_links(links[~links["is_same_animal"]], rows)
    max_reasons = np.where(
        np.equal(*get_link_values(links, rows["origin"])),
        np.minimum(*get_link_values(links, rows["max_reason"])),
        _MAX_REASON_BY_SETTING[settings.near_duplicates],
    )
    return links[links["reason"] <= max_reasons]


def select_links(links: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the links that have both ends in `rows`."""
    return links[links["first"].isin(rows.index) & links["second"].isin(rows.index)]


def get_link_values(links: pd.DataFrame, values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the `values` of the first and of the second row of each link."""
    return values.loc[links["first"]].to_numpy(), values.loc[links["second"]].to_numpy()


def _get_max_reasons(rows: pd.DataFrame, settings: SplitSettings) -> pd.Series:
    """Limit the reasons for a source that lists its queries, so that its scores remain comparable with earlier ones.

    A saved split is not regrouped. In a published split, similar photos are distinct by definition, and among its
    test photos only copies are grouped.
    """
    max_reasons = pd.Series(int(Reason.SIMILAR), index=rows.index)
    if (rows["split"] == "query").any():
        max_reasons = rows["split"].isin(TEST_SPLITS).map({True: Reason.COPY, False: Reason.BURST}).astype(int)
        max_reasons = max_reasons.mask(rows["is_saved_split"], int(Reason.IDENTICAL))
    return max_reasons.clip(upper=_MAX_REASON_BY_SETTING[settings.near_duplicates])


def _count_linked_queries(rows: pd.DataFrame, links: pd.DataFrame) -> int:
    """Count the queries that `links` connect to a gallery photo of another unit."""
    links = links[np.not_equal(*get_link_values(links, rows["unit"]))]
    is_query = rows["split"] == "query"
    if (rows["split"].isin(TEST_SPLITS) & ~is_query).any():  # Otherwise the queries are also the gallery.
        links = links[np.not_equal(*get_link_values(links, is_query))]
    return int((is_query & rows.index.isin([*links["first"], *links["second"]])).sum())


def _describe_groups(rows: pd.DataFrame) -> str:
    counts = rows["reason"].value_counts()
    reasons = [f"{text} ({counts[reason]:,})" for reason, text in REASON_DESCRIPTIONS.items() if reason in counts]
    return (
        f"{counts.sum():,} photos are near-duplicates: {format_list(reasons)}. They form "
        f"{format_count(rows['unit'].nunique(), 'group')}, and photos of one group never match each other."
    )
