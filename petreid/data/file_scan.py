"""Scan the file system: list the photos under a directory, and inspect each one with a cached result."""

import hashlib
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd
from PIL import ExifTags, Image

from petreid.data.color import needs_color_conversion
from petreid.data.image_io import UnreadablePhotoError, compute_file_digest, decode_image, open_image, to_upright_size
from petreid.data.schema import BOX_COLUMNS
from petreid.data.synthetic import SYNTHETIC_MARKER
from petreid.data.thumbnails import encode_thumbnail
from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.store.cache import Cache
from petreid.store.output_directory import MARKER_FILE

VERSION = 3
"""The version of the cached `FileInfo` tables. Increment it when a field's name or meaning changes."""

PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
)

TIMESTAMP_RESOLUTION_SECONDS = 2.0
"""The coarsest resolution of file timestamps. A file modified more recently could change again undetected."""

_IGNORED_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found", "petreid-cache"}
_SURROGATE_PATTERN = re.compile("[\udc80-\udcff]")
_EXIF_DATE_PATTERN = re.compile(r"((?:19|20)\d\d)\D(\d\d)\D(\d\d)")
_MIN_DECODE_SIZE = 128
_CHUNK_SIZE = 32

RelativeDirectory = tuple[str, ...]
"""The path components of a directory, relative to the root of a `FileTree`."""


@dataclass(frozen=True)
class FileTree:
    """The files under `root` in sorted order, without hidden files, system files and petreid's output directories."""

    root: Path
    photos: dict[RelativeDirectory, list[str]]
    """The photos' file names, for each directory that contains any."""
    other_files: list[Path]

    @classmethod
    def from_directory(cls, root: Path) -> Self:
        """Scan `root` recursively. Symbolic links to directories are followed unless they point to an ancestor."""
        photos: dict[RelativeDirectory, list[str]] = defaultdict(list)
        other_files: list[Path] = []

        def visit_directory(path: str, directory: RelativeDirectory, ancestors: frozenset[str]) -> None:
            with os.scandir(path) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
            if directory and any(entry.name == MARKER_FILE for entry in entries):
                return
            for entry in entries:
                lowercase_name = entry.name.lower()
                if lowercase_name.startswith((".", "~$")) or lowercase_name in _IGNORED_NAMES:
                    continue
                if entry.is_dir():
                    real_path = os.path.realpath(entry) if entry.is_symlink() else entry.path
                    if real_path not in ancestors:
                        visit_directory(real_path, (*directory, entry.name), ancestors | {real_path})
                elif lowercase_name.endswith(PHOTO_SUFFIXES):
                    photos[directory].append(entry.name)
                else:
                    other_files.append(root.joinpath(*directory, entry.name))

        visit_directory(str(root), (), frozenset(map(str, [root, *root.parents])))
        tree = cls(root, dict(photos), other_files)
        tree._validate_path_encoding()
        return tree

    @property
    def photo_count(self) -> int:
        return sum(map(len, self.photos.values()))

    def list_photo_paths(self, directory: RelativeDirectory) -> list[str]:
        """Return the absolute paths of the photos directly in `directory`."""
        prefix = f"{self.root.joinpath(*directory)}{os.sep}"
        return [prefix + filename for filename in self.photos[directory]]

    def find_files(self, filename: str) -> list[Path]:
        """Return the `other_files` whose lowercase name is `filename`."""
        return [path for path in self.other_files if path.name.lower() == filename]

    def _validate_path_encoding(self) -> None:
        for directory, filenames in self.photos.items():
            if _SURROGATE_PATTERN.search("".join([str(self.root), *directory, *filenames])):
                path = next(filter(_SURROGATE_PATTERN.search, self.list_photo_paths(directory)))
                raise InputError(
                    f"The path {os.fsencode(path).decode(errors='backslashreplace')} is not valid UTF-8. Extract its "
                    "archive with the file name encoding specified (unzip -O), or convert the names with convmv."
                )


class FileInfo(NamedTuple):
    """The result of decoding one file."""

    error: str = ""
    """The reason why the file is unreadable, or empty."""
    digest: str = ""
    """The hash of the file's bytes."""
    pixel_digest: str = ""
    """The hash of the decoded pixels, which is equal for copies that differ only in their metadata."""
    width: int = 0
    height: int = 0
    capture_day: str = ""
    """The EXIF capture date in ISO format, or empty."""
    capture_time: float = math.nan
    """The EXIF capture time in seconds since 1970 on the camera's clock, or NaN."""
    thumbnail: bytes = b""
    """The result of `encode_thumbnail`."""
    color_converted: bool = False
    """Whether the color profile changes the decoded pixels."""
    is_synthetic: bool = False


def inspect_files(paths: Sequence[str], cache: Cache) -> pd.DataFrame:
    """Return a `FileInfo` row for each of the distinct `paths`, indexed by path.

    A file is decoded once. Its result is read from `cache` until the file changes.
    """
    cache_path = _get_cache_path("files", paths, cache)
    fingerprints = pd.Series([_get_fingerprint(path) for path in paths], index=paths)
    cached = _read_cached_rows(cache_path)
    hits = cached[cached["fingerprint"].to_numpy() == fingerprints.reindex(cached.index).to_numpy()]
    misses = fingerprints[hits.index.get_indexer(fingerprints.index) < 0]
    if misses.empty:
        return hits.drop(columns="fingerprint")

    inspected = pd.DataFrame(_map_in_threads(_inspect_file, misses.index.tolist()), index=misses.index)
    inspected["fingerprint"] = misses
    is_cacheable = (inspected["fingerprint"] != "") & (inspected["error"] == "")  # An I/O error may be transient.
    if is_cacheable.any():
        retained = cached[misses.index.get_indexer(cached.index) < 0]  # Another source may use the same directory.
        cache.store_file(cache_path, _concat_rows(retained, inspected[is_cacheable]).to_parquet())
    return _concat_rows(hits, inspected).drop(columns="fingerprint")


