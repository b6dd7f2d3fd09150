"""Infer labels from paths: one directory per animal, or Market-1501 file names, with optional split directories."""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from petreid.data.file_scan import FileTree, RelativeDirectory
from petreid.data.layouts.animal_directories import COLLECTION_SIZE, LabelPath, infer_animal_paths
from petreid.data.layouts.columns import map_unique, parse_dates
from petreid.data.layouts.filenames import (
    extract_date,
    infer_species,
    is_context_directory,
    is_context_parent,
    is_recording_directory,
    is_sighting_directory,
    join_date_components,
    normalize_name,
    parse_camera,
    parse_identity,
    parse_sibling_splits,
    parse_sighting,
    parse_species_name,
)
from petreid.data.layouts.listing import Listing
from petreid.data.layouts.patterns import has_identity_field
from petreid.data.schema import METADATA_PREFIX
from petreid.data.source import SourceOptions
from petreid.errors import InputError
from petreid.formatting import format_count, format_list

_MARKET_NOTE = "the prefix of each file name identifies its animal."
_DERIVED_DIRECTORY_NAMES = ("masks", "segmentations", "thumbnails")

type _PhotoRow = tuple[str, LabelPath, _ParsedDirectory, str, bool]
"""A photo's path, its animal's label path (empty if unknown), its directory, and its `group` and `is_nested` values."""


class NoLabelsError(InputError):
    """Neither the directories nor the file names identify the animals."""


class _ParsedDirectory(NamedTuple):
    label_path: LabelPath
    split: str
    """The split that the innermost split directory names, or empty."""
    split_depth: int
    """The number of components of `label_path` down to that split directory."""
    is_split: bool
    """Whether the directory itself is a split directory."""
    is_outside_split: bool
    """Whether it is in an extra directory beside those of a published split, such as Market-1501's `gt_bbox`."""


type _ParsedDirectories = dict[RelativeDirectory, _ParsedDirectory]


def read_directories(tree: FileTree, options: SourceOptions) -> Listing:
    """Label the photos of `tree` by their file names or directories. `level` and `pattern` override the detection."""
    directories, notes = _exclude_directories(_parse_directories(tree))
    if has_identity_field(options.pattern):
        return _build_listing(_list_rows(tree, directories, set()), options, notes)
    tree = FileTree(tree.root, {directory: tree.photos[directory] for directory in directories}, [])
    level = options.level
    if not level and _has_market_names(tree, directories):
        return _build_listing(_list_market_rows(tree, directories), options, [_MARKET_NOTE, *notes])
    label_paths = {directory.label_path for directory in directories.values()}
    if level:
        animal_paths = {label_path[:level] for label_path in label_paths if len(label_path) >= level}
    else:
        animal_paths = infer_animal_paths(label_paths, tree, options)
    if not any(label_paths) or (not level and all(is_context_directory(path[-1]) for path in animal_paths)):
        hints = [f" If {'/'.join(path)} is an animal, add ,level={len(path)}." for path in sorted(animal_paths)[:1]]
        raise NoLabelsError(
            f"The photos in {tree.root} have no animal labels. Create one directory per animal, add a table with the "
            "columns path and identity, or add a pattern such as ,pattern={identity}_* for names like Rex_01.jpg."
            + "".join(hints)
        )
    note = f"each directory is an animal ({format_list('/'.join(path) for path in sorted(animal_paths))})"
    if subdirectories := sorted({"/".join(path) for path in label_paths if path[:-1] in animal_paths}):
        note += f", including its subdirectories ({format_list(subdirectories)})"
    return _build_listing(_list_rows(tree, directories, animal_paths), options, [f"{note}.", *notes])


def list_directory_splits(tree: FileTree) -> tuple[dict[str, str], int]:
    """Return the split that each photo's directories name, and the number of directories other than splits."""
    directories = _parse_directories(tree)
    splits = {path: parsed.split for name, parsed in directories.items() for path in tree.list_photo_paths(name)}
    return splits, len({directory.label_path for directory in directories.values()})


