"""Find the pairs of photos that are copies or frames of one scene, from their content, capture times and names.

A link between two photos of one animal depends on no other animal's photos, so test photos never regroup training
photos. docs/splits.md describes the rules.
"""

from enum import IntEnum

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from petreid.data.clip_names import find_clips, parse_names
from petreid.data.file_scan import read_box_thumbnails
from petreid.data.schema import ANGLE_COLUMN, BOX_COLUMNS
from petreid.data.thumbnails import Indices, ThumbnailIndex
from petreid.store.cache import Cache

BURST_SECONDS = 5.0
"""The maximum interval between consecutive photos of a burst."""
SCENE_SECONDS = 60.0
"""Photos that are further apart are distinct however similar they are, as in front of a fixed camera."""
MAX_COUNTER_GAP = 2

# Limits on `Differences`. Halving a photo at JPEG quality 60 gives `max_unaligned` up to 0.37, and the two most
# similar photos of MPDD have 0.53. In four public sets, photos of different animals have `rms_aligned` from 0.23.
_MAX_COPY_DIFFERENCE = 0.4
_MAX_RMS_DIFFERENCE, _MAX_CONSECUTIVE_RMS_DIFFERENCE = 0.15, 0.3
_MAX_LOCAL_EXCESS, _MAX_CONSECUTIVE_LOCAL_EXCESS = 0.15, 0.4
_MAX_CHROMA_DIFFERENCE, _MAX_CONSECUTIVE_CHROMA_DIFFERENCE = 12, 5
_MAX_COLOR_DIFFERENCE = 8
_MAX_HASH_BITS, _MAX_CONSECUTIVE_HASH_BITS = 10, 18
_ANIMAL_WINDOW, _GLOBAL_WINDOW = 3, 8
_MIN_SAME_BOX_IOU = 0.9


class Reason(IntEnum):
    """The evidence for a link. A source applies the reasons up to some value, so their order matters."""

    IDENTICAL = 0
    COPY = 1
    CLIP = 2
    BURST = 3
    SIMILAR = 4


def find_links(table: pd.DataFrame, cache: Cache) -> pd.DataFrame:
    """Return the linked pairs of rows of a `PhotoSet.table`. Links suffice to connect a group, and may omit its pairs.

    The columns are the index labels `first` and `second`, the `reason`, `is_same_animal`, and `is_same_region`, which
    is false for different boxes in one photo.
    """
    rows = (
        table[["animal", "group", "day", "width", "capture_time"]]
        .join(parse_names(table["path"]))
        .reset_index(drop=True)
    )
    rows = rows.assign(identity=table["identity"].factorize()[0], image=table["pixel_digest"].factorize()[0])
    photo_pairs = _expand_image_pairs(rows, np.repeat(rows["image"].unique(), 2).reshape(-1, 2))
    photo_links = [(Reason.IDENTICAL, photo_pairs)]
    thumbnails = ThumbnailIndex(table["thumbnail"])
    if (has_box := table["box_left"].notna()).any():
        # The photos of a fixed camera differ only within their boxes, so whole photos can reveal only resized copies.
        copies = _pair_by_content(rows, thumbnails, photo_pairs[:0])[Reason.COPY]
        is_resized = _compare_labels(rows["width"], copies, np.not_equal)
        photo_links.append((Reason.COPY, copies[is_resized & has_box.to_numpy()[copies].any(axis=1)]))
        thumbnails = ThumbnailIndex(table["thumbnail"].mask(has_box, read_box_thumbnails(table[has_box], cache)))
        rows["image"] = table.groupby(["pixel_digest", *BOX_COLUMNS], dropna=False, sort=False).ngroup().to_numpy()

    burst_pairs, scene_pairs = _pair_by_time(rows)
    region_links = [
        (Reason.COPY, _pair_consecutive(rows.dropna(subset="original"), ["identity", "original"])),
        (Reason.CLIP, _pair_consecutive(find_clips(rows, thumbnails.colors).to_frame(), ["clip"])),
        (Reason.BURST, burst_pairs),
        *_pair_by_content(rows, thumbnails, np.concatenate([scene_pairs, _pair_by_counter(rows)])).items(),
    ]
    reasons, pair_arrays = zip(*photo_links, *region_links, strict=True)
    pairs = np.concatenate(pair_arrays)
    is_region_link = np.arange(len(pairs)) >= sum(map(len, pair_arrays[: len(photo_links)]))
    return pd.DataFrame(
        {
            "first": table.index[pairs[:, 0]],
            "second": table.index[pairs[:, 1]],
            "reason": np.repeat(reasons, list(map(len, pair_arrays))),
            "is_same_animal": _compare_labels(rows["identity"], pairs, np.equal),
            "is_same_region": is_region_link | (_compute_iou(*_get_boxes(table)[pairs.T]) >= _MIN_SAME_BOX_IOU),
        }
    )


