"""Parse the cells of a table's columns.

Each parser takes a series of strings indexed by row number or path. `table_name` is for error messages.
"""

import re
import warnings
from collections.abc import Callable

import pandas as pd

from petreid.data.layouts.filenames import CONTROL_CHARACTERS, fold_name, normalize_name, parse_split_name, to_singular
from petreid.data.layouts.placeholders import is_placeholder_word
from petreid.errors import InputError

_NULL_VALUES = ("", "na", "n/a", "nan", "nat", "none", "null", "unknown", "unassigned", "#n/a", "<na>", "-", "--", "?")
_SCIENTIFIC_NOTATION_PATTERN = r"\d(?:[.,]\d+)?E\+\d\d"
_TIME_PATTERN = r"(?:^|(?<=\d)[T ,]+)\d\d?:\d\d.*"
_CLOCK_PATTERN = r"(?:^|[T ,])(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([AaPp][Mm])?"
_NULL_DATE_PATTERN = r"[-0:/. ]+|-1"
_YEAR_FIRST_PATTERN = re.compile(
    r"(\d{4})[-/.: ](\d\d?)[-/.: ](\d\d?)(?:[T -].*)?|(\d{4})(\d\d)(\d\d)(?:[T -]?\d{4,6})?"
)
_YEAR_LAST_PATTERN = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(?:\d\d){1,2}$"
_SERIAL_DATE_PATTERN = re.compile(r"(\d{5})([.,]\d+)?")


def reject_invalid_rows(is_invalid: pd.Series, cells: pd.Series, table_name: str, message: str) -> None:
    """Raise `InputError` for the first invalid row, if any. `message` follows the quoted cell."""
    if is_invalid.any():
        label, cell = next(iter(cells[is_invalid.to_numpy()].items()))
        location = f"{label} with" if isinstance(label, str) else f"Row {label} of"
        raise InputError(f"{location} {table_name}: {cell[:80]!r} {message}")


def parse_optional(cells: pd.Series) -> pd.Series:
    """Replace null placeholders with empty strings. Do not use it for identities: an animal may be named NA."""
    return cells.mask(cells.str.lower().isin(_NULL_VALUES), "")


def parse_identities(cells: pd.Series, table_name: str) -> pd.Series:
    """Normalize animal names, and reject names that a spreadsheet or a typo has probably corrupted."""
    is_multiline = cells.str.contains("[\r\n]")
    reject_invalid_rows(is_multiline, cells, table_name, "spans several lines. Is a closing quote missing?")
    is_rounded = cells.str.fullmatch(_SCIENTIFIC_NOTATION_PATTERN)
    reject_invalid_rows(is_rounded, cells, table_name, "is a number that a spreadsheet rounded. Format it as text.")
    names = map_unique(cells, normalize_name)
    has_control_character = cells.str.contains(CONTROL_CHARACTERS)
    is_corrupt = has_control_character & ~names.isin(names[~has_control_character].unique())
    reject_invalid_rows(is_corrupt, cells, table_name, "contains a tab or a control character. Remove it.")
    first_spellings = names.groupby(map_unique(cells, fold_name)).transform("first")
    if (is_variant := (names != first_spellings) & ~map_unique(names, is_placeholder_word).astype(bool)).any():
        earlier = first_spellings[is_variant].iloc[0]
        message = f"and the earlier {earlier!r} differ only in case or punctuation. Use one spelling per animal."
        reject_invalid_rows(is_variant, names, table_name, message)
    return names


def parse_categories(cells: pd.Series) -> pd.Series:
    """Parse species or group labels, in which case and typographic differences are ignored."""
    return map_unique(parse_optional(cells), fold_name)


def parse_species(cells: pd.Series) -> pd.Series:
    return map_unique(parse_categories(cells), to_singular)


def parse_splits(cells: pd.Series, table_name: str) -> pd.Series:
    splits = map_unique(cells, parse_split_name)
    is_invalid = (splits == "") & (parse_optional(cells) != "")
    reject_invalid_rows(is_invalid, cells, table_name, "is not a split. Use train, val, test, query or gallery.")
    return splits


