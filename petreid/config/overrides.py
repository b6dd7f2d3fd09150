"""Conversion between `Settings` and the flat mappings with dotted keys in which users override them."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from petreid.config.sections import FlatSettings, format_validation_error
from petreid.config.settings import Settings
from petreid.errors import InputError, format_suggestion


def flatten_settings(nested: Mapping[str, Any], prefix: str = "") -> FlatSettings:
    flat: FlatSettings = {}
    for name, value in nested.items():
        flat |= flatten_settings(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def to_dotted(settings: Settings) -> FlatSettings:
    return flatten_settings(settings.model_dump(mode="json"))


DEFAULTS = to_dotted(Settings())


def from_dotted(values: Mapping[str, Any]) -> Settings:
    """Validate `values`, which may be unparsed strings, and fill in the defaults."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in DEFAULTS and not key.startswith("own."):
            suffix_matches = [known_key for known_key in DEFAULTS if known_key.endswith(f".{key}")]
            raise InputError(f"There is no setting '{key}'.{format_suggestion(key, suffix_matches or DEFAULTS)}")
        section, _, name = key.partition(".")
        if name:
            nested.setdefault(section, {})[name] = value
        else:
            nested[key] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        raise InputError(_format_first_error(error, values)) from None


def parse_assignments(assignments: Iterable[str] | None) -> dict[str, str]:
    """Parse the ``KEY=VALUE`` arguments of ``--set`` and ``--vary``."""
    values: dict[str, str] = {}
    for assignment in assignments or ():
        key, separator, value = (token.strip() for token in assignment.partition("="))
        if not (key and separator and value):
            raise InputError(f"'{assignment}' should be KEY=VALUE, such as dve.weight=0.2.")
        if values.setdefault(key, value) != value:
            raise InputError(f"{key} is given twice, as {values[key]} and as {value}. Remove one of them.")
    return values


def drop_replicate_keys(settings: FlatSettings) -> FlatSettings:
    """Return `settings` without the seed and the fold, in which the replicates of one configuration differ."""
    return {key: value for key, value in settings.items() if key not in ("seed", "split.fold")}


def _format_first_error(error: ValidationError, values: Mapping[str, Any]) -> str:
    """Describe the first invalid setting. A union type has one error per member, and these are joined."""
    messages_by_key: dict[str, list[str]] = {}
    for details in error.errors():
        location = ".".join(map(str, details["loc"]))
        key = next((key for key in values if f"{location}.".startswith(f"{key}.")), location)
        messages_by_key.setdefault(key, []).append(format_validation_error(details))
    key, messages = next(iter(messages_by_key.items()))
    return f"{key} cannot be {values[key]!r}: it {', or '.join(messages)}." if key in values else messages[0]
