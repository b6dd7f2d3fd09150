"""Search spaces: a range or a list of choices for each setting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from petreid.config.registry import LOSSES
from petreid.config.sections import FlatSettings
from petreid.errors import InputError


@dataclass(frozen=True)
class Range:  # Its repr is hashed into the names of stored Optuna studies, so it must not change.
    """A numeric interval of a search space. The setting's type decides whether integers or floats are sampled.

    Args:
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        log: Whether to sample on a logarithmic scale.

    Raises:
        InputError: If a bound is not a finite number, or `low` is above `high` or is not positive on a logarithmic
            scale.

    Example:
        >>> space = {"train.lr": Range(1e-4, 1e-2, log=True), "batch.k": Range(2, 8)}
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(bound, Real) and math.isfinite(bound) for bound in (self.low, self.high)):
            raise InputError(f"Range needs finite numbers, got low={self.low!r} and high={self.high!r}.")
        if self.low > self.high:
            raise InputError(f"Range.low must be at most Range.high, got low={self.low} and high={self.high}.")
        if self.log and self.low <= 0:
            raise InputError(f"Range.low must be above 0 with log=True, got {self.low}.")


type Space = Mapping[str, Range | Sequence[Any]]


def has_integer_bounds(interval: Range) -> bool:
    return isinstance(interval.low, int) and isinstance(interval.high, int)


def cast_range(key: str, interval: Range, *, is_integer: bool) -> Range:
    """Return `interval` with bounds of the type of the setting `key`. If they have it, the repr does not change."""
    if has_integer_bounds(interval) == is_integer:
        return interval
    if is_integer and (interval.low % 1 or interval.high % 1):
        raise InputError(f"{key} is an integer setting, so its bounds must be whole numbers, got {interval}.")
    number_type = int if is_integer else float
    return Range(number_type(interval.low), number_type(interval.high), interval.log)


def select_family_space(space: Space, fixed: FlatSettings, base_loss: str) -> Space:
    """Return `space` without the keys in `fixed`, and without the settings of losses that the family never uses."""
    is_loss_searched = "loss" in space and "loss" not in fixed
    unused_losses = set() if is_loss_searched else set(LOSSES) - {fixed.get("loss", base_loss)}
    return {key: values for key, values in space.items() if key not in fixed and key.split(".")[0] not in unused_losses}


def list_boundary_points(space: Space, fixed: FlatSettings) -> list[FlatSettings]:
    """Return `fixed` with each choice and each bound of a range, one setting at a time."""
    points = [
        fixed | {key: value}
        for key, values in space.items()
        for value in ((values.low, values.high) if isinstance(values, Range) else values)
    ]
    return points or [dict(fixed)]
