"""Load each kind of label file as one table of strings: spreadsheets, lists, COCO JSON and Camtrap DP."""

import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from petreid.data.file_scan import FileTree
from petreid.data.layouts.filenames import ANIMAL_NOUNS, parse_sibling_splits, parse_split_name
from petreid.data.layouts.roles import find_headers, is_header
from petreid.data.layouts.table_io import TABLE_SUFFIXES, NotATableError, read_cells, to_text_cells
from petreid.data.schema import EMBEDDING_COLUMNS
from petreid.errors import InputError

LABEL_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".txt")

_CAMTRAP_DESCRIPTOR = "datapackage.json"
_CAMTRAP_TABLES = {"media": {"mediaID", "filePath"}, "observations": {"observationID", "individualID"}}
_CAMTRAP_NULL_VALUES = ["NA", "NaN", "nan"]
_COCO_GEOMETRY_KEYS = {"segmentation", "segmentation_bbox", "keypoints", "num_keypoints", "area", "iscrowd"}
_SPECIES_CATEGORY_PATTERN = re.compile(rf"([a-z]{{3,}}[-_ ])*({ANIMAL_NOUNS})s?([-_ ][a-z]{{3,}})*", re.IGNORECASE)
_MAX_TABLE_COUNT = 100
"""More tables are sidecar files of the directories that they are in, and only the outermost are read."""
_LIST_STEM_PATTERN = re.compile(r"labels?|annotations?|metadata", re.IGNORECASE)


class LabelTable(NamedTuple):
    name: str
    """The path of the file, for messages."""
    cells: pd.DataFrame
    """The format of `read_cells`, with unique headers."""
    files: tuple[Path, ...] = ()
    split: str = ""
    """The split that the file's name denotes."""


def create_table(name: str, cells: pd.DataFrame, files: tuple[Path, ...] = ()) -> LabelTable:
    """Name each column without a header by its number, and number the repetitions of a header."""
    counts: Counter[str] = Counter()
    headers = []
    for number, header in enumerate(cells.columns, 1):
        counts[header] += 1
        headers.append(f"{header} ({counts[header]})" if header and counts[header] > 1 else header or str(number))
    return LabelTable(name, cells.set_axis(headers, axis=1), files)


def load_table(path: Path, encoding: str | None) -> LabelTable:
    """Load one label file, or the Camtrap DP package that it is part of."""
    is_package_file = path.name == _CAMTRAP_DESCRIPTOR or path.stem in _CAMTRAP_TABLES
    if is_package_file and (table := _load_camtrap_package(path.parent, encoding)):
        return table
    if path.suffix.lower() == ".json":
        return create_table(str(path), _read_coco_cells(path), (path,))
    cells = read_cells(path, is_header, encoding, infer_header=True)
    if cells is None:
        raise NotATableError(f"{path} is empty.")
    return create_table(str(path), cells, (path,))


def load_directory_tables(tree: FileTree, encoding: str | None) -> list[LabelTable]:
    """Load the label files in `tree`. A file that is not a table is ignored. A malformed row raises `InputError`."""
    paths = [path for path in tree.other_files if path.suffix.lower() in LABEL_SUFFIXES]
    if paths:  # A file that is named after a photo describes only that photo.
        photo_stems = {name.rpartition(".")[0] for names in tree.photos.values() for name in names}
        paths = [path for path in paths if path.stem not in photo_stems]
    splits = {stem: split for stem, (split, _) in parse_sibling_splits({path.stem for path in paths}).items()}
    paths = [
        path
        for path in paths
        if (path.suffix.lower() != ".txt" or path.stem in splits or _LIST_STEM_PATTERN.fullmatch(path.stem))
        and "submission" not in path.stem.lower()  # Kaggle's example of an answer
    ]
    tables: list[LabelTable] = []
    for path in sorted(paths, key=lambda path: len(path.parts))[:_MAX_TABLE_COUNT]:
        if any(path in table.files for table in tables):
            continue
        with suppress(InputError if path.suffix.lower() == ".txt" else NotATableError):  # A list has no fixed syntax.
            table = load_table(path, encoding)
            if list(table.cells.columns) != EMBEDDING_COLUMNS and len(table.cells):
                split = splits.get(path.stem) or parse_split_name(path.parent.name if path.parent != tree.root else "")
                tables.append(table._replace(split=split))
    return tables


def _read_coco_cells(path: Path) -> pd.DataFrame:
    """Return one row per annotation, with the fields of its image and the name of its category."""
    try:
        document = json.loads(path.read_bytes())
        images = _flatten_records(document["images"]).rename(columns={"id": "image_id"})
        annotations = _flatten_records(document.get("annotations") or [])
        categories = {str(category["id"]): str(category["name"]) for category in document.get("categories") or []}
        images = images.rename(columns={"width": "image_width", "height": "image_height"})
        if not annotations.empty:
            annotations = annotations.drop(columns="id", errors="ignore")
            images = annotations.merge(images, on="image_id", suffixes=("", " of image"), validate="many_to_one")
        cells = images.drop(columns="image_id").rename(columns={"attributes.rotation": "box_rotation_degrees"})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise NotATableError(
            f"{path} is not COCO JSON with the lists 'images' and 'annotations' ({type(error).__name__}: {error})."
        ) from None
    if "category_id" in cells:
        cells = _name_categories(cells, cells.pop("category_id").map(categories).fillna(""))
    return cells.set_axis(range(1, len(cells) + 1))


