"""Infer which directories of a tree are the animals, from their names and from the shape of the tree."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from petreid.data.file_scan import FileTree
from petreid.data.layouts.filenames import is_context_directory, is_sighting_directory, parse_species_name
from petreid.data.layouts.placeholders import is_certain_placeholder
from petreid.data.source import SourceOptions
from petreid.errors import InputError
from petreid.formatting import format_list

COLLECTION_SIZE = 5
"""A directory with at least this many subdirectories, and fewer siblings, is a collection and not one animal."""
_MIN_SHARED_ANIMALS = 3

type LabelPath = tuple[str, ...]
"""The normalized components of a directory's path, without split directories such as `train` and `test`."""


def infer_animal_paths(label_paths: set[LabelPath], tree: FileTree, options: SourceOptions) -> set[LabelPath]:
    """Return the animals' directories. A directory such as `unknown` counts as one animal, whatever it contains."""
    names = {name for label_path in label_paths for name in label_path}
    placeholders = {name for name in names if is_certain_placeholder(name, options)}
    labeled_paths = {label_path for label_path in label_paths if placeholders.isdisjoint(label_path)}
    if not any(labeled_paths):
        labeled_paths = label_paths
    animal_paths = set(_find_animal_paths(labeled_paths, (), tree))
    for label_path in label_paths - labeled_paths:
        prefixes = (label_path[:depth] for depth in range(1, len(label_path) + 1))
        animal_paths.add(next(prefix for prefix in prefixes if prefix in animal_paths or prefix[-1] in placeholders))
    return animal_paths


def _find_animal_paths(label_paths: set[LabelPath], parent: LabelPath, tree: FileTree) -> list[LabelPath]:
    """Return the animals' directories at or below the children of `parent`.

    `label_paths` are the directories that contain photos. Raise `InputError` if two depths are plausible.
    """
    descendants = _group_by_child(label_paths, parent)
    children = list(descendants)
    subdirectory_names = {
        child: [path[-1] for path in _group_by_child(descendants[child], child)] for child in children
    }
    grandchild_names = [name for names in subdirectory_names.values() for name in names]
    with_photos = [child for child in children if child in label_paths]
    branches = [child for child in children if subdirectory_names[child]]

    def search_branches() -> list[LabelPath]:
        animal_paths = [path for child in branches for path in _find_animal_paths(descendants[child], child, tree)]
        return animal_paths + [child for child in with_photos if child not in branches]

    def create_depth_error(child: LabelPath) -> InputError:
        return _create_ambiguity_error(tree, children, (*child, min(subdirectory_names[child])))

    # The children are leaves, or there is one animal with one subdirectory.
    if not branches or (
        len(children) == len(with_photos) == len(grandchild_names) == 1 and len(descendants[children[0]]) == 2
    ):
        return children

    # The branches are dates, cameras or views.
    if all(is_context_directory(child[-1]) for child in branches) and len(with_photos) <= len(branches):
        return search_branches()

    # Most grandchildren are sightings or views. Under a wrapper or a species, they could be animals named by date.
    if fmean(is_sighting_directory(name) or is_context_directory(name) for name in grandchild_names) > 0.5:
        are_species = all(parse_species_name(child[-1]) for child in children)
        if all(_has_animals_below(descendants[child], child) for child in branches):
            if len(children) == 1 or are_species:
                return search_branches()
            raise _create_ambiguity_error(tree, children, min(search_branches()))
        is_wrapper = len(children) == 1 and len(grandchild_names) >= COLLECTION_SIZE
        if (is_wrapper or are_species) and not any(map(parse_species_name, parent)):
            raise create_depth_error(min(branches))
        return children

    # The branches are species.
    collections = [
        child for child in branches if child not in label_paths or len(subdirectory_names[child]) >= COLLECTION_SIZE
    ]
    are_species = all(parse_species_name(child[-1]) for child in branches)
    if collections == branches and are_species and len(with_photos) < COLLECTION_SIZE:
        return search_branches()

    # One wrapper directory contains the dataset.
    if len(children) == 1 or (len(branches) == 1 and len(children) < COLLECTION_SIZE <= len(descendants[branches[0]])):
        return search_branches()

    # Most children contain photos, and none appears to contain several animals.
    ambiguous = [
        child for child in collections if sum(not is_sighting_directory(name) for name in subdirectory_names[child]) > 1
    ]
    if 2 * len(with_photos) > len(children) and not ambiguous:
        return children

    # The branches are a few large batches of uniquely named animals.
    are_unique = len(set(grandchild_names)) == len(grandchild_names)
    are_large = sum(len(descendants[child]) for child in branches) >= COLLECTION_SIZE * len(branches)
    if are_unique and are_large and len(branches) < COLLECTION_SIZE:
        return search_branches()
    raise create_depth_error(min(ambiguous or branches))


def _has_animals_below(label_paths: set[LabelPath], parent: LabelPath) -> bool:
    """Return whether the children of `parent` are dates or cameras that contain the directories of several animals."""
    depth = len(parent)
    if not all(len(path) > depth + 1 and is_context_directory(path[depth]) for path in label_paths):
        return False
    names = {next((name for name in path[depth:] if not is_context_directory(name)), "") for path in label_paths}
    return len(names - {""}) >= _MIN_SHARED_ANIMALS


def _group_by_child(label_paths: Iterable[LabelPath], parent: LabelPath) -> dict[LabelPath, set[LabelPath]]:
    """Group the paths below `parent` by the child of `parent` that they start with."""
    groups = defaultdict(set)
    for label_path in label_paths:
        if len(label_path) > len(parent):
            groups[label_path[: len(parent) + 1]].add(label_path)
    return groups


def _create_ambiguity_error(tree: FileTree, siblings: list[LabelPath], descendant: LabelPath) -> InputError:
    """Describe both candidate depths: that of `siblings`, and that of `descendant`."""
    return InputError(
        f"In {tree.root} it is ambiguous which directories are the animals. If they are "
        f"{format_list(path[-1] for path in sorted(siblings))}, add ,level={len(siblings[0])} to the path. If they are "
        f"the subdirectories, such as {'/'.join(descendant)}, add ,level={len(descendant)}."
    )