def _parse_directories(tree: FileTree) -> _ParsedDirectories:
    """Separate the path of each directory with photos into its label path and its split."""
    child_names = defaultdict(set)
    for directory in tree.photos:
        for depth, name in enumerate(directory):
            child_names[directory[:depth]].add(name)

    split_directories: dict[RelativeDirectory, tuple[str, str]] = {}
    extra_directories: set[RelativeDirectory] = set()
    for parent, names in child_names.items():
        splits = parse_sibling_splits(names)
        is_minority = len(splits) < min(len(names) / 2 + 0.5, 3)
        for name in list(splits):
            subdirectory_names = child_names.get((*parent, name), ())
            has_photos = (*parent, name) in tree.photos or all(map(is_sighting_directory, subdirectory_names))
            if has_photos and is_minority and not any(map(parse_identity, tree.photos.get((*parent, name), ()))):
                del splits[name]  # It is an animal, such as a cat named Val.
        split_directories |= {(*parent, name): value for name, value in splits.items()}
        if len({split for split, _ in splits.values()}) > 1 and len(names) - len(splits) < COLLECTION_SIZE:
            extra_directories |= {(*parent, name) for name in names - splits.keys()}

    parsed = {}
    for directory in tree.photos:
        ancestors = [directory[: depth + 1] for depth in range(len(directory))]
        components = [split_directories.get(ancestor, ("", ancestor[-1])) for ancestor in ancestors]
        split_end = max((depth for depth, (split, _) in enumerate(components, 1) if split), default=0)
        split = components[split_end - 1][0] if split_end else ""
        parsed[directory] = _ParsedDirectory(
            label_path=tuple(normalize_name(name) for _, name in components if name),
            split=split,
            split_depth=sum(bool(name) for _, name in components[:split_end]),
            is_split=directory in split_directories,
            is_outside_split=not split and not extra_directories.isdisjoint(ancestors),
        )
    return parsed


def _exclude_directories(directories: _ParsedDirectories) -> tuple[_ParsedDirectories, list[str]]:
    """Remove the directories of masks and thumbnails, and those that a published split does not contain."""
    originals = {
        directory: parsed
        for directory, parsed in directories.items()
        if not any(name.lower() in _DERIVED_DIRECTORY_NAMES for name in directory)
    } or directories
    kept = {directory: parsed for directory, parsed in originals.items() if not parsed.is_outside_split}
    if len(kept) == len(originals):
        return kept, []
    return kept, ["directories beside a published split are not part of it. Pass one as a separate source to use it."]


def _has_market_names(tree: FileTree, directories: _ParsedDirectories) -> bool:
    """Return whether most photos have an identity in their file name, in a directory that is not one animal's."""
    label_path_count = len({directory.label_path for directory in directories.values()})
    labeled_count = 0
    for directory, filenames in tree.photos.items():
        is_split = directories[directory].is_split
        if label_path_count == 1 or is_split or len(tree.photos) < COLLECTION_SIZE:
            any_camera = label_path_count == 1 or (is_split and label_path_count < COLLECTION_SIZE)
            identities = [identity for name in filenames if (identity := parse_identity(name, any_camera=any_camera))]
            if len(set(identities)) > 1 or not directories[directory].label_path:
                labeled_count += len(identities)
    return 2 * labeled_count > tree.photo_count


def _list_market_rows(tree: FileTree, directories: _ParsedDirectories) -> list[_PhotoRow]:
    """Read the animals from the file names. Directories that each hold one camera's photos share their animals."""
    unlabeled = [directory for directory, filenames in tree.photos.items() if not any(map(parse_identity, filenames))]
    if 10 * sum(len(tree.photos[directory]) for directory in unlabeled) > tree.photo_count:
        raise InputError(
            f"In {tree.root} most file names identify their animal, but none does in "
            f"{format_list('/'.join(directory) or '.' for directory in unlabeled)}. "
            "If these are separate datasets, pass each as a separate source."
        )
    label_paths = {directory.label_path for directory in directories.values()}
    species_paths = {label_path: tuple(filter(parse_species_name, label_path)) for label_path in label_paths}
    cameras = [frozenset(map(parse_camera, filenames)) for filenames in tree.photos.values()]
    is_by_camera = len(set(cameras)) == len(cameras) and max(map(len, cameras)) == 1
    has_several_datasets = len({parsed.label_path for parsed in directories.values() if parsed.split}) > 1
    is_global = not has_several_datasets and (is_by_camera or len(set(species_paths.values())) == len(label_paths))
    rows: list[_PhotoRow] = []
    for directory, parsed in directories.items():
        parents = species_paths[parsed.label_path] if is_global else parsed.label_path
        for path, filename in zip(tree.list_photo_paths(directory), tree.photos[directory], strict=True):
            animal = normalize_name(parse_identity(filename))
            rows.append((path, (*parents, animal) if animal else (), parsed, "", False))
    return rows