def _flatten_records(records: list[dict[str, Any]]) -> pd.DataFrame:
    """Convert JSON objects to text cells. The keys of `attributes`, which CVAT writes, become columns too."""
    rows = [
        {key: value for key, value in record.items() if key not in _COCO_GEOMETRY_KEYS and key != "attributes"}
        | {f"attributes.{key}": value for key, value in (record.get("attributes") or {}).items()}
        for record in records
    ]
    return to_text_cells(pd.DataFrame(rows, dtype=object))


def _name_categories(cells: pd.DataFrame, categories: pd.Series) -> pd.DataFrame:
    """Add the categories as the species, unless they are the animals or their body parts."""
    identity_headers, path_headers = (find_headers(list(cells.columns), field)[:1] for field in ("identity", "path"))
    if not identity_headers or not path_headers or "species" in cells:
        matches = map(_SPECIES_CATEGORY_PATTERN.fullmatch, categories.unique())
        are_species = "species" not in cells and all(matches)
        return cells.assign(**{"species" if are_species else "category": categories})
    keys = [cells[header] for header in (*identity_headers, *path_headers)]
    part_counts = categories.groupby(keys).transform("nunique")
    if (part_counts > 1).mean() < 0.5:
        return cells.assign(species=categories)
    cells = cells.assign(category=categories)
    if "bbox" in cells:  # The largest box is the whole animal.
        sizes = cells["bbox"].str.extract(r"(\S+) (\S+)$").apply(pd.to_numeric, errors="coerce")
        cells = cells.iloc[np.argsort(-sizes.prod(axis=1).to_numpy(), kind="stable")]
    return cells.drop_duplicates([*identity_headers, *path_headers]).sort_index()


def _load_camtrap_package(directory: Path, encoding: str | None) -> LabelTable | None:
    """Return one row per observation of a photo, or None if `directory` is not a Camtrap DP package."""
    paths = {name: directory / f"{name}.csv" for name in _CAMTRAP_TABLES}
    if not all(path.is_file() for path in paths.values()):
        return None
    media, observations = (
        read_cells(paths[name], set(keys).issubset, encoding) for name, keys in _CAMTRAP_TABLES.items()
    )
    if media is None or observations is None:
        return None
    media, observations = (cells.replace(_CAMTRAP_NULL_VALUES, "") for cells in (media, observations))
    media = media.assign(row_number=media.index)
    if "fileMediatype" in media:
        media = media[~media["fileMediatype"].str.match("video|audio")]
    if "mediaID" not in observations:
        observations["mediaID"] = ""
    is_event = observations["mediaID"] == ""
    try:
        from_events = (
            _join_events(media, observations[is_event].drop(columns="mediaID")) if is_event.any() else media[:0]
        )
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The events in {paths['observations']} need a deploymentID and ISO times ({error})."
        ) from None
    shared_columns = media.columns.intersection(observations.columns).drop("mediaID")
    from_media = media.merge(observations[~is_event].drop(columns=shared_columns), on="mediaID")
    # An identified observation of the photo takes precedence over those of its event, which precede any other.
    layers = [from_media[from_media["individualID"] != ""], from_events, from_media, media]
    cells = layers[0]
    for layer in layers[1:]:
        cells = pd.concat([cells, layer[~layer["mediaID"].isin(cells["mediaID"])]])
    if "eventID" in from_events:
        event_ids = cells["mediaID"].map(from_events.groupby("mediaID")["eventID"].first())
        cells["eventID"] = event_ids.fillna(cells["eventID"])
    cells = cells.sort_values("row_number", kind="stable").drop(columns="row_number").fillna("")
    cells = cells.drop(columns=["eventStart", "eventEnd"], errors="ignore").set_axis(range(1, len(cells) + 1))
    return create_table(str(paths["observations"]), cells, (*paths.values(), directory / _CAMTRAP_DESCRIPTOR))


def _join_events(media: pd.DataFrame, observations: pd.DataFrame) -> pd.DataFrame:
    """Join each photo with the observations of the event that contains its timestamp, in the same deployment."""

    def parse_times(cells: pd.Series) -> pd.Series:
        return pd.to_datetime(cells, utc=True, format="ISO8601").dt.as_unit("us")

    observations = observations.assign(start=parse_times(observations["eventStart"]))
    starts = observations[["deploymentID", "start"]].drop_duplicates().dropna().sort_values("start")
    photos = media.assign(time=parse_times(media["timestamp"])).dropna(subset="time").sort_values("time")
    photos = pd.merge_asof(photos, starts, left_on="time", right_on="start", by="deploymentID")
    joined = photos.merge(observations, on=["deploymentID", "start"], suffixes=("", " (observation)"))
    return joined[joined["time"] <= parse_times(joined["eventEnd"])].drop(columns=["time", "start"])