def parse_dates(cells: pd.Series, table_name: str) -> pd.Series:
    """Convert dates to ISO format.

    Scoring only compares days for equality, so 01/02/2024 is accepted if the whole column has that format.
    """
    dates = parse_optional(cells).str.replace(_TIME_PATTERN, "", regex=True).str.replace("_", "-")
    dates = dates.mask(dates.str.fullmatch(_NULL_DATE_PATTERN), "")
    components = _extract_unique(dates, _YEAR_LAST_PATTERN).astype(float)
    has_day_first, has_month_first = (components[0] > 12).any(), (components[1] > 12).any()
    has_other_format = (components[0].isna() & (dates != "")).any()
    if has_day_first == has_month_first and (has_day_first or has_other_format):
        is_ambiguous = (components.max(axis=1) <= 12) & (components[0] != components[1])
        message = "could have its day or its month first. Write dates like 2024-01-31."
        reject_invalid_rows(is_ambiguous, cells, table_name, message)
    iso_dates = map_unique(dates, lambda date: _parse_date(date, day_first=not has_month_first))
    reject_invalid_rows(iso_dates.isna(), cells, table_name, "is not a date. Write dates like 2024-01-31.")
    return iso_dates


def parse_capture_times(cells: pd.Series, iso_dates: pd.Series) -> pd.Series:
    """Return the seconds since the epoch on the camera's clock, or NaN where a cell has no time of day."""
    clock = _extract_unique(cells.str.replace(r"^\d{4}:\S+", "", regex=True), _CLOCK_PATTERN)
    hours, minutes, seconds = (clock[index].astype(float) for index in range(3))
    hours = hours.mask(clock[3].notna(), hours % 12 + 12 * clock[3].isin(["PM", "pm"]))
    elapsed = 3600 * hours + 60 * minutes + seconds.fillna(0)
    midnights = (pd.to_datetime(iso_dates, format="%Y-%m-%d", errors="coerce") - pd.Timestamp(0)).dt.total_seconds()
    return midnights + elapsed.mask(elapsed == 0)  # A typed date without a time is formatted as midnight.


def map_unique(cells: pd.Series, parse: Callable[[str], object]) -> pd.Series:
    """Map `parse` over `cells`, with one call per distinct value."""
    codes, values = cells.factorize()
    return (
        pd.Series(list(map(parse, values.tolist())), dtype=None if len(values) else str)
        .take(codes)
        .set_axis(cells.index)
    )


def normalize_numbers(cells: pd.DataFrame, table_name: str) -> pd.DataFrame:
    """Use a decimal point and no thousands separators in columns that share one number format.

    Whether the separator in ``1.300`` or ``1,300`` is decimal follows from the other cells.
    """
    texts = cells.apply(lambda column: parse_optional(column).str.normalize("NFKC").str.replace(" ", ""))
    values = pd.concat([column for _, column in texts.items()])
    is_ambiguous = values.str.fullmatch(r"[1-9]\d?[.,]\d{3}")
    decimal_marks = {mark for mark in ".," if values[~is_ambiguous].str.contains(rf"[{mark}]\d+$").any()}
    if len(decimal_marks) != 1:
        message = "could have a thousands separator or a decimal comma. Use a decimal point and no thousands separator."
        are_integers = not decimal_marks and is_ambiguous.mean() <= 0.5
        reject_invalid_rows(is_ambiguous & (are_integers | values.str.contains(",")), values, table_name, message)
        pattern = r"^([1-9]\d?)[.,](\d{3}[.,])"
    else:
        pattern = r"^([1-9]\d?),(\d{3})" if "." in decimal_marks else r"^([1-9]\d?)\.(\d{3})"
    return texts.apply(lambda column: column.str.replace(pattern, r"\1\2", regex=True).str.replace(",", "."))


def _extract_unique(cells: pd.Series, pattern: str) -> pd.DataFrame:
    """Return the groups of `pattern` in each cell, with one search per distinct value."""
    codes, values = cells.factorize()
    return pd.Series(values).str.extract(pattern).take(codes).set_axis(cells.index)


def _parse_date(text: str, *, day_first: bool) -> str | None:
    """Return the ISO date, an empty string for empty `text`, or None if it is not a date."""
    if not text:
        return ""
    with warnings.catch_warnings(action="ignore"):
        if match := _YEAR_FIRST_PATTERN.fullmatch(text):
            timestamp = pd.to_datetime("-".join(filter(None, match.groups())), format="%Y-%m-%d", errors="coerce")
        elif match := _SERIAL_DATE_PATTERN.fullmatch(text):
            timestamp = pd.to_datetime(int(match[1]), unit="D", origin="1899-12-30")  # The spreadsheet epoch
        else:
            text = re.sub(r"(?<=\d)([A-Za-z]{3,})(?=\d)", r" \1 ", text)  # 2023Aug14
            timestamp = pd.to_datetime(text, dayfirst=day_first, errors="coerce")
    return None if pd.isna(timestamp) else str(timestamp.date())
