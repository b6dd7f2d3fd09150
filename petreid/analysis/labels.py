"""Short labels for the rows of a study, made from the settings that vary."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from petreid.config.sections import FlatSettings
from petreid.hashing import compute_hash

MAX_LABEL_KEYS = 3
"""If more settings vary than this, a label names only those that differ from the base."""
MAX_LABEL_LENGTH = 60


def find_varied_keys(settings: Iterable[FlatSettings]) -> list[str]:
    """Return the keys that have more than one value among the rows in which they have an effect."""
    values_by_key: defaultdict[str, set[str]] = defaultdict(set)
    for row in settings:
        for key, value in row.items():
            values_by_key[key].add(repr(value))
    return sorted(key for key, values in values_by_key.items() if len(values) > 1)


def find_varied_keys_by_method(settings: Iterable[FlatSettings]) -> dict[str, list[str]]:
    """Return, for each method, the keys that vary among the rows of that method."""
    rows_by_method: defaultdict[str, list[FlatSettings]] = defaultdict(list)
    for row in settings:
        rows_by_method[row["method"]].append(row)
    return {method: find_varied_keys(rows) for method, rows in rows_by_method.items()}


def make_row_labels(settings: Sequence[FlatSettings], base: FlatSettings, baselines: Collection[str]) -> list[str]:
    """Return a unique label for each row, such as ``dve.block=3 weight=0.2``, ``resnet`` or ``zero_shot``.

    Settings that a method implies, such as the backbone of `resnet`, are omitted. So is the method of `base`, if all
    other methods are in `baselines`.
    """
    varied_keys = find_varied_keys_by_method(settings)
    trained_methods = varied_keys.keys() - set(baselines)

    def format_label(row: FlatSettings, digits: int | None) -> str:
        is_method_implied = trained_methods == {row["method"]} == {base.get("method")}
        keys = [key for key in varied_keys[row["method"]] if key in row]
        if len(keys) > MAX_LABEL_KEYS or (row == base and not is_method_implied):
            candidate_keys = sorted(row) if row["method"] == base.get("method") else keys
            keys = [key for key in candidate_keys if row[key] != base.get(key)]
        prefix = [] if keys and is_method_implied else [row["method"]]
        return " ".join([*prefix, *_format_assignments(row, keys, digits)])

    rounded_labels = [format_label(row, digits=3) for row in settings]
    label_counts = Counter(rounded_labels)
    pairs = zip(rounded_labels, settings, strict=True)
    return make_unique([label if label_counts[label] == 1 else format_label(row, digits=None) for label, row in pairs])


def shorten_labels(labels: Sequence[str], settings: Sequence[FlatSettings]) -> list[str]:
    """Replace long labels by names such as ``point 3fa2``, if a label has too many settings for a line, as in a search.

    The name is a hash of the settings, so a point has the same name in every study.
    """
    if not any(len(label) > MAX_LABEL_LENGTH and label.count("=") > MAX_LABEL_KEYS for label in labels):
        return list(labels)
    pairs = zip(labels, settings, strict=True)
    return make_unique(
        [label if len(label) <= MAX_LABEL_LENGTH / 2 else f"point {compute_hash(row)[:4]}" for label, row in pairs]
    )


def make_unique(names: Sequence[str]) -> list[str]:
    """Number the duplicates in `names`: ``a, a, b`` becomes ``a #1, a #2, b``."""
    total_counts, seen_counts = Counter(names), Counter[str]()
    unique_names = []
    for name in names:
        seen_counts[name] += 1
        unique_names.append(name if total_counts[name] == 1 else f"{name} #{seen_counts[name]}")
    return unique_names


def format_setting_value(value: object, digits: int | None = None) -> str:
    """Format `value` as `--set` accepts it. A float is exact unless `digits` limits its significant digits."""
    if isinstance(value, float):
        return f"{value:.{digits}g}" if digits else repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value)


def _format_assignments(row: FlatSettings, keys: list[str], digits: int | None) -> list[str]:
    """Put top-level keys first, and name each section once: ``loss=triplet dve.block=3 weight=0.2``."""
    assignments, previous_section = [], ""
    for key in sorted(keys, key=lambda key: "." in key):
        section, _, name = key.rpartition(".")
        assignments.append(f"{name if section == previous_section else key}={format_setting_value(row[key], digits)}")
        previous_section = section
    return assignments
