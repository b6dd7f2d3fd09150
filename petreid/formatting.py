"""Formatting of counts, lists, durations and dataset names for messages."""

from collections.abc import Iterable

SYNTHETIC_NOTE = "The photos are synthetic: these scores say nothing about real animals."


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(names: Iterable[object], max_items: int = 5) -> str:
    """Return "a, b and c", or "a, b and 7 more" if there are more than `max_items` names."""
    texts = list(map(str, names))
    if len(texts) > max_items:
        texts = [*texts[: max_items - 1], f"{len(texts) - max_items + 1:,} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 100 * 60 else f"{seconds / 3600:.1f} h"


def format_data_name(name: str, synthetic: bool) -> str:
    """Return a dataset's display name, which always states whether its photos are synthetic."""
    return f"{name} (synthetic)" if synthetic and "synthetic" not in name.lower() else name