def read_box_thumbnails(rows: pd.DataFrame, cache: Cache) -> pd.Series:
    """Return the thumbnail of each row's box. It is cached by the row's `digest` and box."""
    cache_path = _get_cache_path("boxes", rows["path"].tolist(), cache)
    keys = rows["digest"].str.cat(rows[BOX_COLUMNS].astype(str), sep=" ")
    cached = _read_cached_rows(cache_path)
    misses = rows.set_index(keys)[~keys.duplicated().to_numpy() & (cached.index.get_indexer(keys) < 0)]
    if len(misses):
        misses = misses.sort_values("path")
        boxes = misses[BOX_COLUMNS].to_numpy()
        files = [(path, boxes[indices].tolist()) for path, indices in sorted(misses.groupby("path").indices.items())]
        thumbnails = chain.from_iterable(_map_in_threads(lambda file: _encode_boxes(*file), files))
        cached = _concat_rows(cached, pd.DataFrame({"thumbnail": list(thumbnails)}, index=misses.index))
        cache.store_file(cache_path, cached.to_parquet())
    return keys.map(cached["thumbnail"])


def _get_cache_path(stage: str, paths: Sequence[str], cache: Cache) -> Path:
    cache_key = compute_hash(VERSION, os.path.commonpath([min(paths), max(paths)]))
    return cache.get_path(stage, f"{cache_key}.parquet")


def _map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        chunks = pool.map(lambda chunk: list(map(function, chunk)), batched(items, _CHUNK_SIZE))
        return list(chain.from_iterable(chunks))


def _get_fingerprint(path: str) -> str:
    """Return a string that changes whenever the file does, or an empty one if that cannot be guaranteed."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (a Path per file would double the time)
    except OSError:
        return ""
    if abs(time.time() - stat.st_ctime) < TIMESTAMP_RESOLUTION_SECONDS:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _read_cached_rows(cache_path: Path) -> pd.DataFrame:
    with suppress(OSError, ValueError):
        return pd.read_parquet(cache_path)
    return pd.DataFrame({"fingerprint": []})


def _concat_rows(cached: pd.DataFrame, inspected: pd.DataFrame) -> pd.DataFrame:
    """Concatenate the frames. An empty `cached` is omitted, because it would change the dtypes."""
    return pd.concat([cached, inspected]) if len(cached) else inspected


def _inspect_file(path: str) -> FileInfo:
    try:
        with open_image(path) as image:
            full_size = image.size  # Decoding a JPEG at a reduced scale changes `image.size`.
            color_converted = needs_color_conversion(image)
            decoded = decode_image(image, _MIN_DECODE_SIZE, apply_profile=False)  # A copy may have lost its profile.
            width, height = to_upright_size(full_size, image)
            capture_day, capture_time = _read_capture_time(image)
            return FileInfo(
                digest=compute_file_digest(path),
                pixel_digest=hashlib.sha256(decoded.tobytes()).hexdigest()[:32],
                width=width,
                height=height,
                capture_day=capture_day,
                capture_time=capture_time,
                thumbnail=encode_thumbnail(decoded),
                color_converted=color_converted,
                is_synthetic=image.info.get("comment") == SYNTHETIC_MARKER,
            )
    except UnreadablePhotoError as error:
        return FileInfo(error=error.reason)


def _encode_boxes(path: str, boxes: list[list[float]]) -> list[bytes]:
    min_fraction = min(min(right - left, bottom - top) for left, top, right, bottom in boxes)
    with open_image(path) as image:
        decoded = decode_image(image, math.ceil(_MIN_DECODE_SIZE / min_fraction), apply_profile=False)
    width, height = decoded.size
    return [
        encode_thumbnail(decoded.crop((left * width, top * height, right * width, bottom * height)))
        for left, top, right, bottom in boxes
    ]


def _read_capture_time(image: Image.Image) -> tuple[str, float]:
    """Return the `capture_day` and `capture_time` of `FileInfo`."""
    day, seconds = "", math.nan
    with suppress(Exception):  # A photo with corrupt metadata is still usable.
        exif = image.getexif()
        tags = exif.get_ifd(ExifTags.IFD.Exif)
        timestamp = tags.get(ExifTags.Base.DateTimeOriginal, "")
        if match := _EXIF_DATE_PATTERN.match(timestamp):
            day = "-".join(match.groups())
            # An editor stamps a photo that has no camera metadata with the time at which it was downloaded.
            if ExifTags.Base.Software not in exif or ExifTags.Base.Make in exif or ExifTags.Base.Model in exif:
                seconds = datetime.fromisoformat(day + timestamp[10:19]).replace(tzinfo=UTC).timestamp()
                seconds += float(f"0.{tags.get(ExifTags.Base.SubsecTimeOriginal, 0)}")
    return day, seconds
