"""Parse a table's boxes, and infer their format and units from their headers and the photos' sizes."""

import math
import re
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from petreid.data.image_io import UnreadablePhotoError, open_image, to_upright_size
from petreid.data.layouts.columns import normalize_numbers, parse_optional, reject_invalid_rows
from petreid.data.layouts.photo_paths import sample_rows
from petreid.data.layouts.roles import Roles, find_headers, format_headers, list_free_headers
from petreid.data.schema import ANGLE_COLUMN, BOX_COLUMNS, MAX_BOX_FRACTION
from petreid.data.source import SourceOptions
from petreid.errors import InputError

type _Array = NDArray[np.float64]

_FORMAT_DESCRIPTIONS = {"xywh": "a corner and a size", "xyxy": "two corners", "cxcywh": "a center and a size"}
_MIN_SAMPLE_SIZE = 5
_MAX_OVERFLOW, _MAX_MISFIT_FRACTION = 0.05, 0.2
"""A format is wrong if more than `_MAX_MISFIT_FRACTION` of the boxes exceed their photo by `_MAX_OVERFLOW` of it."""
_MAX_PERCENT, _MIN_LARGE_PHOTO_SIZE = 101, 200


def parse_boxes(
    cells: pd.DataFrame, roles: Roles, paths: pd.Series, options: SourceOptions, table_name: str
) -> tuple[pd.DataFrame, list[str]]:
    """Return `BOX_COLUMNS` in pixels or fractions, `ANGLE_COLUMN` if a box is rotated, and the inferred conventions."""
    headers, free_headers = roles["box"], list_free_headers(cells, roles)
    numbers = _parse_numbers(cells, headers, table_name)
    angles = _parse_angles(cells, roles, options, table_name)
    is_label_studio = "original_width" in free_headers
    is_percent = is_label_studio or re.search("%|pct|percent", headers[0], re.IGNORECASE)
    units = options.box_units or ("percent" if is_percent and numbers.max(axis=None) <= _MAX_PERCENT else None)
    if units == "percent":
        numbers /= 100
    elif roles["size"]:  # The photos may have been resized since they were annotated.
        sizes = cells[roles["size"] * 2].apply(pd.to_numeric, errors="coerce").to_numpy(float)
        is_scalable = (sizes > 0).all(axis=1) & (numbers.max(axis=1) > MAX_BOX_FRACTION)
        numbers[is_scalable] /= sizes[is_scalable]

    sample = sample_rows(numbers[numbers.notna().all(axis=1) & (angles == 0)])
    declared_format = options.box_format or _get_declared_format(headers)
    box_format, notes = declared_format or "xywh", []
    if len(sample) >= _MIN_SAMPLE_SIZE and not (declared_format and (units or sample.max(axis=None) <= 1)):
        sizes = _read_sizes(paths[sample.index])
        if units is None:
            _reject_possible_percentages(sample.to_numpy(), sizes, table_name)
        box_format = declared_format or _infer_format(sample.to_numpy(), sizes, table_name)
    if box_format != (declared_format or "xywh"):
        notes.append(f"Its boxes are read as {_FORMAT_DESCRIPTIONS[box_format]}, which alone fits the photos.")
    if units == "percent":
        notes.append("Its boxes are read as percentages.")
    boxes = pd.DataFrame(_to_corners(numbers.to_numpy(), box_format), cells.index, BOX_COLUMNS)
    angles = angles.where(numbers[0].notna(), 0)
    return boxes.assign(**{ANGLE_COLUMN: angles}) if angles.any() else boxes, notes


def _parse_numbers(cells: pd.DataFrame, headers: list[str], table_name: str) -> pd.DataFrame:
    """Return the four numbers of each box, from one column or from four. Four zeros are a missing box."""
    if len(headers) not in (1, 4):
        raise InputError(f"box_column needs one header or four, got {format_headers(headers)}.")
    if len(headers) == 1:
        raw_text = cells[headers[0]]
        text = parse_optional(raw_text).str.strip("[]() ").str.replace(r"[,;\s]+", " ", regex=True)
    else:
        raw_text = cells[headers[0]].str.cat(cells[headers[1:]], sep=" | ")
        first, *remaining = (column for _, column in normalize_numbers(cells[headers], table_name).items())
        text = first.str.cat(remaining, sep=" ").str.strip()
    numbers = text.str.extract(r"^(\S+) (\S+) (\S+) (\S+)$").apply(pd.to_numeric, errors="coerce").astype(float)
    is_invalid = (text != "") & ~np.isfinite(numbers).all(axis=1)
    reject_invalid_rows(is_invalid, raw_text, table_name, "is not the four numbers of a box.")
    return numbers.mask((numbers == 0).all(axis=1), axis=0)


