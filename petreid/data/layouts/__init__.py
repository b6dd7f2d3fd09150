"""Dataset layouts: the conventions by which a source labels its photos.

To add a layout, write a function that returns a `Listing`, and add it to `LAYOUTS`.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from petreid.data.file_scan import FileTree, RelativeDirectory
from petreid.data.layouts.directories import NoLabelsError, read_directories
from petreid.data.layouts.directory_tables import read_directory_with_tables
from petreid.data.layouts.identities import assign_identities
from petreid.data.layouts.label_files import LABEL_SUFFIXES
from petreid.data.layouts.listing import Listing
from petreid.data.layouts.patterns import apply_pattern
from petreid.data.layouts.public_datasets import read_atrw, read_dogfacenet, read_petface
from petreid.data.layouts.tables import read_frame, read_table, validate_column_options
from petreid.data.schema import SkippedFile
from petreid.data.source import Source, SourceOptions
from petreid.errors import InputError, format_suggestion
from petreid.formatting import format_count, format_list

LAYOUTS: list[Callable[[FileTree, SourceOptions], Listing | None]] = [read_petface, read_atrw, read_dogfacenet]
"""Tried in order on a directory, before its tables and subdirectories. Each returns None if it does not apply."""

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2")
_VIDEO_SUFFIXES = (".avi", ".mov", ".mp4")
_UNSUPPORTED_SUFFIXES = (*_ARCHIVE_SUFFIXES, *_RAW_SUFFIXES, *_VIDEO_SUFFIXES)
_ANNOTATION_SUFFIXES = (*LABEL_SUFFIXES, ".xls", ".ods", ".xml", ".mat", ".jsonl", ".yaml", ".yml", ".pkl", ".npy")


def list_photos(source: Source) -> Listing:
    """Detect the layout of `source`, and return its photos' paths and labels without decoding any photo."""
    location, options = source.location, source.options
    if isinstance(location, pd.DataFrame):
        listing, root = read_frame(location, options), Path.cwd()
    elif not isinstance(location, Path):
        raise InputError(f"A source's location must be a path or a pandas data frame, got {type(location).__name__}.")
    elif not location.exists():
        siblings = [str(path) for path in location.parent.iterdir()] if location.parent.is_dir() else []
        raise InputError(f"There is no directory or table {location}.{format_suggestion(str(location), siblings)}")
    elif location.is_dir():
        root = location.resolve()
        listing = _list_directory(FileTree.from_directory(root), options)
    elif (suffix := location.suffix.lower()) in LABEL_SUFFIXES:
        root = location.parent.resolve()
        listing = read_table(root / location.name, options)
    else:
        hint = "Extract it first." if suffix in _ARCHIVE_SUFFIXES else f"Tables end in {', '.join(LABEL_SUFFIXES)}."
        raise InputError(f"{location} is neither a directory nor a table. {hint}")
    if options.pattern:
        apply_pattern(listing, options.pattern, root)
    assign_identities(listing, options)
    return listing


def _list_directory(tree: FileTree, options: SourceOptions) -> Listing:
    unsupported = [path.name for path in tree.other_files if path.suffix.lower() in _UNSUPPORTED_SUFFIXES]
    notes = [f"archives, raw files and videos are not read ({format_list(unsupported)})."] if unsupported else []
    if options.level:
        validate_column_options([], options)
    try:
        if options.level:
            listing = read_directories(tree, options)
        else:
            listings = filter(None, (read_layout(tree, options) for read_layout in LAYOUTS))
            listing = next(listings, None) or read_directory_with_tables(tree, options)
    except NoLabelsError as error:
        if not tree.photos:
            raise InputError(f"There are no photos in {tree.root}" + (f", and {notes[0]}" if notes else ".")) from None
        if unused := _list_annotation_files(tree, set()):
            hint = f"If {format_list(unused)} has the labels, add ,path_column=HEADER,identity_column=HEADER."
            raise InputError(f"{error} {hint}") from None
        raise
    listing.notes += notes
    _report_unused_inputs(listing, tree)
    return listing


def _report_unused_inputs(listing: Listing, tree: FileTree) -> None:
    """Report each photo of `tree` that `listing` lacks, and name the directories and label files that it ignores."""
    listed = set(listing.rows["path"].tolist())
    reported = listed | {file.path for file in listing.skipped}
    used_directories: set[RelativeDirectory] = {()}
    unused_counts: Counter[RelativeDirectory] = Counter()
    for directory in tree.photos:
        paths = tree.list_photo_paths(directory)
        unlisted = [path for path in paths if path not in listed]
        listing.skipped += [SkippedFile(path, "the layout excludes it") for path in unlisted if path not in reported]
        if len(unlisted) < len(paths):
            used_directories.update(directory[: depth + 1] for depth in range(len(directory)))
        else:
            unused_counts[directory] = len(paths)

    outermost_counts: Counter[str] = Counter()
    for directory, count in unused_counts.items():
        prefixes = (directory[: depth + 1] for depth in range(len(directory)))
        if outermost := next((prefix for prefix in prefixes if prefix not in used_directories), None):
            outermost_counts["/".join(outermost)] += count
    if outermost_counts:
        descriptions = (f"{name} ({format_count(count, 'photo')})" for name, count in outermost_counts.items())
        listing.notes.append(f"these directories are not used: {format_list(descriptions, 10)}.")
    if unused_files := _list_annotation_files(tree, listing.used_files):
        listing.notes.append(f"these files are not used: {format_list(unused_files, 10)}.")


def _list_annotation_files(tree: FileTree, used_files: set[Path]) -> list[str]:
    """Return the files that may hold labels, other than `used_files`. Tables and shallow files are first."""
    paths = [
        path for path in tree.other_files if path.suffix.lower() in _ANNOTATION_SUFFIXES and path not in used_files
    ]
    paths.sort(key=lambda path: (len(path.parts), _ANNOTATION_SUFFIXES.index(path.suffix.lower())))
    prefix_length = len(str(tree.root / "_")) - 1
    return [str(path)[prefix_length:] for path in paths]
