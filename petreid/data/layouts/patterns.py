"""Extract labels from the photos' paths with a source's `pattern` option."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from petreid.data.layouts.columns import map_unique, parse_categories, parse_dates, parse_species, parse_splits
from petreid.data.layouts.filenames import normalize_name, parse_species_name
from petreid.data.layouts.listing import Listing
from petreid.errors import InputError, format_suggestion
from petreid.formatting import format_count, format_list

_FIELDS = ("identity", "group", "date", "species", "split", "source")
_FIELD_ALIASES = {"animal": "identity", "name": "identity", "id": "identity", "day": "date"}
_TOKEN_PATTERN = re.compile(r"(\{\w*\}|\*\*/|\*)")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*?", "{}": "[^/]*?"}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a template that matches the end of a path, or a regular expression with named groups."""
    expression = pattern if "(?P<" in pattern else _translate_template(pattern.replace("\\", "/"))
    for alias, field in _FIELD_ALIASES.items():
        expression = re.sub(rf"(?<=\(\?P[<=]){alias}\b", field, expression)
    try:
        compiled = re.compile(expression)
    except re.error as error:
        raise InputError(f"pattern={pattern} is invalid: {error}.") from None
    if unknown := [name for name in compiled.groupindex if name not in _FIELDS]:
        raise InputError(
            f"pattern={pattern} has no valid field '{unknown[0]}'.{format_suggestion(unknown[0], _FIELDS)}"
        )
    if not compiled.groupindex:
        raise InputError(f"pattern={pattern} needs at least one of {format_list((f'{{{f}}}' for f in _FIELDS), 6)}.")
    return compiled


def has_identity_field(pattern: str | None) -> bool:
    return pattern is not None and "identity" in compile_pattern(pattern).groupindex


def apply_pattern(listing: Listing, pattern: str, root: Path) -> None:
    """Replace the labels of the photos whose path, relative to `root`, matches `pattern`."""
    rows, compiled = listing.rows, compile_pattern(pattern)
    paths = rows["path"].str.removeprefix(str(root / "_")[:-1]).str.replace("\\", "/")
    matches = [compiled.search(path) for path in paths.tolist()]
    is_match = pd.Series([match is not None for match in matches], rows.index)
    if not is_match.any():
        raise InputError(f"pattern={pattern} matches the end of no photo's path, such as {paths.iloc[0]}.")
    fields = pd.DataFrame([match.groupdict("") for match in matches if match], rows.index[is_match], dtype=str)

    parsers: dict[str, tuple[str, Callable[[pd.Series, str], pd.Series]]] = {
        "identity": ("animal", lambda cells, _: map_unique(cells, normalize_name)),
        "group": ("group", lambda cells, _: parse_categories(cells)),
        "species": ("species", lambda cells, _: parse_species(cells)),
        "source": ("source", lambda cells, _: cells),
        "split": ("split", parse_splits),
        "date": ("day", parse_dates),
    }
    if "identity" in fields:
        rows = rows.assign(animal="", parent="").drop(columns="identity", errors="ignore")
        prefixes = pd.Series([match.string[: match.start()] if match else "" for match in matches], rows.index)
        species = map_unique(prefixes, lambda prefix: max(map(parse_species_name, prefix.split("/"))))
        rows["species"] = rows["species"].mask(rows["species"] == "", species)
    for field, cells in fields.items():
        column, parse = parsers[field]
        rows.loc[is_match, column] = parse(cells.set_axis(paths[is_match]), f"pattern={pattern}").to_numpy()
    listing.rows = rows.assign(is_dataset=True) if "source" in fields else rows

    example = ", ".join(f"{field} '{value}'" for field, value in fields.iloc[0].items())
    note = f"the pattern reads {paths[is_match].iloc[0]} as {example}"
    if not is_match.all():
        note += f", and does not match {format_count((~is_match).sum(), 'photo')}, such as {paths[~is_match].iloc[0]}"
    listing.notes.append(f"{note}.")


def _translate_template(template: str) -> str:
    """Return the regular expression of `template`. A field matches as little as possible of one path component."""
    parts, seen_fields = [], set()
    for token in _TOKEN_PATTERN.split(template.lstrip("/")):
        if token in _WILDCARDS:
            parts.append(_WILDCARDS[token])
        elif _TOKEN_PATTERN.fullmatch(token):
            parts.append(f"(?P={token[1:-1]})" if token in seen_fields else f"(?P<{token[1:-1]}>[^/]+?)")
            seen_fields.add(token)
        else:
            parts.append(re.escape(token))
    filename = "[^/]+" if template.endswith("/") else r"(?:\.\w+)?"
    return f"(?i)(?:^|/){''.join(parts)}{filename}$"
