"""The names of the measured columns, and the formatting of their headings and values."""

import math
import re

from petreid.analysis.aggregation import Spread

TIME_COLUMN = "own_seconds"
MEMORY_COLUMN = "peak_memory_gb"
RANKING_METRICS = ("map", "rank1", "rank5", "rank10")
DEFAULT_COLUMNS = ("val_map", "val_rank1", "test_map", "test_rank1")
SPLIT_LABELS = {"val": "validation", "test": "test"}
MISSING = "-"

_COST_HEADINGS = {TIME_COLUMN: "time (s)", MEMORY_COLUMN: "memory (GB)"}
_COUNT_SUFFIXES = ("animals", "queries", "unmatched", "impostors")
_METRIC_SPELLINGS = {
    r"\bmap\b": "mAP",
    r"\brank(\d+)": r"Rank-\1",
    r"\bauc\b": "AUC",
    r"\beer\b": "EER",
    r"\btar 1e(\d)": r"TAR@1e-\1",
    r"\bfound 1e(\d)": r"found@1e-\1",
}


def get_column_split(column: str) -> str | None:
    """Return "val" or "test" for a column that was measured on a split, and otherwise None."""
    prefix = column.partition("_")[0]
    return prefix if prefix in SPLIT_LABELS else None


def replace_column_split(column: str, split: str) -> str:
    """Return the column of the same score on `split`. Time, memory and settings are returned unchanged."""
    return f"{split}_{column.partition('_')[2]}" if get_column_split(column) else column


def is_fraction(column: str) -> bool:
    """Return whether `column` is stored as a fraction and displayed in percent."""
    return bool(get_column_split(column)) and not column.partition("/")[0].endswith(_COUNT_SUFFIXES)


def is_maximized(column: str) -> bool:
    """Return whether a higher value is better by default."""
    return is_fraction(column) and not column.endswith("eer")


def to_display_value(value: float, column: str) -> float:
    return 100 * value if is_fraction(column) else value


def format_metric_name(metric: str) -> str:
    """Format ``tar_1e2`` as "TAR@1e-2"."""
    name = metric.replace("_", " ")
    for pattern, spelling in _METRIC_SPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    return name


def format_heading(column: str) -> str:
    """Format ``test_rank1`` as "test Rank-1". A source name after a slash is kept verbatim."""
    if not get_column_split(column):
        return _COST_HEADINGS.get(column, column)
    metric, _, source = column.partition("/")
    return f"{format_metric_name(metric)} {source}".strip()


def format_value(value: float, column: str) -> str:
    if math.isnan(value):
        return MISSING
    if is_fraction(column) or column in _COST_HEADINGS:
        return f"{to_display_value(value, column):.1f}"
    return f"{value:.6g}"


def format_signed(value: float) -> str:
    return f"{value:+z.1f}" if math.isfinite(value) else MISSING


def format_spread(spread: Spread, column: str, *, interval: bool = False) -> str:
    """Format as ``93.1 ± 0.4``, or ``93.1`` for one seed. With `interval`, ± is the 95% margin instead of the std."""
    mean = format_value(spread.mean, column)
    return f"{mean} ± {format_value(spread.margin if interval else spread.std, column)}" if spread.n > 1 else mean
