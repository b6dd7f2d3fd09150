"""Read the tables in a directory: those that list its photos and animals, and those that add fields to them."""

import re
from contextlib import suppress
from pathlib import Path

import pandas as pd

from petreid.data.file_scan import FileTree
from petreid.data.layouts.columns import map_unique
from petreid.data.layouts.directories import list_directory_splits, read_directories
from petreid.data.layouts.label_files import load_directory_tables
from petreid.data.layouts.listing import Listing
from petreid.data.layouts.patterns import has_identity_field
from petreid.data.layouts.photo_paths import AmbiguousPathError, PhotoIndex, sample_rows
from petreid.data.layouts.roles import Roles, assign_optional_roles, find_headers, is_header, list_header_tiers
from petreid.data.layouts.table_io import normalize_header
from petreid.data.layouts.tables import PhotoTable, create_locator, validate_column_options
from petreid.data.schema import BOX_COLUMNS, TEST_SPLITS, SkippedFile
from petreid.data.source import SourceOptions
from petreid.errors import InputError
from petreid.formatting import format_count, format_list

_SPLIT_PRECEDENCE = ("query", "gallery", "test", "val", "database", "train", "")
"""If the lists of several splits contain a photo or an animal, the first of these applies."""


def read_directory_with_tables(tree: FileTree, options: SourceOptions) -> Listing:
    """Label the photos by a table of their animals or else by their paths, and add the fields of the other tables."""
    photo_tables, other_tables = _classify_tables(tree, options)
    main_tables = _select_main_tables(photo_tables, tree)
    listing = _read_main_tables(main_tables, tree) if main_tables else read_directories(tree, options)
    other_tables += [table for table in photo_tables if table not in main_tables]
    splits = [table.split for table in other_tables if table.split]
    if len(set(splits)) < len(splits):  # The lists are alternative splits, of which IPanda50 has five.
        other_tables = [table for table in other_tables if not table.split]
    for table in sorted(other_tables, key=lambda table: _SPLIT_PRECEDENCE.index(table.split)):
        _join_table(listing, table)
    return listing


def has_photo_table(tree: FileTree) -> bool:
    """Return whether a table in `tree` lists photos with their animals."""
    try:
        return bool(_classify_tables(tree, SourceOptions())[0])
    except InputError:  # The photos need no labels to be embedded, so only a table with known headers must be valid.
        return any(is_header(list(table.cells.columns)) for table in load_directory_tables(tree, None))


def _classify_tables(tree: FileTree, options: SourceOptions) -> tuple[list[PhotoTable], list[PhotoTable]]:
    """Return the tables that have both photos and animals, and the other tables."""
    label_tables = load_directory_tables(tree, options.encoding)
    validate_column_options(label_tables, options)
    index = PhotoIndex(tree)
    photo_tables: list[PhotoTable] = []
    other_tables: list[PhotoTable] = []
    for label_table in label_tables:
        directory = label_table.files[0].parent
        is_known = is_header(list(label_table.cells.columns)) or options.identity_column not in (None, ("none",))
        with suppress(*() if is_known else (AmbiguousPathError,)):
            locator = create_locator([directory, directory.parent, tree.root], index, options)
            table = PhotoTable(label_table, locator, options)
            may_have_animals = (
                len(table.paths) and (table.is_found or is_known) and not has_identity_field(options.pattern)
            )
            has_animals = may_have_animals and table.assign_identity(has_alternative=True)
            (photo_tables if has_animals else other_tables).append(table)
    return photo_tables, other_tables


def _select_main_tables(tables: list[PhotoTable], tree: FileTree) -> list[PhotoTable]:
    """Return the tables that are named after splits, or the one table whose photos and names the others repeat.

    If a table has a known header for its animals, the tables whose animals are inferred from their values are excluded.
    """
    if len(tables) < 2 or all(table.split for table in tables):
        return tables
    tables = [table for table in tables if find_headers(table.roles["identity"], "identity")] or tables
    pairs = [set(zip(table.paths, table.get_names().loc[table.paths.index], strict=True)) for table in tables]
    complete = [table for table, own in zip(tables, pairs, strict=True) if all(other <= own for other in pairs)]
    if not complete:
        names = format_list(table.name for table in tables)
        raise InputError(f"{tree.root} contains several photo tables that differ: {names}. Pass the path of one.")
    return [min(complete, key=lambda table: len(table.paths))]


def _read_main_tables(tables: list[PhotoTable], tree: FileTree) -> Listing:
    listings = [table.parse_rows() for table in tables]
    for table, listing in zip(tables, listings, strict=True):
        listing.rows["split"] = listing.rows["split"].replace("", table.split)
    rows = pd.concat([listing.rows for listing in listings], ignore_index=True)
    notes = [note for listing in listings for note in listing.notes]

    split_by_path, label_path_count = list_directory_splits(tree)
    listed = set(rows["path"].tolist())
    unlisted = [path for path in split_by_path if path not in listed]
    if len(unlisted) > len(listed) and label_path_count > 1:
        raise InputError(
            f"{format_list(table.name for table in tables)} lists {format_count(len(listed), 'photo')}, and "
            f"{tree.root} contains {len(unlisted):,} more. Pass the table's path to read only the listed photos, or "
            "add ,level=1 to the path if the directories are the animals."
        )
    if (rows["split"] == "").all() and "split" not in tables[0].roles and len(set(split_by_path.values()) - {""}) > 1:
        splits = rows["path"].map(split_by_path).fillna("")
        if splits[splits != ""].nunique() > 1:
            rows["split"] = splits
            notes.append("the photos' directories give their split.")
    reason = f"it is not listed in {format_list(Path(table.name).name for table in tables)}"
    skipped = [file for listing in listings for file in listing.skipped]
    skipped += [SkippedFile(path, reason) for path in unlisted]
    return Listing(rows, notes, skipped, (path for table in tables for path in table.files))


