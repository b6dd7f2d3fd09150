"""File I/O: atomic writes, versioned JSON files and TOML settings files."""

import json
import os
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from petreid.config.overrides import flatten_settings
from petreid.config.sections import FlatSettings
from petreid.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block exits without an exception.

    If `durable`, the file is synced to disk before the rename. Caches can be rebuilt, so they skip the sync.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temp_path
        if durable:
            with temp_path.open("rb+") as file:
                os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    with write_atomically(path, durable=durable) as temp_path:
        temp_path.write_bytes(content)


def write_parquet(path: Path, frame: "DataFrame") -> None:
    with write_atomically(path) as temp_path:
        frame.to_parquet(temp_path, index=False, write_page_checksum=True)


def read_versioned[Content: BaseModel](model_class: type[Content], path: Path, max_format: int) -> Content:
    """Parse a JSON file as `model_class`, and reject it if its `format` field exceeds `max_format`."""
    try:
        values = json.loads(path.read_bytes())
        if (version := values["format"]) <= max_format:
            return model_class.model_validate(values)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it from a backup.") from None
    raise InputError(f"{path} has format {version}, and this petreid reads up to {max_format}. Upgrade petreid.")


def read_settings(path: Path) -> FlatSettings:
    """Read a TOML file of settings, with dotted keys or tables."""
    try:
        return flatten_settings(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None


def write_settings(path: Path, settings: FlatSettings) -> None:
    """Write `settings` as TOML, one dotted key per line."""
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()]
    write_bytes(path, "".join(lines).encode())
