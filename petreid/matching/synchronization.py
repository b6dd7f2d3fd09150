"""Updates a gallery's table from its sources.

Each source, identified by `origin`, has its own rows, which only that source or an explicit removal can change.
"""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from petreid.data.loading import PhotoSet
from petreid.data.schema import ANGLE_COLUMN
from petreid.data.source import Source
from petreid.errors import InputError, format_suggestion
from petreid.formatting import format_count, format_list
from petreid.matching.gallery_store import ENTRY_COLUMNS, PHOTO_KEY_COLUMNS, find_repeated_rows


def build_source_rows(source: Source, photo_set: PhotoSet) -> pd.DataFrame:
    origin, origin_inode = source.name, None
    if isinstance(source.location, Path):
        path = source.location.resolve()
        origin, stat = str(path), path.stat()
        origin_inode = None if path.is_mount() else f"{stat.st_dev}:{stat.st_ino}"  # All drives have the same root.
    rows = photo_set.table.assign(name=photo_set.table["identity"], source=source.name, origin=origin)
    rows = rows.assign(origin_inode=origin_inode, **{ANGLE_COLUMN: rows.get(ANGLE_COLUMN, 0.0)})
    return rows.filter([*ENTRY_COLUMNS, "color_converted"])


def merge_sources(table: pd.DataFrame, photo_sets: Iterable[tuple[Source, PhotoSet]]) -> tuple[pd.DataFrame, list[str]]:
    """Replace each source's rows in `table`, and return it with notes on the rows that were kept.

    A source keeps the rows of the species that it does not select, and those of photos that are offline.
    """
    updates, notes = [], []
    for source, photo_set in photo_sets:
        rows = build_source_rows(source, photo_set)
        origin, is_shared = rows["origin"].iloc[0], find_row_indices(rows, table) >= 0
        for missing_origin in filter(_is_missing, table.loc[is_shared, "origin"].unique()):
            if _has_moved(table[table["origin"] == missing_origin], rows):
                table = _replace_origin(table, missing_origin, origin)
            else:
                notes.append(
                    f"{missing_origin} is unavailable, and its photos were kept. If it has moved to {origin}, run "
                    "`petreid index --remove` with its old path."
                )
        is_other_species = table["species"].notna() & ~table["species"].isin(rows["species"])
        is_replaced = (table["origin"] == origin) & ~(is_other_species & bool(source.options.species))
        _reject_other_directory(table[is_replaced], rows)
        skipped_paths = {file.path for file in photo_set.skipped}
        absent_paths = table.loc[is_replaced & ~is_shared, "path"]
        if offline_paths := sorted({path for path in absent_paths if _is_offline(path, origin, skipped_paths)}):
            notes.append(
                f"Kept {format_count(len(offline_paths), 'photo')} that may be on an unmounted drive "
                f"({format_list(offline_paths, 2)}). If they were deleted, pass them or their directory to --remove."
            )
        table = table[~is_replaced | (table["path"].isin(offline_paths) & ~is_shared)]
        updates.append(rows)
    # A source that is passed twice, perhaps with other options, has the rows of both.
    table = pd.concat([table, *updates], ignore_index=True)
    table = table.drop_duplicates(["origin", "name", *PHOTO_KEY_COLUMNS], keep="last", ignore_index=True)
    return _assign_identities(table), notes


def remove_rows(table: pd.DataFrame, targets: Iterable[str | Path]) -> pd.DataFrame:
    """Remove the rows that match a target: an identity, or else a source, or else a photo's path or directory."""
    is_removed = pd.Series(False, table.index)
    for target in map(str, targets):
        is_match = table["identity"] == target
        if not is_match.any() and target.strip():
            path = Path(target).expanduser()
            paths = [str(path.resolve()), os.path.abspath(path)]  # noqa: PTH100 (A photo's path may include links.)
            if not (is_match := table["origin"].isin([target, *paths])).any():
                is_match = (table["path"] + os.sep).str.startswith(tuple(prefix + os.sep for prefix in paths))
        if not is_match.any():
            suggestion = format_suggestion(target, table["identity"].unique())
            raise InputError(f"The gallery has no animal, photo or source '{target}' to remove.{suggestion}")
        is_removed |= is_match
    return _assign_identities(table[~is_removed]) if is_removed.any() else table


def find_row_indices(table: pd.DataFrame, rows: pd.DataFrame) -> pd.Series:
    """Return, for each of `rows`, the positional index of the same photo's first row in `table`, or -1."""
    lookup = table[PHOTO_KEY_COLUMNS].assign(row_index=range(len(table))).drop_duplicates(PHOTO_KEY_COLUMNS)
    return rows[PHOTO_KEY_COLUMNS].merge(lookup, how="left")["row_index"].fillna(-1).astype(int).set_axis(rows.index)