def _list_rows(tree: FileTree, directories: _ParsedDirectories, animal_paths: set[LabelPath]) -> list[_PhotoRow]:
    rows: list[_PhotoRow] = []
    for directory, parsed in directories.items():
        label_path = parsed.label_path
        prefixes = (label_path[:depth] for depth in range(len(label_path), 0, -1))
        animal_path = next((prefix for prefix in prefixes if prefix in animal_paths), ())
        subpath = label_path[len(animal_path) :] if animal_path else ()
        sighting = next(filter(is_sighting_directory, subpath[:2]), "")
        is_nested = bool(subpath) and not sighting
        for path, filename in zip(tree.list_photo_paths(directory), tree.photos[directory], strict=True):
            rows.append((path, animal_path, parsed, sighting or parse_sighting(filename), is_nested))
    return rows


def _build_listing(rows: list[_PhotoRow], options: SourceOptions, notes: list[str]) -> Listing:
    """Split each animal's path into its name and its parents. Dates and cameras among the parents share animals."""
    animal_paths = {path: join_date_components(path) for path in {row[1] for row in rows} if path}
    contexts = _find_contexts(set(animal_paths.values()), options)
    labels: dict[LabelPath, tuple[str, str, str, str]] = {(): ("", "", "", "")}
    for animal_path, (*parents, animal) in animal_paths.items():
        species = next(filter(None, map(parse_species_name, reversed(parents))), infer_species(animal))
        parent, context = ("/".join(name for name in parents if (name in contexts) == flag) for flag in (False, True))
        labels[animal_path] = animal, parent, context, species
    table = pd.DataFrame(
        [
            (path, *labels[animal_path], directory.split, _is_in_dataset(animal_path, directory), *values)
            for path, animal_path, directory, *values in rows
        ],
        columns=["path", "animal", "parent", "context", "species", "split", "is_dataset", "group", "is_nested"],
    )
    context_counts = Counter(label[:2] for label in labels.values() if label[0])
    if contexts and (repeated_count := sum(count > 1 for count in context_counts.values())):
        table = _apply_contexts(table, group_all=2 * repeated_count >= len(context_counts))
        notes.append(
            f"equal names under {format_list(sorted(contexts))} are the same animal, which applies to "
            f"{format_count(repeated_count, 'name')}. If they are not, add ,equal_names=different to the path."
        )
    return Listing(table.drop(columns="context"), notes)


def _is_in_dataset(animal_path: LabelPath, directory: _ParsedDirectory) -> bool:
    """Return whether the parents of an animal contain its split, as in ``SetA/train/1`` but not ``train/SetA/1``."""
    return bool(directory.split) and directory.split_depth >= len(animal_path) - 1


def _find_contexts(animal_paths: set[LabelPath], options: SourceOptions) -> set[str]:
    """Return the names of the directories above the animals that do not distinguish animals of equal names."""
    if options.equal_names == "different":
        return set()
    counts = Counter(name for animal_path in animal_paths for name in set(animal_path[:-1]))
    contexts = {name for name, count in counts.items() if count < len(animal_paths) and is_context_parent(name)}
    if options.equal_names is None and all(animal_path[-1].isdecimal() for animal_path in animal_paths):
        return {name for name in contexts if not is_recording_directory(name)}  # A tracker restarts its numbers.
    return contexts


def _apply_contexts(table: pd.DataFrame, *, group_all: bool) -> pd.DataFrame:
    """Take the group and the day from the sighting directories above the animals.

    Unless `group_all`, an animal with one sighting is left ungrouped, because it could otherwise never be a query.
    """
    contexts = table["context"]
    sightings = map_unique(contexts, lambda context: "/".join(filter(is_sighting_directory, context.split("/"))))
    is_grouped = (sightings != "") & (group_all | (sightings.groupby(table["animal"]).transform("nunique") > 1))
    table = table.assign(group=table["group"].mask(is_grouped, sightings), **{f"{METADATA_PREFIX}directory": contexts})
    with suppress(InputError):  # A date that is ambiguous or invalid still names a group.
        table["day"] = parse_dates(map_unique(sightings, extract_date), "")
    return table
