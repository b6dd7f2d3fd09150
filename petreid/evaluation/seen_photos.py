"""The record of the animals that a model was trained and validated on, as hashes of their photos' content."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import BaseModel

from petreid.data.schema import BOX_COLUMNS
from petreid.errors import InputError
from petreid.formatting import format_count, format_list
from petreid.hashing import compute_hash
from petreid.store.file_io import read_versioned, write_bytes
from petreid.store.integrity import is_damaged, report_damage

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from pandas import DataFrame

SEEN_PHOTOS_FILE = "seen_photos.json"
FORMAT = 1

_HASH_LENGTH = 16

type Role = Literal["training", "validation"]
_ROLES: tuple[Role, ...] = ("training", "validation")


class SeenPhotos(BaseModel, frozen=True):
    """One salted hash per photo and box. The hashes are sorted, so they reveal no path or grouping by animal."""

    format: int = FORMAT
    salt: str = ""
    hashes: dict[Role, list[str]] = {}
    name_hashes: list[str] = []
    """The salted hashes of the animals' names. `export.overlap` adds and compares these and the next."""
    perceptual_hashes: list[str] = []

    @classmethod
    def from_rows(cls, training_rows: DataFrame, val_rows: DataFrame, salt: str) -> Self:
        """Hash the rows of a split table. A photo that also shows a validation animal counts as validation."""
        training, validation = (set(_hash_rows(rows, salt)) for rows in (training_rows, val_rows))
        return cls(salt=salt, hashes={"training": sorted(training - validation), "validation": sorted(validation)})

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the record in a model's `directory`, or return an empty one if it has no intact one."""
        if is_damaged(path := directory / SEEN_PHOTOS_FILE):
            report_damage(path, "The model's training animals are not recognized until it is exported again.")
            return cls()
        return read_versioned(cls, path, FORMAT) if path.exists() else cls()

    def write_to_directory(self, directory: Path) -> None:
        write_bytes(directory / SEEN_PHOTOS_FILE, self.model_dump_json().encode())

    def find_seen_rows(self, rows: DataFrame, roles: Collection[Role] = _ROLES) -> NDArray[np.bool_]:
        """Return the mask of the `rows` whose photo was used in one of `roles`."""
        seen_hashes = {photo_hash for role in roles for photo_hash in self.hashes.get(role, ())}
        if not seen_hashes:
            return np.zeros(len(rows), bool)
        return np.array([photo_hash in seen_hashes for photo_hash in _hash_rows(rows, self.salt)], bool)

    def describe_overlap(self, rows: DataFrame, roles: Collection[Role] = _ROLES) -> str | None:
        """Return a sentence on the photos and animals among `rows` that were used in one of `roles`, if any."""
        seen_rows = rows[self.find_seen_rows(rows, roles)]
        return None if seen_rows.empty else f"The model's {' or '.join(roles)} used {describe_rows(seen_rows)}."

    def raise_on_overlap(self, rows: DataFrame, action: str, roles: Collection[Role] = _ROLES) -> None:
        """Raise `InputError` if any of `rows` was used in one of `roles`. `action` is what they are for."""
        if overlap := self.describe_overlap(rows, roles):
            raise InputError(f"Cannot {action}. {overlap} Remove those animals from them.")


def describe_rows(rows: DataFrame) -> str:
    """Return a phrase such as "3 of these photos, of 1 animal (Rex)"."""
    identities = sorted(rows["identity"].dropna().unique()) if "identity" in rows else []
    animals = f", of {format_count(len(identities), 'animal')} ({format_list(identities, 3)})" if identities else ""
    return f"{rows['digest'].nunique():,} of these photos{animals}"


def _hash_rows(rows: DataFrame, salt: str) -> list[str]:
    boxes = rows[BOX_COLUMNS].astype(float).fillna(-1).to_numpy().tolist()
    pairs = zip(rows["digest"].tolist(), boxes, strict=True)
    return [compute_hash(salt, digest, box)[:_HASH_LENGTH] for digest, box in pairs]
