"""The layouts of public datasets that publish their labels or splits in custom list files."""

import csv
import json
import re
from pathlib import Path

import pandas as pd

from petreid.data.file_scan import FileTree, RelativeDirectory
from petreid.data.layouts.directories import read_directories
from petreid.data.layouts.listing import Listing
from petreid.data.layouts.table_io import read_text
from petreid.data.source import SourceOptions
from petreid.errors import InputError
from petreid.formatting import format_list

_ATRW_TRAIN_LABELS = "reid_list_train.csv"
_ATRW_TEST_LABELS = "gt_test_plain.json"

_PETFACE_SPLIT_BY_FILENAME = {"verification.csv": "test", "train.csv": "train", "val.txt": "val", "test.txt": "test"}
"""If several files list an animal, the last one takes precedence."""
_PETFACE_PHOTO_PATTERN = re.compile(r"(\d+)[/\\]\d+\.\w+")


def read_atrw(tree: FileTree, options: SourceOptions) -> Listing | None:
    """Read ATRW: training labels from a headerless CSV, and test labels from its evaluation script's ground truth."""
    train_paths, test_paths = tree.find_files(_ATRW_TRAIN_LABELS), tree.find_files(_ATRW_TEST_LABELS)
    if not train_paths:
        return None
    try:
        train_records = filter(None, csv.reader(read_text(train_paths[0]).text.split()))
        labels = [("train", filename, identity, "") for identity, filename in train_records]
        for record in json.loads(read_text(test_paths[0]).text) if test_paths else []:
            clip = "-".join(map(str, record["frame"][:2]))
            labels.append(("test", f"{record['imgid']:06}.jpg", str(record["entityid"]), clip))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The ATRW labels in {tree.root} are damaged ({error}). Download them again.") from None

    directories = {split: _find_atrw_directory(tree, split) for split in ("train", "test")}
    rows = [(str(directories[split] / filename), identity, clip, split) for split, filename, identity, clip in labels]
    note = "it has the ATRW layout"
    if not test_paths:
        note += f", without the test tigers, whose labels are only in {_ATRW_TEST_LABELS} from ATRWEvalScript"
    table = pd.DataFrame(rows, columns=["path", "animal", "group", "split"])
    table = table.assign(identity=table["animal"], species="tiger")
    return Listing(table, [f"{note}."], used_files=[*train_paths[:1], *test_paths[:1]])


def read_petface(tree: FileTree, options: SourceOptions) -> Listing | None:
    """Read PetFace: photos in ``images/<species>/<animal>/``, and split lists in ``split/<species>/``."""
    list_paths = [
        path
        for filename in _PETFACE_SPLIT_BY_FILENAME
        for path in tree.find_files(filename)
        if path.parent.parent.name == "split"
    ]
    directories = [directory for directory in tree.photos if directory[-3:-2] == ("images",)]
    if not list_paths or not directories:
        return None
    split_by_animal: dict[RelativeDirectory, str] = {
        (path.parent.name, animal): _PETFACE_SPLIT_BY_FILENAME[path.name.lower()]
        for path in list_paths
        for animal in _PETFACE_PHOTO_PATTERN.findall(read_text(path).text)
    }
    rows = [
        (path, "/".join(directory[-2:]), *directory[-2:], split_by_animal.get(directory[-2:], ""))
        for directory in directories
        for path in tree.list_photo_paths(directory)
    ]
    table = pd.DataFrame(rows, columns=["path", "identity", "species", "animal", "split"])
    return Listing(table, ["it has the PetFace layout."], used_files=list_paths)


def read_dogfacenet(tree: FileTree, options: SourceOptions) -> Listing | None:
    """Read DogFaceNet: one directory per animal, split by ``classes_train.txt`` and ``classes_test.txt``."""
    split_by_path = {path: split for split in ("train", "test") for path in tree.find_files(f"classes_{split}.txt")}
    if not split_by_path:
        return None
    split_by_animal = {
        animal: split for path, split in split_by_path.items() for animal in read_text(path).text.split()
    }
    listing = read_directories(tree, options)
    listing.rows["split"] = listing.rows["animal"].map(lambda animal: split_by_animal.get(animal, ""))
    listing.notes.append(f"its split is from {format_list(path.name for path in split_by_path)}.")
    listing.used_files.update(split_by_path)
    return listing


def _find_atrw_directory(tree: FileTree, split: str) -> Path:
    """Return the directory of `split`'s re-identification crops. The detection and pose archives reuse its name."""
    candidates = [directory for directory in tree.photos if directory[-1:] == (split,)]
    best = max(candidates, key=lambda directory: "reid" in "".join(directory).lower(), default=(split,))
    return tree.root.joinpath(*best)
