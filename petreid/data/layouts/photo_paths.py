"""Find the files that a table's paths denote, which may be partial or from another computer."""

import operator
import os
import re
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from petreid.data.file_scan import FileTree
from petreid.data.layouts.filenames import normalize_name
from petreid.errors import InputError
from petreid.formatting import format_list

_ABSOLUTE_PATH_PATTERN = re.compile(r"/|~/|[A-Za-z]:/|\w+://|file:")
_SAMPLE_SIZE = 200
_MIN_AGREEMENT = 0.9
"""The fraction of a table's rows that must follow a rule, for the rule to describe the table."""

type _Key = tuple[str, ...]
"""The normalized, lowercase components of a path."""


class AmbiguousPathError(InputError):
    """A path in a table matches several photos."""


def sample_rows[FrameT: (pd.Series, pd.DataFrame)](rows: FrameT) -> FrameT:
    """Return at most `_SAMPLE_SIZE` evenly spaced rows."""
    return rows.iloc[:: len(rows) // _SAMPLE_SIZE + 1]


class PhotoIndex:
    """The photos of a directory, indexed by the suffixes of their paths. The directory is scanned on first use."""

    def __init__(self, root: Path | FileTree | None) -> None:
        self._root = root
        self._by_suffix: dict[int, dict[_Key, list[str]]] = {}

    @cached_property
    def keys_by_path(self) -> dict[str, _Key]:
        if self._root is None:
            return {}
        tree = FileTree.from_directory(self._root) if isinstance(self._root, Path) else self._root
        keys = {}
        for directory, filenames in tree.photos.items():
            parents = _to_key("/".join(directory))
            for path, filename in zip(tree.list_photo_paths(directory), filenames, strict=True):
                keys[path] = (*parents, normalize_name(filename).casefold())
        return keys

    def find_by_suffix(self, suffix: _Key) -> list[str]:
        """Return the photos whose path ends with `suffix`, which may lack the extension."""
        depth = len(suffix)
        if depth not in self._by_suffix:
            index = self._by_suffix[depth] = defaultdict(list)
            for path, key in self.keys_by_path.items():
                if len(key) >= depth > 0:
                    index[key[-depth:]].append(path)
                    index[*key[-depth:-1], key[-1].rpartition(".")[0]].append(path)
        return self._by_suffix[depth].get(suffix, [])

    def find_by_relative_path(self, key: _Key) -> list[str]:
        return self._by_relative_path.get(key, [])

    @cached_property
    def _by_relative_path(self) -> dict[_Key, list[str]]:
        index = defaultdict(list)
        for path, key in self.keys_by_path.items():
            index[key].append(path)
        return index


class PhotoLocator:
    """Resolves paths against whichever of `base_directories` contains the most of them, and then through `index`."""

    def __init__(self, base_directories: list[Path], index: PhotoIndex) -> None:
        self._base_directories = base_directories
        self.index = index

    def measure_coverage(self, paths: pd.Series) -> float:
        """Return the fraction of a sample of the non-empty `paths` that denote at least one photo."""
        _, matches = self._find_matches(sample_rows(paths[paths != ""]))
        return sum(map(bool, matches)) / max(1, len(matches))

    def resolve_paths(
        self, paths: pd.Series, cells: pd.DataFrame, animal_headers: list[str], table_name: str
    ) -> tuple[pd.Series, list[str]]:
        """Return absolute paths, and the columns that gave directories. `paths` is indexed by the rows of `cells`.

        If a name matches several photos, its directories are taken from `cells`, preferably from `animal_headers`.
        """
        joined, matches = self._find_matches(paths)
        directory_headers: list[str] = []
        if ambiguous := [index for index, candidates in enumerate(matches) if len(candidates) > 1]:
            keys, directory_headers = self._prepend_directories(
                paths.iloc[ambiguous], cells.loc[paths.index[ambiguous]], animal_headers
            )
            for index, key in zip(ambiguous, keys, strict=True):
                if len(candidates := self.index.find_by_suffix(key)) != 1:
                    raise AmbiguousPathError(
                        f"Row {paths.index[index]} of {table_name}: {paths.iloc[index]!r} could be any of "
                        f"{format_list(matches[index])}. Add its directory to the cell, or add ,root=DIRECTORY or "
                        ",path_column=HEADER+HEADER to the table's path."
                    )
                matches[index] = candidates
        resolved = [candidates[0] if candidates else path for path, candidates in zip(joined, matches, strict=True)]
        return pd.Series(resolved, paths.index, dtype=str), directory_headers

    def _prepend_directories(
        self, paths: pd.Series, cells: pd.DataFrame, animal_headers: list[str]
    ) -> tuple[list[_Key], list[str]]:
        """Extend `paths` with the columns that name their directories, such as a camera and then its station."""
        directory_names = {name for key in self.index.keys_by_path.values() for name in key[:-1]}
        columns = {}
        for header, column in cells.items():
            key_by_value = {value: _to_key(value) for value in column.unique()}
            if all(key and key[-1] in directory_names for key in key_by_value.values()):
                columns[header] = [key_by_value[value] for value in column.tolist()]

        original_keys = keys = list(map(_to_key, paths.tolist()))
        used_headers: list[str] = []
        while columns and any(len(self.index.find_by_suffix(key)) > 1 for key in keys):
            extensions = {header: list(map(operator.add, prefixes, keys)) for header, prefixes in columns.items()}
            valid = [header for header in columns if all(map(self.index.find_by_suffix, extensions[header]))]
            if not valid:
                break
            header = max(valid, key=lambda header: (header in animal_headers, len(set(extensions[header]))))
            keys = extensions[header]
            del columns[header]
            used_headers.insert(0, header)
        # A column of other numbers can match numbered directories by chance, and then gives many rows one photo.
        is_reliable = set(used_headers) <= set(animal_headers) or len(set(keys)) >= _MIN_AGREEMENT * len(keys)
        return keys if is_reliable else original_keys, used_headers

    def _find_matches(self, paths: pd.Series) -> tuple[list[str], list[list[str]]]:
        """Return each path joined to the base directory, and the photos that it may denote."""
        paths = paths.str.replace("\\", "/", regex=False)
        sample, texts = sample_rows(paths).tolist(), paths.tolist()
        base = max(self._base_directories, key=lambda base: sum(os.path.isfile(base / path) for path in sample))  # noqa: PTH113
        joined = [os.path.normpath(os.path.join(base, text)) for text in texts]  # noqa: PTH118 (for speed)
        matches = [
            [path] if os.path.isfile(path) else self._search_index(text)  # noqa: PTH113 (for speed)
            for text, path in zip(texts, joined, strict=True)
        ]
        if 2 * sum(map(bool, matches)) < len(matches):
            relocated = self._relocate({text: _to_key(text) for text in texts})
            matches = [candidates or relocated.get(text, []) for text, candidates in zip(texts, matches, strict=True)]
        return joined, matches

    def _search_index(self, text: str) -> list[str]:
        """Match a path that is a suffix of a photo's, or an absolute path that ends with a photo's relative path."""
        key = _to_key(text)
        starts = range(len(key) if _ABSOLUTE_PATH_PATTERN.match(text) else 1)
        matches = (self.index.find_by_relative_path(key[start:]) for start in starts)
        return next(filter(None, matches), None) or self.index.find_by_suffix(key)

    def _relocate(self, keys: dict[str, _Key]) -> dict[str, list[str]]:
        """Match the paths of a table whose directories were renamed, by suffixes that are unique within the table.

        Shorter suffixes are tried only until nearly all paths are found. Otherwise a photo that is missing would be
        matched to another directory's file of the same name.
        """
        matches: dict[str, list[str]] = {}
        max_depth = max(map(len, self.index.keys_by_path.values()), default=0)
        for depth in range(max_depth, 0, -1):
            counts = Counter(key[-depth:] for key in keys.values())
            for text, key in keys.items():
                suffix = key[-depth:]
                if text not in matches and counts[suffix] == 1 and (candidates := self.index.find_by_suffix(suffix)):
                    matches[text] = candidates
            if len(matches) >= _MIN_AGREEMENT * len(keys):
                break
        return matches if 2 * len(matches) >= len(keys) else {}


def _to_key(path: str) -> _Key:
    path = path.replace("\\", "/")
    if "://" in path:
        path = unquote(path.partition("?")[0])
    return tuple(part for part in normalize_name(path).casefold().split("/") if part not in ("", ".", ".."))
