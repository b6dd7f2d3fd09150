"""Parse frame numbers and capture times from file names, and decide which name prefixes denote a video clip."""

import os
import re
from enum import IntEnum
from itertools import filterfalse
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from petreid.data.layouts.filenames import VIDEO_WORDS, YEAR_FIRST_DATE, parse_split_name

_MIN_COLOR_VARIANCE_RATIO = 4.0
"""The F statistic above which the colors of an animal's photos are taken to depend on their name prefix."""

_TIMESTAMP_PATTERN = re.compile(
    rf"(?<!\d)({YEAR_FIRST_DATE})[-_t ]?([0-2]\d[-_.:]?[0-5]\d[-_.:]?[0-5]\d)(?:\d{{2,3}})?(?!\d)"
)
_TRANSFER_PATTERN = re.compile(r"whatsapp|signal-|photo_\d{4}-|screen ?shot")
"""The timestamp in these names is the time of a download, which distinct photos share."""
_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"(?:_[a-z]{3,4})?\.rf\.[0-9a-z]{16,}$")
_ANNOTATION_SUFFIX_PATTERN = re.compile(r"(?<=\d)(?:[-_ ](?:obj|object|cls|class|crop|det|b?box|ann)[-_]?\d+)+$")
_VIDEO_WORD = rf"(?<![a-z])(?:{VIDEO_WORDS})[-_ ]?"
_VIDEO_ID_PATTERN = re.compile(rf"{_VIDEO_WORD}\d+")
_FRAME_NUMBER_PATTERN = re.compile(r"(.*(?<![a-z])(?:frame|frm)[-_ ]?)(\d{1,15})(?!\d).*", re.DOTALL)
_COUNTER_PATTERN = re.compile(r"(.*\D|)(\d{1,15})\D*", re.DOTALL)
_NON_CLIP_FIELD_PATTERN = re.compile(
    # A date or a year
    rf"(?<!\d)(?:{YEAR_FIRST_DATE}|\d\d?[-_.]\d\d?[-_.](?:19|20)\d\d|(?:19|20)\d\d(?:[-_.][01]\d)?)(?!\d)"
    r"|(?<![a-z0-9])(?:c|cam|camera|site|station)[-_ ]?\d+(?:_?s\d+)?(?![a-z0-9])"  # A camera, as in Market-1501
    r"|mp4"
)
_VIDEO_PATTERN = re.compile(
    r"(?<![a-z])(?:frames?|frm|burst|mp4|mov|avi|mkv)(?![a-z])"
    rf"|{_VIDEO_WORD}(?:\d|[a-z][-_ ])"
    r"|\d[-_ ]f$"
)
_POSSIBLE_CLIP_PATTERN = rf"\d|{_VIDEO_PATTERN.pattern}"
_SEPARATOR_PATTERN = re.compile(r"[\W_]+")


class _Evidence(IntEnum):
    """The evidence that the text before a file name's counter names a clip."""

    NONE = 0
    """``IMG_``, ``rex_``, a date or a camera."""
    WEAK = 1
    """An id, as in ``b17_``. The photos' colors must confirm it."""
    STRONG = 2
    """``frame_`` or ``328-1-5-8(``. It suffices unless all photos of the animal have this prefix."""
    CERTAIN = 3
    """A timestamp, or a video and its id."""


def parse_names(paths: pd.Series) -> pd.DataFrame:
    """Split each path into its `directory`, its frame number or last number `counter`, and the `prefix` before that.

    `name_time` is a capture time in the name, in seconds. `original` is the name from which a dataset export derived
    augmented copies. Absent values are null.
    """
    columns = ["directory", "prefix", "counter", "name_time", "original"]
    names = pd.DataFrame(map(_parse_name, paths.tolist()), index=paths.index, columns=columns)
    times = pd.to_datetime(names["name_time"], format="%Y%m%d%H%M%S", errors="coerce")
    directories = {directory: _remove_split_names(directory) for directory in names["directory"].unique()}
    return names.assign(
        directory=names["directory"].map(directories), name_time=(times - pd.Timestamp(0)).dt.total_seconds()
    )