def list_label_conflicts(table: pd.DataFrame) -> list[str]:
    """Return a note for each photo with several labels. The gallery keeps it, because it may show all those animals."""
    table = table[~find_repeated_rows(table)]
    duplicates = table[table.duplicated(PHOTO_KEY_COLUMNS, keep=False)]
    return [
        f"{rows['path'].iloc[0]}: the same photo is labelled as {' and '.join(rows['identity'])}."
        for _, rows in duplicates.groupby(PHOTO_KEY_COLUMNS, dropna=False)
    ]


def _is_missing(origin: str) -> bool:
    return Path(origin).is_absolute() and not os.path.exists(origin)  # noqa: PTH110 (It never raises.)


def _has_same_inode(old_rows: pd.DataFrame, rows: pd.DataFrame) -> bool:
    return bool(old_rows["origin_inode"].dropna().isin(rows["origin_inode"][:1]).any())


def _reject_other_directory(old_rows: pd.DataFrame, rows: pd.DataFrame) -> None:
    """Reject `rows` of another directory at the path of `old_rows`, such as a second drive at one mount point."""
    origin, shared_count = rows["origin"].iloc[0], old_rows["digest"].isin(rows["digest"]).sum()
    is_directory = Path(origin).is_absolute() and Path(origin).is_dir()
    if is_directory and 2 * shared_count < min(len(old_rows), len(rows)) and not _has_same_inode(old_rows, rows):
        raise InputError(
            f"{origin} has only {shared_count:,} of the {format_count(len(old_rows), 'photo')} that were indexed from "
            "it, so it may be another drive. To keep them, index it from another path. To replace them, first run "
            "`petreid index --remove` with this path."
        )


def _has_moved(old_rows: pd.DataFrame, rows: pd.DataFrame) -> bool:
    """Return whether `rows` come from the missing source of `old_rows`, which may instead be on an unmounted drive.

    They do if they are the same photos and names, or if the source has the same inode and most of the same photos.
    """
    if _has_same_inode(old_rows, rows) and (find_row_indices(rows, old_rows) >= 0).mean() > 0.5:
        return True
    return len(old_rows) == len(rows) == len(old_rows.merge(rows, on=["name", *PHOTO_KEY_COLUMNS]))


def _replace_origin(table: pd.DataFrame, old_origin: str, new_origin: str) -> pd.DataFrame:
    is_moved = table["origin"] == old_origin
    is_inside = is_moved & table["path"].str.startswith(old_origin + os.sep)
    paths = table["path"].mask(is_inside, new_origin + table["path"].str.removeprefix(old_origin))
    return table.assign(origin=table["origin"].mask(is_moved, new_origin), path=paths)


def _is_offline(path: str, origin: str, skipped_paths: Collection[str]) -> bool:
    """Return whether a photo that the source `origin` no longer yields is inaccessible, rather than deleted.

    It is if the source still lists it, or if it was below a dangling link or below an empty directory, such as a mount
    point. If only the photo's own directory is empty, its photos were deleted.
    """
    if os.access(path, os.R_OK):
        return False
    if path in skipped_paths or not path.startswith(origin + os.sep):
        return path in skipped_paths
    photo = Path(path)
    ancestor = next(filter(os.path.lexists, [photo, *photo.parents]))
    is_empty = ancestor != photo.parent and ancestor.is_dir() and not any(ancestor.iterdir())
    return is_empty or not ancestor.exists()


def _assign_identities(table: pd.DataFrame) -> pd.DataFrame:
    """Set `identity` and sort by it. Of a photo's rows in several sources, one whose file exists comes first.

    A name of several animals is prefixed with the source's name or, if that is ambiguous too, its path.
    """
    table = table.sort_values(["origin", "name"], ignore_index=True)
    labels = table.groupby(_link_animals(table))[["name", "source", "origin"]].transform("first")
    identities = labels["name"]
    for prefix_column in ("source", "origin"):
        is_ambiguous = labels["origin"].groupby(identities).transform("nunique") > 1
        identities = identities.mask(is_ambiguous, labels[prefix_column] + "/" + labels["name"])
    shared_paths = table.loc[table.duplicated(PHOTO_KEY_COLUMNS, keep=False), "path"]
    is_missing = table["path"].isin(list(filter(_is_missing, shared_paths)))
    sort_columns = ["identity", *PHOTO_KEY_COLUMNS, "is_missing", "origin"]
    table = table.assign(identity=identities, is_missing=is_missing).sort_values(sort_columns, ignore_index=True)
    return table.drop(columns="is_missing")


def _link_animals(table: pd.DataFrame) -> pd.Series:
    """Return each row's animal number. Two sources share an animal only if they give one photo the same name.

    The name is compared without its qualifiers, because a nested source has fewer of them.
    """
    animals = table.groupby(["origin", "name"]).ngroup()
    links = table[["origin", "digest"]].assign(animal=animals, name=table["name"].str.replace(r".*/", "", regex=True))
    links = links.drop_duplicates().drop_duplicates(["origin", "digest", "name"], keep=False)
    first_animals = links.groupby(["digest", "name"])["animal"].transform("first")
    components = DisjointSet(animals.unique())
    for pair in set(zip(links["animal"], first_animals, strict=True)):
        components.merge(*pair)
    return animals.map({animal: components[animal] for animal in components})
