"""Read labels from a table with one row per photo: a spreadsheet, a data frame, or a split that petreid saved."""

from functools import cached_property
from itertools import islice
from pathlib import Path

import pandas as pd

from petreid.data.layouts.animal_directories import COLLECTION_SIZE
from petreid.data.layouts.boxes import parse_boxes
from petreid.data.layouts.columns import (
    parse_capture_times,
    parse_categories,
    parse_dates,
    parse_identities,
    parse_optional,
    parse_species,
    parse_splits,
    reject_invalid_rows,
)
from petreid.data.layouts.filenames import is_context_parent, parse_sibling_splits
from petreid.data.layouts.label_files import LabelTable, create_table, load_table
from petreid.data.layouts.listing import Listing
from petreid.data.layouts.patterns import has_identity_field
from petreid.data.layouts.photo_paths import PhotoIndex, PhotoLocator
from petreid.data.layouts.roles import (
    FIELDS,
    Roles,
    assign_optional_roles,
    find_headers,
    find_identity_headers,
    find_path_columns,
    format_headers,
    get_named_roles,
    infer_optional_roles,
    join_columns,
    list_free_headers,
    list_identity_candidates,
    match_header,
    select_equivalent,
)
from petreid.data.layouts.table_io import to_text_cells
from petreid.data.schema import METADATA_PREFIX, SkippedFile
from petreid.data.source import SourceOptions
from petreid.errors import InputError, format_suggestion
from petreid.formatting import format_count

_SAVED_SPLIT_COLUMNS = {"path", "digest", "identity", "source", "split"}
_INTERNAL_COLUMNS = ["digest", "reserved", "color_converted"]
_LABEL_DIRECTORY_NAMES = ("annotations", "labels", "metadata", "meta", "splits")
"""The photos of a table in such a directory are beside the directory."""