def _parse_angles(cells: pd.DataFrame, roles: Roles, options: SourceOptions, table_name: str) -> pd.Series:
    """Return each box's clockwise rotation about its center, in radians."""
    if not roles["angle"]:
        for header in find_headers(list_free_headers(cells, roles), "possible_angle"):
            if options.angle_column is None and pd.to_numeric(cells[header], errors="coerce").any():
                raise InputError(
                    f"In {table_name} the column {format_headers([header])} could rotate the boxes. If it turns each "
                    f"clockwise about its center, add ,angle_column={header} to the path, and else ,angle_column=none."
                )
        return pd.Series(0.0, cells.index)
    header = roles["angle"][0]
    text = parse_optional(cells[header]).str.normalize("NFKC").str.replace(",", ".").replace("", "0")
    angles = pd.to_numeric(text, errors="coerce").astype(float)
    reject_invalid_rows(~np.isfinite(angles), cells[header], table_name, "is not an angle.")
    is_radians = re.search("theta|rad|box_angle", header, re.IGNORECASE) or (angles % 1).any()
    is_degrees = "deg" in header.lower() or angles.abs().max() > 4 * math.pi or not is_radians
    return np.radians(angles) if is_degrees else angles


def _get_declared_format(headers: list[str]) -> str | None:
    """Return the format that the headers state, or None if they are as vague as `bbox` or `x` and `y`."""
    if find_headers(headers, "right") or "xyxy" in headers[0].lower():
        return "xyxy"
    if find_headers(headers, "center_x"):
        return "cxcywh"
    return "xywh" if re.search("xywh|left|min", headers[0], re.IGNORECASE) else None


def _read_sizes(paths: pd.Series) -> _Array:
    """Return the upright width and height of each photo, or NaN if it is unreadable."""
    sizes = np.full((len(paths), 2), np.nan)
    for index, path in enumerate(paths):
        with suppress(UnreadablePhotoError), open_image(path) as image:
            sizes[index] = to_upright_size(image.size, image)
    return sizes


def _reject_possible_percentages(numbers: _Array, sizes: _Array, table_name: str) -> None:
    if MAX_BOX_FRACTION < numbers.max() <= _MAX_PERCENT and (sizes >= _MIN_LARGE_PHOTO_SIZE).all(axis=1).mean() > 0.5:
        raise InputError(
            f"No box coordinate in {table_name} exceeds 100, although the photos are larger. If the coordinates are "
            "percentages, add ,box_units=percent to the path, and else ,box_units=pixels."
        )


def _infer_format(numbers: _Array, sizes: _Array, table_name: str) -> str:
    """Return `xywh`, unless its boxes do not fit the photos and those of another format do."""
    is_pixels = numbers.max(axis=1, keepdims=True) > MAX_BOX_FRACTION
    fractions = np.where(is_pixels, numbers / np.tile(sizes, 2), numbers)
    misfits = {}
    for box_format in _FORMAT_DESCRIPTIONS:
        corners = _to_corners(fractions, box_format)
        is_outside = (corners < -_MAX_OVERFLOW) | (corners > 1 + _MAX_OVERFLOW)
        misfits[box_format] = np.mean(is_outside.any(axis=1) | (corners[:, 2:] <= corners[:, :2]).any(axis=1))
    fitting = [box_format for box_format, misfit in misfits.items() if misfit == 0]
    if misfits["xywh"] <= _MAX_MISFIT_FRACTION or not fitting:
        return "xywh"
    if len(fitting) > 1:
        choices = ", or ".join(f",box_format={name} for {_FORMAT_DESCRIPTIONS[name]}" for name in fitting)
        raise InputError(f"As a corner and a size, the boxes in {table_name} exceed the photos. Add {choices}.")
    return fitting[0]


def _to_corners(numbers: _Array, box_format: str) -> _Array:
    if box_format == "xyxy":
        return numbers
    top_left = numbers[:, :2] - (numbers[:, 2:] / 2 if box_format == "cxcywh" else 0)
    return np.hstack([top_left, top_left + numbers[:, 2:]])
