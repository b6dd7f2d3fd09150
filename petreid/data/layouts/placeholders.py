"""Find the names that mean "not identified", from their words and from their photo counts."""

import re
from collections import Counter

import pandas as pd

from petreid.data.layouts.filenames import ANIMAL_NOUNS, fold_name
from petreid.data.source import SourceOptions
from petreid.errors import InputError
from petreid.formatting import format_count, format_list

UNKNOWN = "unknown"
"""The `animal` of a photo whose name is a placeholder."""

_NOUN = f"(?:{ANIMAL_NOUNS}|id|identity|photo|image|male|female|adult|juvenile)s?"
_NOT_ONE_PET = "(?!(?:pet|cat|dog|kitten|puppy)$)"
"""A user who adds the directory `new cat` means one animal."""
_CERTAIN_PATTERN = re.compile(
    r"(?:un ?(?:known|identified|identifiable|labell?ed|assigned|matched)|unid|not? (?:id|match|identified|known)|noid)"
    rf"s?(?: ?{_NOUN})?|new ?{_NOT_ONE_PET}{_NOUN}|[-?.*/ ]*|-(?:1|9+)(?:\.0)?|#n/a|#[a-z/0]+[!?]|<na>"
    "|unbekannt|inconnue?s?|desconocid[oa]s?|desconhecid[oa]s?|sconosciut[oai]|onbekend|ukjent|ukendt|okänd|neznámý"
    "|nieznany|неизвестно|неизвестный|未知|不明"
)
_POSSIBLE_PATTERN = re.compile(
    r"n[/. ]?a|nan|null|none|nil|missing|unk|tbd|xx+|new|others?|misc|various|junk|distractors?|background|blank|empty"
    rf"|strays|un(?:named|sure|certain|clear|marked|tagged|sorted)|no name|not sure|(?:other|multiple) {_NOUN}"
    "|pending|adults?|juveniles?|.+ (?:unknown|unidentified)"
)
"""Words that are usually placeholders, but that an animal may be named."""
_GIVEN_NAMES = ("Na", "Nan", "Nil")
"""They match `_POSSIBLE_PATTERN`, but no software capitalizes a null value like this."""
_SENTINEL_PATTERN = re.compile(r"0+|-\d+|9{2,}")

_MIN_ANIMAL_COUNT = 5
"""With fewer other animals, the typical photo count and form of a name are unknown."""
_MIN_OUTLIER_COUNT, _OUTLIER_FACTOR, _MAX_OUTLIERS = 30, 5, 3
"""An outlier has at least `_MIN_OUTLIER_COUNT` photos, and `_OUTLIER_FACTOR` times as many as every other animal."""
_ZERO_OUTLIER_FACTOR = 10
"""Where the animals are numbered from 0, that number needs this larger factor to be a placeholder."""


def is_placeholder_word(name: str) -> bool:
    words = _to_words(name)
    return bool(_CERTAIN_PATTERN.fullmatch(words) or _POSSIBLE_PATTERN.fullmatch(words))


def is_certain_placeholder(name: str, options: SourceOptions) -> bool:
    """Return whether `name` is a placeholder whatever its photo count."""
    if _is_listed(name, options.known):
        return False
    return _is_listed(name, options.unknown) or bool(_CERTAIN_PATTERN.fullmatch(_to_words(name)))


def find_placeholders(names: pd.Series, options: SourceOptions) -> tuple[list[str], list[str]]:
    """Return the distinct `names` that are placeholders, and notes on the decisions.

    Raises:
        InputError: If a name has far more photos than any other, and no other name is written in its style.
    """
    counts = Counter(names[names != ""].value_counts().to_dict())
    placeholders = [name for name in counts if is_certain_placeholder(name, options)]
    candidates = [name for name in counts if name not in placeholders and not _is_listed(name, options.known)]
    suspects = [name for name in candidates if name not in _GIVEN_NAMES and is_placeholder_word(name)]
    others = pd.Series({name: counts[name] for name in candidates if name not in suspects}, dtype=int)

    notes = []
    if len(others) >= _MIN_ANIMAL_COUNT:
        outliers = _find_outliers(others)
        typical = others.drop(outliers)
        are_coded = typical.index.str.contains(r"\d").mean() >= 0.9
        placeholders += [name for name in suspects if are_coded or counts[name] > 2 * others.median()]
        for name in outliers:
            if _is_sentinel(name, counts[name], typical) or (are_coded and _get_style(name) in ("lower", "upper")):
                placeholders.append(name)
                continue
            message = (
                f"'{name}' has {counts[name]:,} photos, and the median animal has {others.median():g}. If it means "
                f"that the animal is not identified, add ,unknown={name} to the path."
            )
            if _get_style(name) not in map(_get_style, typical.index):
                raise InputError(f"{message} If it is one animal, add ,known={name}.")
            notes.append(message)
    notes += [
        f"'{name}' is read as an animal's name. If it means that the animal is not identified, add ,unknown={name}."
        for name in suspects
        if name not in placeholders
    ]
    if placeholders:
        descriptions = (f"'{name}' ({format_count(counts[name], 'photo')})" for name in placeholders)
        notes.append(f"unidentified animals are skipped: {format_list(descriptions)}. known=NAME keeps an animal.")
    return placeholders, notes


def _find_outliers(descending_counts: pd.Series) -> list[str]:
    """Return the names above the last large gap among the highest counts."""
    counts = descending_counts.tolist()
    for count in range(min(_MAX_OUTLIERS, len(counts) - _MIN_ANIMAL_COUNT), 0, -1):
        if counts[count - 1] >= max(_MIN_OUTLIER_COUNT, _OUTLIER_FACTOR * counts[count]):
            return list(descending_counts.index[:count])
    return []


def _is_sentinel(name: str, photo_count: int, typical_counts: pd.Series) -> bool:
    """Return whether an outlier is a number such as 0 or 999, and not the first of animals numbered from 0."""
    is_first_number = not name.strip("0") and "1".zfill(len(name)) in typical_counts
    if is_first_number and photo_count < _ZERO_OUTLIER_FACTOR * typical_counts.max():
        return False
    return bool(_SENTINEL_PATTERN.fullmatch(name))


def _is_listed(name: str, listed_names: tuple[str, ...] | None) -> bool:
    return bool(listed_names) and fold_name(name) in map(fold_name, listed_names or ())


def _to_words(name: str) -> str:
    """Fold `name`, and replace its separators and enclosing brackets with single spaces."""
    return re.sub(r"(?:[_ ()\[\]]|(?<=[a-z])-)+", " ", fold_name(name)).strip()


def _get_style(name: str) -> str:
    """Return `code` for a name with a digit, and otherwise `title`, `upper` or `lower`, which includes no case."""
    if any(map(str.isdigit, name)):
        return "code"
    return "upper" if name.isupper() else "title" if name[0].isupper() else "lower"