def _pair_by_content(
    rows: pd.DataFrame, thumbnails: ThumbnailIndex, consecutive_pairs: Indices
) -> dict[Reason, Indices]:
    """Return the copies and the nearly identical pairs. `consecutive_pairs` may differ more in their structure."""
    identities, images = rows["identity"].to_numpy(), rows["image"].to_numpy()
    animal_pairs = thumbnails.find_candidates(rows.index.to_numpy(), identities, _ANIMAL_WINDOW, _MAX_HASH_BITS)
    image_rows = rows.drop_duplicates("image").index.to_numpy()
    image_pairs = thumbnails.find_candidates(image_rows, np.zeros_like(image_rows), _GLOBAL_WINDOW, _MAX_HASH_BITS)
    global_pairs = _expand_image_pairs(rows, images[image_pairs])
    global_pairs = global_pairs[np.not_equal(*identities[global_pairs].T)]
    consecutive_distances = thumbnails.count_differing_bits(consecutive_pairs).min(axis=1)
    consecutive_pairs = consecutive_pairs[consecutive_distances <= _MAX_CONSECUTIVE_HASH_BITS]

    pairs = np.concatenate([consecutive_pairs, animal_pairs, global_pairs])
    is_same_animal = np.equal(*identities[pairs].T)
    is_needed = ~(is_same_animal & _compare_labels(rows["group"], pairs, np.equal)) & np.not_equal(*images[pairs].T)
    is_consecutive = np.flatnonzero(is_needed) < len(consecutive_pairs)
    pairs, is_same_animal = pairs[is_needed], is_same_animal[is_needed]

    differences = thumbnails.measure_differences(pairs)
    intervals = np.ptp(rows["capture_time"].to_numpy(float)[pairs], axis=1)
    is_other_day = _compare_labels(rows["day"], pairs, np.not_equal)
    is_other_scene = np.where(np.isnan(intervals), is_other_day, intervals > SCENE_SECONDS)
    has_equal_color = np.where(
        is_same_animal, differences.chroma <= _MAX_CHROMA_DIFFERENCE, differences.color <= _MAX_COLOR_DIFFERENCE
    )
    is_consecutive &= differences.chroma <= _MAX_CONSECUTIVE_CHROMA_DIFFERENCE
    # A fixed camera's photos have one size. Between different sizes, a local difference is a watermark or a caption.
    is_uniform = _compare_labels(rows["width"], pairs, np.not_equal) | (
        differences.local_excess <= np.where(is_consecutive, _MAX_CONSECUTIVE_LOCAL_EXCESS, _MAX_LOCAL_EXCESS)
    )
    is_copy = has_equal_color & is_uniform & (differences.max_unaligned <= _MAX_COPY_DIFFERENCE)
    is_copy &= is_same_animal | ~(intervals > SCENE_SECONDS)
    rms_limits = np.where(is_consecutive, _MAX_CONSECUTIVE_RMS_DIFFERENCE, _MAX_RMS_DIFFERENCE)
    is_similar = has_equal_color & is_uniform & (differences.rms_aligned <= rms_limits) & ~is_other_scene & ~is_copy
    return {Reason.COPY: pairs[is_copy], Reason.SIMILAR: pairs[is_similar]}