class PhotoTable:
    """A label table whose columns are assigned to fields.

    Attributes:
        paths: The absolute path of each photo, indexed by row number. It is empty without a column of photos.
        is_found: Whether any of the photos exists.
    """

    def __init__(self, table: LabelTable, locator: PhotoLocator, options: SourceOptions) -> None:
        self.name, self.files, self.split = table.name, table.files, table.split
        self._options = options
        self._is_saved_split = set(table.cells) >= _SAVED_SPLIT_COLUMNS
        self.cells = cells = table.cells.drop(columns=_INTERNAL_COLUMNS * self._is_saved_split, errors="ignore")
        self.roles = get_named_roles(list(cells.columns), options)
        if "path" in self.roles:
            path_columns = [self.roles["path"]] if self.roles["path"] else []
        else:
            path_columns = find_path_columns(cells[list_free_headers(cells, self.roles)], locator)
        self.roles["path"] = list(dict.fromkeys(header for headers in path_columns for header in headers))
        self._has_photo_series = len(path_columns) > 1
        self._directory_headers: list[str] = []

        texts = [
            join_columns(cells, headers, "/")[parse_optional(cells[headers[-1]]) != ""] for headers in path_columns
        ]
        self.paths = pd.concat(texts).sort_index(kind="stable") if texts else pd.Series(dtype=str)
        is_invalid = self.paths.str.contains("[\r\n\0]")
        reject_invalid_rows(is_invalid, self.paths, self.name, "is not a path. Is a quote missing?")
        self.is_found = locator.measure_coverage(self.paths) > 0
        if len(self.paths):
            self.roles = assign_optional_roles(cells, self.roles, self.name)
            animal_headers = self.roles.get("identity") or find_identity_headers(cells, self.roles)
            self.paths, self._directory_headers = locator.resolve_paths(self.paths, cells, animal_headers, self.name)

    def assign_identity(self, *, has_alternative: bool) -> bool:
        """Assign the identity column, and return whether there is one.

        With `has_alternative`, the photos' directories may be the animals, so a column needs stronger evidence.
        """
        if "identity" not in self.roles:
            headers = find_identity_headers(self.cells, self.roles) or self._infer_identity_headers(has_alternative)
            headers = headers and [select_equivalent(self.cells, headers, "identity", self.name)]
            if headers and not (has_alternative and self._is_class_label(headers[0])):
                self.roles["identity"] = headers
        return bool(self.roles.get("identity"))

    def get_names(self) -> pd.Series:
        """Return the name in each row as it is written, or empty strings without an identity column."""
        if not (headers := self.roles.get("identity")):
            return pd.Series("", self.cells.index)
        return join_columns(self.cells, headers, "/").mask(self.cells[headers[-1]] == "", "")

    def parse_rows(self) -> Listing:
        """Return one row per photo."""
        has_photo = self.cells.index.isin(self.paths.index)
        if not has_photo.any():
            raise InputError(f"{self.name} lists no photos.")
        skipped = [SkippedFile(self.name, f"row {number} has no photo path") for number in self.cells.index[~has_photo]]
        names = self.get_names()[has_photo]
        animals = names if self._is_saved_split else parse_identities(names, self.name)
        roles = self.roles | {"path": [*self._directory_headers, *self.roles["path"]]}
        rows, notes = self.parse_fields(roles, animals, self.paths[~self.paths.index.duplicated()])
        rows["animal"] = animals
        if self._is_saved_split:
            rows = rows.assign(identity=animals, is_saved_split=True)
        if self._has_photo_series and "group" not in rows and animals[animals != ""].duplicated().any():
            rows["group"] = f"{Path(self.name).stem} row " + rows.index.astype(str)
            notes.append(f"the photos of one row of {Path(self.name).name} are a group.")
        return Listing(rows.loc[self.paths.index].assign(path=self.paths.to_numpy()), notes, skipped, self.files)

    def parse_fields(self, roles: Roles, animals: pd.Series, paths: pd.Series) -> tuple[pd.DataFrame, list[str]]:
        """Return the optional fields and the metadata of the rows in `animals`, and notes that name every column.

        The role `key` holds the columns by which the table is joined to a listing.
        """
        cells, name, short_name = self.cells.loc[animals.index], self.name, Path(self.name).name
        roles = {
            field: headers for field, headers in infer_optional_roles(cells, roles, animals, name).items() if headers
        }
        rows, sentences = cells[[]].copy(), list[str]()
        if "box" in roles:
            sizes = [
                find_headers(list_free_headers(cells, roles), part)[:1] for part in ("image_width", "image_height")
            ]
            roles = {"angle": [], "size": [*sizes[0], *sizes[1]] if all(sizes) else []} | roles
            rows, sentences = parse_boxes(cells, roles, paths, self._options, name)
        for field, parse in (("species", parse_species), ("group", parse_categories), ("source", parse_optional)):
            if field in roles:
                rows[field] = parse(join_columns(cells, roles[field], " "))
        if "source" in roles:
            rows["is_dataset"] = "dataset" in roles["source"][0].lower()
        if "split" in roles:
            rows["split"] = parse_splits(cells[roles["split"][0]], name)
        if "date" in roles:
            dates = _join_date_parts(cells, roles["date"])
            time_headers = find_headers(list_free_headers(cells, roles), "time")
            rows["day"] = parse_dates(dates, name)
            times = parse_capture_times(cells[time_headers[0]] if time_headers else dates, rows["day"])
            if times.notna().any():
                rows["capture_time"], roles["time"] = times, time_headers[:1]

        if unused_headers := list_free_headers(cells, roles):
            sentences.append(f"Not used, and kept as metadata: {format_headers(unused_headers)}.")
        if sheet_count := self.cells.attrs.get("unused_sheet_count"):
            sentences.append(f"Not read: {format_count(sheet_count, 'other sheet')}.")
        metadata = cells[[header for header in unused_headers if (cells[header] != "").any()]]
        metadata = metadata.rename(columns=lambda header: METADATA_PREFIX + header.removeprefix(METADATA_PREFIX))
        mappings = [
            f"{field} from {format_headers(roles[field])}" for field in (*FIELDS, "size", "time") if roles.get(field)
        ]
        clauses = [f"is joined by {format_headers(roles['key'])}"] if "key" in roles else []
        clauses += [f"gives {', '.join(mappings)}"] if mappings else []
        note = " ".join([f"{short_name} {', and '.join(clauses)}.", *sentences])
        return rows.join(metadata.loc[:, ~metadata.columns.duplicated()]), [note, *self._describe_encoding()]

    @cached_property
    def _directory_names(self) -> pd.Series:
        """The name of the directory of each row's first photo."""
        first_paths = self.paths[~self.paths.index.duplicated()]
        return first_paths.str.replace(r"^.*[/\\]([^/\\]*)[/\\][^/\\]*$", r"\1", regex=True)

    def _count_animal_directories(self) -> int:
        names = self._directory_names.unique().tolist()
        splits = parse_sibling_splits(names)
        return sum(name not in splits and not is_context_parent(name) for name in names)

    def _is_class_label(self, header: str) -> bool:
        """Return whether a column has too few values to be the animals, unlike the directories: a flag or a class."""
        is_vague = not find_headers([header], "identity") or header.lower().startswith(("label", "class"))
        return is_vague and self.cells[header].nunique() < COLLECTION_SIZE <= self._count_animal_directories()

    def _infer_identity_headers(self, has_alternative: bool) -> list[str]:
        """Return the columns whose values could be the animals. One that repeats the directories' names is certain."""
        directories = self._directory_names
        candidates = self.cells.loc[directories.index, list_identity_candidates(self.cells, self.roles)]
        if matching := [header for header, values in candidates.items() if (values == directories).mean() > 0.5]:
            return matching[:1]
        if not has_alternative:
            return list(candidates)
        if (directory_count := self._count_animal_directories()) < COLLECTION_SIZE:
            return [header for header, values in candidates.items() if values.nunique() > directory_count]
        for header, values in candidates.items():
            is_equivalent = (values.factorize()[0] == directories.factorize()[0]).all()
            if not is_equivalent and values.nunique() >= COLLECTION_SIZE and not values.str.fullmatch(r"\d*").all():
                raise InputError(
                    f"Either the directories or the column '{header}' of {self.name} could be the animals. Add "
                    f",identity_column={header} to the path, or ,identity_column=none for the directories."
                )
        return []

    def _describe_encoding(self) -> list[str]:
        """Name the code page of a table that is not Unicode, with a decoded cell by which the user can check it."""
        encoding = self.cells.attrs.get("encoding") or "utf-8"
        if encoding.lower().startswith(("utf", "ascii")):
            return []
        columns = (self.cells[header].unique() for header in [*self.roles.get("identity", []), *self.cells.columns])
        texts = (text for values in (*columns, self.cells.columns) for text in values if not text.isascii())
        return [
            f"{Path(self.name).name} is decoded as {encoding}, which gives {example[:80]!r}. If that is wrong, add its "
            "encoding to the path, such as ,encoding=cp1250 or ,encoding=gbk."
            for example in islice(texts, 1)
        ]


