"""The files of one trial: its record, its model, and the arrays of one evaluation per test set.

The arrays of the latest evaluation are in the trial's directory, and those of each earlier one in
`evaluations/SCORING/`. They are looked up in that subdirectory first, so a crash while they move loses nothing.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from filelock import BaseFileLock, FileLock
from numpy.typing import NDArray
from pydantic import ValidationError

from petreid.store.cleanup import remove_paths
from petreid.store.file_io import write_bytes
from petreid.store.integrity import compute_stamp, create_damage_error, is_damaged, report_damage
from petreid.store.records import Evaluation, TrialRecord

RECORD_FILE = "record.json"
ARRAY_NAMES = ("embeddings", "scores")
MODEL_FILES = ("model.json", "weights.safetensors")

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class TrialDirectory:
    """The directory of one trial. Hold the lock from `get_lock` to call a method that writes."""

    path: Path

    @property
    def model_path(self) -> Path:
        return self.path / "model"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    def get_lock(self) -> BaseFileLock:
        """Return the lock that the writer of this trial must hold. It is released even if that process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / "lock")

    def read_record(self) -> TrialRecord | None:
        """Return the record, or None if it is missing or damaged."""
        path = self.path / RECORD_FILE
        try:
            return TrialRecord.model_validate_json(path.read_bytes())
        except ValidationError:
            report_damage(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        return None

    def write_record(self, record: TrialRecord) -> None:
        write_bytes(self.path / RECORD_FILE, record.model_dump_json(indent=1).encode())

    def get_arrays_path(self, name: str, record: TrialRecord | None = None) -> Path:
        """Return the path of an array file of the evaluation `record`, by default of the latest one."""
        return Path(self._locate_arrays(name, record))

    def read_arrays(self, name: str, record: TrialRecord | None = None) -> Arrays:
        """Read `embeddings` (the arrays `val`, `query` and `gallery`, in the split table's row order) or `scores`."""
        path = self.get_arrays_path(name, record)
        try:
            return safetensors.numpy.load_file(path)
        except safetensors.SafetensorError:
            raise create_damage_error(path) from None

    def write_arrays(self, name: str, arrays: Arrays, record: TrialRecord | None = None) -> None:
        """Write an array file, and add its stamp to `record`."""
        path = self.get_arrays_path(name, record)
        write_bytes(path, safetensors.numpy.save({key: array.copy(order="C") for key, array in arrays.items()}))
        if record is not None:
            record.stamps[f"{record.scoring}/{name}"] = compute_stamp(path)

    def stamp_model(self, record: TrialRecord) -> None:
        record.stamps.update({name: compute_stamp(self.model_path / name) for name in MODEL_FILES})

    def find_damaged_files(self, record: TrialRecord, *, required: bool = False) -> list[Path]:
        """Return the damaged model and array files of an evaluation, and with `required` the missing ones too."""
        paths = self._list_files(record).items()
        return [Path(path) for key, path in paths if is_damaged(path, record.stamps.get(key), required=required)]

    def verify_files(self, record: TrialRecord) -> None:
        """Raise `InputError` if the embeddings are missing, or a file, read in full, does not have its checksum."""
        for key, location in self._list_files(record).items():
            path, stamp = Path(location), record.stamps.get(key)
            if is_damaged(path, stamp, required=path.stem == "embeddings") or (
                stamp and path.exists() and compute_stamp(path).crc32 != stamp.crc32
            ):
                raise create_damage_error(path)

    def has_intact_model(self, record: TrialRecord) -> bool:
        paths = {name: self.model_path / name for name in MODEL_FILES}
        return not any(is_damaged(path, record.stamps.get(name), required=True) for name, path in paths.items())

    def activate_evaluation(self, planned: TrialRecord, scoring: str) -> TrialRecord:
        """Make the evaluation with the key `scoring` the latest, keep any other, and return the updated record.

        The record is `done` only if that evaluation is stored and its files are intact. It gets the `data` and
        `settings` of `planned`, since the photos may have moved.
        """
        stored = self.read_record()
        record = (stored or planned).model_copy(deep=True)
        if record.status == "done" and record.scoring is not None and record.scoring != scoring:
            self._move_arrays(self.path, self.path / "evaluations" / record.scoring)
            record.earlier_evaluations[record.scoring] = Evaluation(data=record.data, metrics=record.metrics)
            record.status, record.metrics = "unfinished", {}
        if scoring in record.earlier_evaluations and record.earlier_evaluations[scoring].model_kept:
            record.metrics = record.earlier_evaluations.pop(scoring).metrics
            record.status, record.error, record.scoring = "done", None, scoring
        record.data, record.settings = planned.data, planned.settings
        if record.status == "done" and self.find_damaged_files(record, required=True):
            record.status, record.metrics = "unfinished", {}
        if record != stored:
            self.write_record(record)
        if record.status == "done":
            self._move_arrays(self.path / "evaluations" / scoring, self.path)
            self._remove_archived_arrays(scoring)
        return record

    def write_evaluation(self, record: TrialRecord, scoring: str, arrays: Mapping[str, Arrays]) -> None:
        """Write `arrays`, by file name, as the latest evaluation of `record`. It replaces any with the same key."""
        record.scoring = scoring
        record.earlier_evaluations.pop(scoring, None)
        self._remove_archived_arrays(scoring)
        for name in ARRAY_NAMES:
            self.write_arrays(name, arrays[name], record)

    def _list_files(self, record: TrialRecord) -> dict[str, str]:
        """Return the files of an evaluation, by their key in `record.stamps`. `Path` objects would slow loading."""
        paths = {f"{record.scoring}/{name}": self._locate_arrays(name, record) for name in ARRAY_NAMES}
        return paths | {name: f"{self.path}/model/{name}" for name in MODEL_FILES if record.model_kept}

    def _locate_arrays(self, name: str, record: TrialRecord | None) -> str:
        if record is not None:
            archived = f"{self.path}/evaluations/{record.scoring}/{name}.safetensors"
            if record.scoring in record.earlier_evaluations or os.access(archived, os.F_OK):
                return archived
        return f"{self.path}/{name}.safetensors"

    def _remove_archived_arrays(self, scoring: str) -> None:
        """Delete the array files in `evaluations/SCORING`, and the directory unless it contains a user's files."""
        remove_paths((self.path / f"evaluations/{scoring}/{name}.safetensors" for name in ARRAY_NAMES), self.path)

    def _move_arrays(self, source: Path, destination: Path) -> None:
        for name in ARRAY_NAMES:
            if (path := source / f"{name}.safetensors").exists():
                destination.mkdir(parents=True, exist_ok=True)
                path.replace(destination / path.name)