def find_clips(rows: pd.DataFrame, colors: NDArray[np.uint8]) -> pd.Series:
    """Return a clip id for each of `rows` that is a frame of a clip. One animal's result depends on no other animal.

    `rows` has `identity`, `animal` and the columns of `parse_names`. Its index selects each photo's `colors`.
    """
    photo_counts = rows.groupby("identity")["identity"].transform("size")
    rows = rows.assign(clip=rows.groupby(["identity", "directory", "prefix"]).ngroup()).dropna(subset="counter")
    rows = rows[rows["prefix"].str.contains(_POSSIBLE_CLIP_PATTERN)]
    frame_counts = rows.groupby("clip")["clip"].transform("size")
    rows = rows.assign(is_whole_animal=frame_counts == photo_counts[rows.index])[frame_counts > 1]
    clips = rows.drop_duplicates("clip").set_index("clip")
    classified = map(_classify_prefix, clips["prefix"].tolist(), clips["animal"].tolist())
    rows = rows.join(pd.DataFrame(classified, index=clips.index, columns=["evidence", "numbers"]), on="clip")

    weak = rows[rows["evidence"] == _Evidence.WEAK]
    weak = weak[weak.groupby("identity")["numbers"].transform("nunique") > 1]
    is_confirmed = _compute_color_variance_ratios(weak, colors) > _MIN_COLOR_VARIANCE_RATIO
    is_clip = (
        (rows["evidence"] == _Evidence.CERTAIN)
        | ((rows["evidence"] == _Evidence.STRONG) & ~rows["is_whole_animal"])
        | is_confirmed.reindex(rows.index, fill_value=False)
    )
    return rows.loc[is_clip, "clip"]


def _parse_name(path: str) -> tuple[str, str, float, str | None, str | None]:
    directory, _, filename = path.rpartition(os.sep)
    stem = (filename.rpartition(".")[0] or filename).lower()
    if _TRANSFER_PATTERN.match(stem):
        return directory, "", np.nan, None, None
    stem, is_export = _ROBOFLOW_SUFFIX_PATTERN.subn("", stem)
    timestamp = _TIMESTAMP_PATTERN.search(stem)
    # The hour 00 is ambiguous: it can be the leading zeros of a counter.
    time_digits = re.sub(r"\D", "", "".join(timestamp.groups())) if timestamp and timestamp[2][:2] != "00" else None
    prefix, counter = "", np.nan
    if match := _FRAME_NUMBER_PATTERN.match(stem) or _COUNTER_PATTERN.fullmatch(
        _ANNOTATION_SUFFIX_PATTERN.sub("", stem)
    ):
        parent_name = directory.rpartition(os.sep)[2].lower()
        video_id = _VIDEO_ID_PATTERN.search(stem, match.end(2)) or _VIDEO_ID_PATTERN.fullmatch(parent_name)
        prefix, counter = f"{video_id[0]}_{match[1]}" if video_id else match[1], float(match[2])
    return directory, prefix, counter, time_digits, stem if is_export else None


def _remove_split_names(directory: str) -> str:
    """Remove components such as ``train``, because the frames of a clip may be divided between splits."""
    return str(Path(*filterfalse(parse_split_name, Path(directory).parts)))


def _classify_prefix(prefix: str, animal: str) -> tuple[_Evidence, str]:
    """Return the evidence that `prefix` names a clip, and its numbers that are not a date, a camera or the animal."""
    if len(animal) > 2:  # The animal's name may resemble a timestamp or a video format. A short one occurs by chance.
        prefix = re.sub(rf"(?<![^\W_]){re.escape(animal.lower())}(?![^\W_])", "", prefix, count=1)
    text = _NON_CLIP_FIELD_PATTERN.sub("_", prefix)
    for number in re.findall(r"\d+", animal):
        text = re.sub(rf"(?<!\d)0*{number.lstrip('0') or 0}(?!\d)", "_", text, count=1)
    numbers = " ".join(re.findall(r"\d+", text))
    *fields, counter_tag = _SEPARATOR_PATTERN.split(text)
    is_video = _VIDEO_PATTERN.search(prefix)
    if _TIMESTAMP_PATTERN.search(prefix) or (is_video and numbers):
        return _Evidence.CERTAIN, numbers
    if is_video or sum(map(str.isdigit, fields)) >= 3:
        return _Evidence.STRONG, numbers
    is_camera_serial = any(map(str.isdigit, counter_tag))  # As in 1M7A0001.JPG
    return _Evidence.WEAK if numbers and not is_camera_serial else _Evidence.NONE, numbers


def _compute_color_variance_ratios(rows: pd.DataFrame, colors: NDArray[np.uint8]) -> pd.Series:
    """Return, for each row, its animal's ratio of the color variance between clips to the variance within clips."""
    values = pd.DataFrame(colors[rows.index].mean(axis=(1, 2)), index=rows.index)
    chroma = 4 * values.sub(values.mean(axis=1), axis=0)  # It varies less than brightness, and is more specific.
    values = pd.concat([values, chroma], axis=1, ignore_index=True)
    clip_means, animal_means = (values.groupby(rows[key]).transform("mean") for key in ("clip", "identity"))
    between, within = (
        (deviations**2).sum(axis=1).groupby(rows["identity"]).transform("sum")
        for deviations in (clip_means - animal_means, values - clip_means)
    )
    clip_counts, photo_counts = (rows.groupby("identity")["clip"].transform(name) for name in ("nunique", "size"))
    return (between / (clip_counts - 1)) / (within / (photo_counts - clip_counts) + 1)
