"""A source of photos and its options, as given to ``--data``."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from petreid.config.sections import Section, SplitSettings, format_validation_error
from petreid.errors import InputError, format_suggestion

if TYPE_CHECKING:
    import pandas as pd

SPLIT_OPTIONS = ("published", "test", "val", "queries", "gallery", "near_duplicates")
"""The `split.*` settings that a source can override."""

_TRAILING_OPTION_PATTERN = re.compile(r"(.+),\s*(\w+)\s*=([^,]*)", re.DOTALL)

type SourceLike = str | Path | pd.DataFrame | Source

type _Names = Annotated[
    tuple[str, ...] | None, BeforeValidator(lambda value: value.split("+") if isinstance(value, str) else value)
]
"""A sequence of names, or one string in which `+` separates them."""


class SourceOptions(Section):
    """The options of a source, other than `SPLIT_OPTIONS`."""

    name: str | None = Field(default=None, min_length=1)
    """The source's name in results. By default, the name of its directory or file."""
    species: str | None = Field(default=None, min_length=1)
    """The species of its animals. If the source has species labels, only this species is read."""
    use: Literal["all", "train", "test"] = "all"
    """`train` uses all its animals for training and validation, and `test` uses all of them for testing."""
    root: Path | None = None
    """The base directory of a table's relative paths."""
    level: int | None = Field(default=None, ge=1)
    """The depth of the animals' directories, not counting split directories such as `train` and `test`."""
    pattern: str | None = Field(default=None, min_length=1)
    """A template such as ``{identity}/{group}_*``, or a regular expression, that extracts labels from each path."""
    unknown: _Names = None
    """Names that mean that the animal is not identified."""
    known: _Names = None
    """Names that are animals, although they resemble a placeholder."""
    equal_names: Literal["same", "different"] | None = None
    """Whether equal names in different directories, datasets or splits are the same animal."""
    encoding: str | None = None
    """The text encoding of its tables. By default, it is detected."""
    path_column: _Names = None
    """The headers of the columns that form a photo's path. For every column option, `none` disables the field."""
    identity_column: _Names = None
    species_column: _Names = None
    source_column: _Names = None
    split_column: _Names = None
    group_column: _Names = None
    date_column: _Names = None
    box_column: _Names = None
    angle_column: _Names = None
    box_format: Literal["xywh", "xyxy", "cxcywh"] | None = None
    """The meaning of a box's four numbers: a corner and a size, two corners, or a center and a size."""
    box_units: Literal["pixels", "percent"] | None = None
    """The unit of box coordinates that are not fractions."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("must name a text encoding, such as cp1250 or gbk") from None
        return encoding


class Source:
    """A directory, table file or data frame of photos, with options. Without options, a plain path is enough.

    Args:
        location: A directory of photos, a CSV, TSV, xlsx or Parquet table, a COCO or Camtrap DP JSON file, or a pandas
            data frame.
        **options: The fields of `SourceOptions`, such as `species`, `use`, `pattern` and `identity_column`, and this
            source's values for the split settings in `SPLIT_OPTIONS`.

    Raises:
        InputError: If an option is unknown or has an invalid value.

    Example:
        The equivalent of ``--data cats,species=cat,queries=one``:

        >>> source = petreid.Source("cats", species="cat", queries="one")
    """

    def __init__(self, location: str | Path | pd.DataFrame, **options: Any) -> None:
        self.location: Path | pd.DataFrame = (
            Path(location).expanduser() if isinstance(location, str | os.PathLike) else location
        )
        self._raw_options = options
        valid_keys = [*SourceOptions.model_fields, *SPLIT_OPTIONS]
        for key in options:
            if key not in valid_keys:
                raise InputError(f"A source has no option '{key}'.{format_suggestion(key, valid_keys)}")
        self.options = _validate_options(
            SourceOptions, {key: value for key, value in options.items() if key not in SPLIT_OPTIONS}
        )
        self.resolve_split_settings(SplitSettings())  # Validate the split options before any photo is read.

    @classmethod
    def from_value(cls, value: SourceLike, **defaults: Any) -> Source:
        """Create a source from any value that ``--data`` or the Python API accepts.

        Args:
            value: A `Source`, a data frame, a path, or a string of the form ``PATH,option=value,...``. A string that
                names an existing path is never parsed for options.
            **defaults: The values of options that `value` does not set.

        Returns:
            A new source.

        Raises:
            InputError: If the path is empty, or an option is unknown or has an invalid value.

        Example:
            >>> petreid.Source.from_value("cats,use=test", species="cat").options.use
            'test'
        """
        if isinstance(value, Source):
            return cls(value.location, **defaults | value._raw_options)
        options: dict[str, str] = {}
        if isinstance(value, str):
            while not os.path.lexists(value) and (match := _TRAILING_OPTION_PATTERN.fullmatch(value)):
                value = match[1]
                options.setdefault(match[2], match[3].strip())
            if not value.strip():
                raise InputError("The path of the photos is empty. Specify a directory or a table.")
        return cls(value, **defaults | options)

    @property
    def name(self) -> str:
        """The `name` option, or else the name of the directory or file."""
        if not isinstance(self.location, Path):
            return self.options.name or "frame"
        path = self.location.resolve()
        return self.options.name or (path.stem if path.is_file() else path.name)

    def resolve_split_settings(self, defaults: SplitSettings) -> SplitSettings:
        """Apply this source's split options to a study's split settings.

        Args:
            defaults: The `split.*` settings that apply to every source.

        Returns:
            A copy of `defaults` with this source's overrides.

        Raises:
            InputError: If the combined settings are invalid.

        Example:
            >>> petreid.Source("cats", queries="one").resolve_split_settings(SplitSettings()).queries
            'one'
        """
        overrides = {key: value for key, value in self._raw_options.items() if key in SPLIT_OPTIONS}
        return _validate_options(SplitSettings, defaults.model_dump() | overrides)


def _validate_options[SectionT: Section](section_type: type[SectionT], values: dict[str, Any]) -> SectionT:
    try:
        return section_type.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        message = format_validation_error(details)
        if details["loc"]:
            message = f"The source option {details['loc'][0]} cannot be {details['input']!r}: it {message}."
        raise InputError(message) from None