def read_frame(frame: pd.DataFrame, options: SourceOptions) -> Listing:
    table = create_table("the data frame", to_text_cells(frame))
    return _read_single_table(table, create_locator([Path.cwd()], PhotoIndex(None), options), options)


def read_table(path: Path, options: SourceOptions) -> Listing:
    search_root = path.parent.parent if path.parent.name.lower() in _LABEL_DIRECTORY_NAMES else path.parent
    locator = create_locator([path.parent, path.parent.parent, Path.cwd()], PhotoIndex(search_root), options)
    return _read_single_table(load_table(path, options.encoding), locator, options)


def create_locator(base_directories: list[Path], index: PhotoIndex, options: SourceOptions) -> PhotoLocator:
    """Create a locator. The `root` option replaces both `base_directories` and `index`."""
    if options.root is None:
        return PhotoLocator(base_directories, index)
    root = options.root.expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"root={options.root} is not a directory.")
    return PhotoLocator([root], PhotoIndex(root))


def validate_column_options(tables: list[LabelTable], options: SourceOptions) -> None:
    """Raise `InputError` if an option names a column that none of `tables` has."""
    headers = [header for table in tables for header in table.cells.columns]
    for field in FIELDS:
        for name in getattr(options, f"{field}_column") or ():
            if name != "none" and match_header(name, headers) is None:
                raise InputError(
                    f"{field}_column={name} is not a column of any table.{format_suggestion(name, headers)}"
                )


def _read_single_table(table: LabelTable, locator: PhotoLocator, options: SourceOptions) -> Listing:
    if table.cells.empty:
        raise InputError(f"{table.name} lists no photos.")
    validate_column_options([table], options)
    photo_table = PhotoTable(table, locator, options)
    needs_identity = not (photo_table.paths.empty or has_identity_field(options.pattern))
    if photo_table.roles["path"] and (not needs_identity or photo_table.assign_identity(has_alternative=False)):
        return photo_table.parse_rows()
    field, content = ("identity", "animals") if photo_table.roles["path"] else ("path", "photos")
    raise InputError(
        f"{table.name} has no header row with a column of {content}, and the values do not show which of "
        f"{format_headers(list(table.cells))} is one. Name it '{field}', or add ,{field}_column=HEADER to the path. If "
        "the directories are the animals, pass the directory that contains both them and the table."
    )


def _join_date_parts(cells: pd.DataFrame, headers: list[str]) -> pd.Series:
    """Join a date and a time, or a year, a month and a day. An incomplete date is missing."""
    if len(headers) < 3:
        return join_columns(cells, headers, " ")
    year, month, day = (parse_optional(cells[header]).str.removesuffix(".0") for header in headers[:3])
    year = year.mask(year.str.len() == 2, "20" + year)
    return (year + "-" + month + "-" + day).mask((year == "") | month.isin(["", "0"]) | day.isin(["", "0", "-1"]), "")