def _join_table(listing: Listing, table: PhotoTable) -> None:
    """Fill the empty fields of `listing` from a table with one row per photo or per animal. Ignore any other table."""
    rows, split = listing.rows, table.split
    key_headers, row_numbers = _match_rows(rows, table)
    if row_numbers.empty:
        return
    is_per_animal = not table.is_found and len(key_headers) == 1  # Its date is a birthday, and its group is a herd.
    is_ignored = {
        **dict.fromkeys(["path", "identity", "source"], True),
        "group": is_per_animal or (rows["group"] != "").all(),
        "date": is_per_animal or (rows["day"] != "").all(),
        "species": (rows["species"] != "").all(),
        "split": not rows["split"].isin(["", "test"]).any(),
        **dict.fromkeys(["box", "angle"], is_per_animal or rows[BOX_COLUMNS[0]].notna().any()),
    }
    roles: Roles = table.roles | {field: [] for field in is_ignored if is_ignored[field]} | {"key": key_headers}

    first_rows = rows.loc[row_numbers.index].set_axis(row_numbers)[~row_numbers.duplicated().to_numpy()]
    roles = assign_optional_roles(table.cells, roles, table.name)
    fields, notes = table.parse_fields(roles, first_rows["animal"], first_rows["path"])
    if split and "split" not in fields:
        fields["split"] = split
        notes = [f"{Path(table.name).name} lists the {split} split.", *(notes if len(table.cells.columns) > 1 else ())]
    for column, values in fields.loc[row_numbers].set_axis(row_numbers.index).reindex(rows.index).items():
        if column in rows:
            is_missing = rows[column].isna() | (rows[column] == "")
            if column == "split":
                is_missing |= (rows[column] == "test") & values.isin(TEST_SPLITS)
            values = rows[column].mask(is_missing & values.notna(), values)
        rows[column] = values
    if len(fields.columns):
        listing.notes += notes
        listing.used_files.update(table.files)


def _match_rows(rows: pd.DataFrame, table: PhotoTable) -> tuple[list[str], pd.Series]:
    """Return the key columns of `table`, and the table's row number for each of `rows` that it describes.

    The key is a photo's path, an animal and the rest of the file name (as in DogReID-1553), or an animal.
    """
    if table.is_found:
        return [*table.roles["path"], *table.roles.get("identity", [])], _look_up(rows["path"], table.paths)
    cells, headers = table.cells, list(table.cells.columns)
    named_headers = [header for tier in list_header_tiers(headers, "identity") for header in tier]
    animals = map_unique(rows["animal"], _to_key)
    if rows.groupby(animals)["parent"].nunique().max() > 1 or animals.nunique() < rows["animal"].nunique():
        return [], pd.Series()
    for header in table.roles.get("identity") or named_headers or headers[: bool(table.split)]:
        table_animals = map_unique(cells[header], _to_key)
        if table_animals.is_unique:
            if len(row_numbers := _look_up(animals, table_animals)):
                return [header], row_numbers
        elif sample_rows(table_animals).isin(animals.unique()).mean() >= 0.5:
            photo_keys = _to_photo_keys(rows["animal"], rows["path"].str.replace(r"^.*[/\\]|\.\w+$", "", regex=True))
            for name_header in (name for name in headers if name != header):
                if len(row_numbers := _look_up(photo_keys, _to_photo_keys(cells[header], cells[name_header]))):
                    return [header, name_header], row_numbers
    return [], pd.Series()


def _look_up(keys: pd.Series, table_keys: pd.Series) -> pd.Series:
    """Return the table's row number for each of `keys`, or nothing unless its keys are unique and most are found."""
    if not table_keys.is_unique:
        return pd.Series()
    row_numbers = keys.map(pd.Series(table_keys.index, table_keys.to_numpy())).dropna().astype(int)
    return row_numbers if 2 * keys[row_numbers.index].nunique() >= min(len(table_keys), keys.nunique()) else pd.Series()


def _to_key(name: str) -> str:
    """Normalize a name for a join. A spreadsheet may have removed its leading zeros."""
    return re.sub(r"^0+(?=\d+$)", "", normalize_header(name))


def _to_photo_keys(animals: pd.Series, names: pd.Series) -> pd.Series:
    keys = [
        f"{_to_key(animal)}/{normalize_header(name).removeprefix(normalize_header(animal))}"
        for animal, name in zip(animals.tolist(), names.tolist(), strict=True)
    ]
    return pd.Series(keys, animals.index, dtype=str)
