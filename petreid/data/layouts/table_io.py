"""Read CSV, TSV, xlsx and Parquet files into data frames of strings."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import chardet
import numpy as np
import pandas as pd

from petreid.data.file_scan import PHOTO_SUFFIXES
from petreid.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet")

_DETECTED_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"),
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949"),
)
"""One Windows code page per script. A list of names is too little text to distinguish those of the Latin script."""
_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 50
_SENTINEL = "\0end"
"""Appended to CSV text as its last line. It becomes part of a cell if a quote is never closed."""
_QUOTED_HEADER_PATTERN = re.compile(r'"[^"]*"(?:[,;\t]"[^"]*")+\r?\n(?=.*")')
_R_NULL_PATTERN = re.compile(r'("[^"]*")|(?<=[,;\t\n])NA(?=[,;\t\r\n]|$)')

type _NumberedRows = Iterator[tuple[int, list[str]]]
"""The cells of each row, with the row number that a spreadsheet displays."""


class NotATableError(InputError):
    """A file's content does not match the table format of its suffix."""


class DecodedText(NamedTuple):
    text: str
    encoding: str


class _Header(NamedTuple):
    """A candidate header. Of two candidates, the one with the greater `rank` is correct."""

    rank: tuple[int, int]
    """The `_Evidence`, and the number of cells in both the header and the first row below it."""
    cells: list[str]
    rows: _NumberedRows
    """The rows below the header."""


class _Evidence(IntEnum):
    SHAPE = 0
    PHOTO_NAMES = 1
    KNOWN_HEADERS = 2


