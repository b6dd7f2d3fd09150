"""The layout of an output directory, and access to the trials, studies and splits in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.store.file_io import read_versioned, write_bytes
from petreid.store.integrity import create_damage_error, is_damaged, report_damage, restore_marker
from petreid.store.records import StudyRecord, TrialRecord
from petreid.store.trial_directory import RECORD_FILE, TrialDirectory

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT = 1
MARKER_FILE = "petreid.json"

_REPLACED_FILES = [
    *(f"{name}.parquet" for name in ("results", "epochs", "audits", "crops/boxes")),
    *(f"audits/{name}.parquet" for name in ("corruptions", "background", "reranking")),
]
"""The fixed names that commands rewrite. A directory that already has one cannot become an output directory."""


class _Marker(BaseModel):
    format: int = FORMAT


@dataclass(frozen=True)
class OutputDirectory:
    """The directory passed as ``--out``. Construct it with `open` or `create`, which check its format version."""

    path: Path

    @classmethod
    def open(cls, path: str | Path) -> Self:
        directory = Path(path).expanduser().resolve()
        marker = directory / MARKER_FILE
        if is_damaged(marker, required=True) and _has_trials(directory):
            restore_marker(marker, _Marker().model_dump_json())
        if not marker.is_file():
            raise InputError(f"{path} holds no petreid results. Pass the directory that a sweep used as --out.")
        read_versioned(_Marker, marker, FORMAT)
        return cls(directory)

    @classmethod
    def create(cls, path: str | Path) -> Self:
        """Open the output directory at `path`, and initialize it first if necessary."""
        marker = Path(path).expanduser() / MARKER_FILE
        if not marker.exists() and not _has_trials(marker.parent):
            if names := [name for name in _REPLACED_FILES if (marker.parent / name).exists()]:
                raise InputError(
                    f"--out {path} contains {names[0]}, which petreid would overwrite. "
                    "Move it, or choose another --out."
                )
            write_bytes(marker, _Marker().model_dump_json().encode())
        return cls.open(path)

    @property
    def results_path(self) -> Path:
        return self.path / "results.parquet"

    def get_split_path(self, name: str) -> Path:
        return self.path / f"splits/{name}.parquet"

    def read_split(self, record: TrialRecord) -> "DataFrame":
        """Read the table of the photos that a trial was trained and scored on."""
        import pandas as pd  # Slow to import, and most commands that open this directory never need it.

        if is_damaged(path := self.get_split_path(record.data.split), required=True):
            raise create_damage_error(path)
        return pd.read_parquet(path)

    def list_split_paths(self) -> list[Path]:
        """Return the intact split files, and report the others."""
        paths = sorted(self.path.glob("splits/*.parquet"))
        for path in filter(is_damaged, paths):
            report_damage(path)
        return [path for path in paths if not is_damaged(path)]

    def get_trial(self, trial_id: str) -> TrialDirectory:
        return TrialDirectory(self.path / f"trials/{trial_id}")

    def find_damaged_files(self, record: TrialRecord) -> list[Path]:
        """Return the damaged files of an evaluation, including its split. A missing file is not damaged."""
        paths = self.get_trial(record.trial).find_damaged_files(record)
        return [*paths, split_path] if is_damaged(split_path := self.get_split_path(record.data.split)) else paths

    def iter_records(self) -> Iterator[TrialRecord]:
        """Yield the intact trial records, and report the others."""
        return filter(None, (TrialDirectory(path).read_record() for path in sorted(self.path.glob("trials/*"))))

    def read_records(self) -> list[TrialRecord]:
        return list(self.iter_records())

    def read_studies(self) -> list[StudyRecord]:
        """Return the intact study records, from the least to the most recently run, and report the others."""
        studies = filter(None, map(_read_study, self.path.glob("studies/*.json")))
        return sorted(studies, key=lambda study: study.updated)

    def add_study(self, study: StudyRecord) -> StudyRecord:
        """Record a run of a study, and return its record merged with the trial ids of its previous runs."""
        path = self.path / "studies" / f"{compute_hash(study.name, study.cohort, study.base)[:16]}.json"
        with FileLock(self.path / "studies.lock"):
            previous_trials = previous.trials if path.exists() and (previous := _read_study(path)) else []
            merged = study.model_copy(update={"trials": list(dict.fromkeys([*previous_trials, *study.trials]))})
            write_bytes(path, merged.model_dump_json(indent=1).encode())
        return merged


def _has_trials(path: Path) -> bool:
    """Return whether petreid wrote trials to `path`, which shows an output directory without an intact marker."""
    return any(path.glob(f"trials/{'[0-9a-f]' * 12}/{RECORD_FILE}")) and any(path.glob("splits/*.parquet"))


def _read_study(path: Path) -> StudyRecord | None:
    try:
        return StudyRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        report_damage(path, "The trials of its study are listed as other trials until that study runs again.")
        return None