def _pair_by_time(rows: pd.DataFrame) -> tuple[Indices, Indices]:
    """Return each animal's consecutive photos within `BURST_SECONDS`, and the others within `SCENE_SECONDS`."""
    times = rows["capture_time"].astype(float).fillna(rows["name_time"])
    timed = rows.assign(time=times).dropna(subset="time").sort_values(["time", "counter"])
    pairs = _pair_consecutive(timed, ["identity"])
    intervals = np.ptp(times.to_numpy()[pairs], axis=1)
    # An unset clock or an import gives unrelated photos one time: a whole minute, or the only time of their animal.
    burst_ids = (timed.groupby("identity")["time"].diff().fillna(np.inf) > BURST_SECONDS).groupby(timed["identity"])
    is_constant = timed.groupby(["identity", burst_ids.cumsum()])["time"].transform("nunique") == 1
    is_only_time = timed.groupby("identity")["time"].transform("nunique") == 1
    is_placeholder = is_constant & (is_only_time | (timed["time"] % 60 == 0))
    is_burst = (intervals <= BURST_SECONDS) & ~is_placeholder[pairs[:, 0]].to_numpy()
    return pairs[is_burst], pairs[~is_burst & (intervals <= SCENE_SECONDS)]


def _pair_by_counter(rows: pd.DataFrame) -> Indices:
    """Return each animal's photos with consecutive names, such as IMG_0001 and IMG_0002."""
    pairs = _pair_consecutive(rows.dropna(subset="counter").sort_values("counter"), ["identity", "directory", "prefix"])
    close_pairs: Indices = pairs[np.ptp(rows["counter"].to_numpy()[pairs], axis=1) <= MAX_COUNTER_GAP]
    return close_pairs


def _pair_consecutive(rows: pd.DataFrame, key_columns: list[str]) -> Indices:
    """Pair the index of each row with that of the previous row that has equal `key_columns`."""
    previous = rows.assign(previous=rows.index).groupby(key_columns)["previous"].shift().dropna()
    return np.stack([previous.to_numpy(np.intp), previous.index.to_numpy(np.intp)], axis=1)


def _expand_image_pairs(rows: pd.DataFrame, image_pairs: Indices) -> Indices:
    """Return the pairs of distinct rows that have `image_pairs`. An image has one row per animal and box."""
    row_indices = pd.Series(rows.index, index=rows["image"])
    pairs = pd.DataFrame(image_pairs, columns=["first_image", "second_image"])
    for side in ("first", "second"):
        pairs = pairs.join(row_indices.rename(side), on=f"{side}_image")
    is_distinct = (pairs["first_image"] != pairs["second_image"]) | (pairs["first"] < pairs["second"])
    row_pairs: Indices = pairs.loc[is_distinct, ["first", "second"]].to_numpy(np.intp)
    return row_pairs


def _compare_labels(labels: pd.Series, pairs: Indices, comparison: np.ufunc) -> NDArray[np.bool_]:
    """Apply `comparison` to the labels of each pair. The result is false where a label is null."""
    codes = labels.factorize()[0][pairs]
    results: NDArray[np.bool_] = comparison(*codes.T) & (codes >= 0).all(axis=1)
    return results


def _get_boxes(table: pd.DataFrame) -> NDArray[np.float64]:
    """Return each row's corners and angle. A row without a box covers its photo."""
    defaults = dict(zip([*BOX_COLUMNS, ANGLE_COLUMN], [0, 0, 1, 1, 0], strict=True))
    boxes: NDArray[np.float64] = table.reindex(columns=list(defaults)).fillna(defaults).to_numpy(float)
    return boxes


def _compute_iou(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the intersection over union of the unrotated boxes, scaled by the cosine of their relative angle."""
    overlaps = np.minimum(first[:, 2:4], second[:, 2:4]) - np.maximum(first[:, :2], second[:, :2])
    intersections = overlaps.clip(0).prod(axis=1)
    areas = sum((boxes[:, 2:4] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    ious: NDArray[np.float64] = intersections / (areas - intersections) * np.abs(np.cos(first[:, 4] - second[:, 4]))
    return ious