def read_cells(
    path: Path, is_header: Callable[[list[str]], bool], encoding: str | None = None, *, infer_header: bool = False
) -> pd.DataFrame | None:
    """Return the table below the first row that satisfies `is_header`, or None if no row does.

    Cells are stripped strings, so ``007`` and ``NA`` are preserved. Empty rows are dropped, and the index is the row
    number for error messages. For a text file, ``attrs["encoding"]`` is its encoding. For a workbook,
    ``attrs["unused_sheet_count"]`` is the number of other sheets that are not empty.

    With `infer_header`, a file without such a row has its header inferred from the content. The columns of a file
    without any header are named by their numbers, from 1.
    """
    suffix, text_encoding = path.suffix.lower(), None
    try:
        if suffix == ".parquet":
            frame = pd.read_parquet(path)
            return to_text_cells(frame) if infer_header or is_header(list(map(str, frame.columns))) else None
        if suffix in (".xlsx", ".xlsm"):
            candidates = _iter_sheets(path)
        else:
            text, text_encoding = read_text(path, encoding)
            text = _remove_r_nulls(text)
            delimiters = _DELIMITERS + " " * is_photo_name(text[:1000].partition(" ")[0].partition("\n")[0])
            candidates = (_iter_csv_rows(text, delimiter) for delimiter in delimiters)
        headers = [header for rows in candidates if (header := _find_header(rows, is_header, suffix == ".txt"))]
        best = max(headers, key=lambda header: header.rank, default=None)
        if best is None or not (infer_header or best.rank[0] == _Evidence.KNOWN_HEADERS):
            return None
        sheet_count = 1 if text_encoding else sum(header.rank[0] == best.rank[0] for header in headers)
        if sheet_count > 1 and best.rank[0] != _Evidence.SHAPE:
            raise InputError(f"{path} has {sheet_count} sheets that could be the table. Keep one, or merge them.")
        table = _extract_table(best, path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each format's library raises different exception types.
        raise NotATableError(f"{path} cannot be read as a table: {error}") from None
    table.attrs = {"encoding": text_encoding, "unused_sheet_count": 0 if text_encoding else len(headers) - 1}
    return table


def to_text_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert a typed frame to the format of `read_cells`, with rows numbered from 1."""
    cells = pd.DataFrame({index: _format_column(column) for index, (_, column) in enumerate(frame.items())})
    return cells.set_axis([str(column) for column in frame.columns], axis=1).set_axis(range(1, len(frame) + 1))


def read_text(path: Path, encoding: str | None = None) -> DecodedText:
    """Decode a file with `encoding`, or else with the encoding that chardet detects."""
    content = path.read_bytes()
    if encoding is None:
        encoding = chardet.detect(
            content,
            include_encodings=_DETECTED_ENCODINGS,
            max_bytes=len(content) + 1,  # The only non-ASCII name may be in the last row.
            compat_names=False,
            no_match_encoding=None,
        )["encoding"]
    if encoding is None:
        raise NotATableError(f"{path} is not text in a known encoding. Save it as CSV UTF-8.")
    try:
        return DecodedText(content.decode(encoding).removeprefix("\ufeff"), encoding)
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded with encoding={encoding}: {error}.") from None


def is_photo_name(text: str) -> bool:
    return text.lower().endswith(PHOTO_SUFFIXES)


def normalize_header(text: str) -> str:
    """Return the letters and digits of `text` in lowercase, for comparison with known names."""
    return re.sub(r"[\W_]+", "", text.lower())


def _format_column(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.StringDtype) or pd.api.types.is_integer_dtype(column):
        return column.astype(str).fillna("").str.strip().reset_index(drop=True)
    return pd.Series(list(map(_format_cell, column.astype(object).where(column.notna(), None).tolist())), dtype=str)


def _format_cell(value: object, number_format: str | None = None) -> str:
    if isinstance(value, int) and number_format and set(number_format) == {"0"}:
        return str(value).zfill(len(number_format))  # A sheet may store 007 as the number 7 with the format 000.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, np.ndarray | list | tuple):
        return " ".join(map(str, value))
    return "" if value is None else str(value).strip()


def _iter_sheets(path: Path) -> Iterator[_NumberedRows]:
    import openpyxl

    workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()
            rows = ([_format_cell(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows())
            yield enumerate(rows, 1)


def _remove_r_nulls(text: str) -> str:
    """Empty the unquoted ``NA`` cells of a file that quotes its strings, as R's ``write.csv`` does."""
    return _R_NULL_PATTERN.sub(r"\1", text) if _QUOTED_HEADER_PATTERN.match(text) else text


def _iter_csv_rows(text: str, delimiter: str) -> _NumberedRows:
    reader = csv.reader(io.StringIO(f"{text}\n{_SENTINEL}", newline=""), delimiter=delimiter, skipinitialspace=True)
    row_number = 1
    try:
        for cells in reader:
            if cells != [_SENTINEL]:
                yield row_number, [cell.strip() for cell in cells]
            row_number = reader.line_num + 1
    except csv.Error:  # A cell exceeds the field size limit, which indicates an unclosed quote.
        yield row_number, [_SENTINEL]


def _find_header(rows: _NumberedRows, is_header: Callable[[list[str]], bool], is_list: bool) -> _Header | None:
    """Return the row that satisfies `is_header`, or the fullest row above the first photo name, or the first full row.

    If `is_list`, only a row of the first two kinds is a header.
    """
    head = [(row_number, cells) for row_number, cells in islice(rows, _MAX_HEADER_ROW) if any(cells)]
    if not head:
        return None
    widths = [len(cells) for _, cells in head]
    if known := [index for index, (_, cells) in enumerate(head) if is_header(cells)]:
        evidence, start, has_header = _Evidence.KNOWN_HEADERS, known[0] + 1, True
    elif records := [index for index, (_, cells) in enumerate(head) if any(map(is_photo_name, cells))]:
        filled_counts = [sum(map(bool, cells)) for _, cells in head[: records[0]]]
        evidence, has_header = _Evidence.PHOTO_NAMES, bool(filled_counts)
        start = len(filled_counts) - filled_counts[::-1].index(max(filled_counts)) if has_header else 0
    else:
        evidence, has_header = _Evidence.SHAPE, not is_list
        start = widths.index(mode(widths)) + has_header
    cells = head[start - 1][1] if has_header else [str(number) for number in range(1, max(widths) + 1)]
    return _Header((evidence, min([len(cells), *widths[start : start + 1]])), cells, chain(head[start:], rows))


def _extract_table(header: _Header, path: Path) -> pd.DataFrame:
    """Return the rows below `header` padded to its length, without empty rows and repeated headers."""
    error_type = NotATableError if header.rank[0] == _Evidence.SHAPE else InputError
    body, width = {}, len(header.cells)
    for row_number, cells in header.rows:
        if cells and cells[-1].endswith(_SENTINEL):
            raise error_type(f"Row {row_number} of {path} opens a quote that is never closed.")
        if any(cells[width:]):
            raise error_type(
                f"Row {row_number} of {path} has more cells than the header's {width}. "
                "Quote any cell that contains the delimiter, or add a header for the last column."
            )
        if any(cells) and cells != header.cells:
            body[row_number] = cells if len(cells) == width else (cells + [""] * width)[:width]
    return pd.DataFrame(list(body.values()), index=list(body), columns=header.cells, dtype=str)
