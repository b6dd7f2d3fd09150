"""Exports a trial as a self-contained directory: the model, its calibration and its model card."""

import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from petreid.analysis.loading import open_directories
from petreid.analysis.selection import best_trial
from petreid.analysis.trials import Trial, load_evaluations, read_trials
from petreid.config.recipe import Recipe
from petreid.config.settings import Settings
from petreid.errors import InputError, format_suggestion
from petreid.evaluation.calibration import Calibration
from petreid.evaluation.seen_photos import SeenPhotos
from petreid.export.model_card import build_model_card
from petreid.export.overlap import add_signatures
from petreid.formatting import format_data_name
from petreid.models.inference import Model, load_model
from petreid.models.introspection import inspect_encoder
from petreid.models.serialization import resolve_model_directory
from petreid.rendering.tables import Table, to_markdown
from petreid.store.cache import Cache
from petreid.store.file_io import write_bytes
from petreid.store.integrity import create_damage_error
from petreid.store.output_directory import MARKER_FILE, OutputDirectory
from petreid.store.trial_directory import RECORD_FILE, TrialDirectory
from petreid.training.trial_data import load_seen_photos

MODEL_CARD_FILE = "README.md"


def export_model(
    results: str | Path,
    out: str | Path,
    *,
    trial: str | None = None,
    int8: bool = False,
    cache: str | Path | None = None,
) -> list[Table]:
    """Export a trial's model to a directory that loads without the training data, a cache or a network.

    Args:
        results: The output directory of a sweep.
        out: A new or empty directory, or an earlier export of the same model. Nothing else is ever overwritten.
        trial: The id of the trial to export. By default, the one that `best_trial` selects on validation.
        int8: Whether to quantize the model, which is then faster on an x86 CPU. Its model card and calibration remain
            those of the trial.
        cache: The cache directory to use instead of the default one.

    Returns:
        The tables of the model card, which is also written to `README.md` in `out`.

    Raises:
        InputError: If the trial does not exist or has no weights, or if `out` contains other files or another model.

    Example:
        >>> model_card = petreid.export_model("runs", "model")
        >>> model = petreid.load_model("model")
    """
    selected_trial = best_trial(results) if trial is None else _find_trial(results, trial)
    directory, shared_cache = Path(out).expanduser().resolve(), Cache.from_directory(cache)
    bundle = Bundle.from_trial(selected_trial, shared_cache)
    if int8:
        bundle.model.quantize()
        bundle.model_card[0].notes.append("It is quantized to int8. The scores and thresholds are from before that.")
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        bundle.save_to_directory(directory)
    elif not (directory / MODEL_CARD_FILE).exists() or not (directory / "model.json").exists():
        raise InputError(f"{out} contains other files. Pass a new or empty directory as --out.")
    elif load_model(directory, cache=shared_cache).key == bundle.model.key:
        bundle.write_metadata(directory)
    else:
        raise InputError(f"{out} contains another model. Pass a new directory as --out, or delete that one.")
    return bundle.model_card


@dataclass(frozen=True)
class Bundle:
    """A model with the metadata that is exported with it."""

    model: Model
    calibration: Calibration = field(default_factory=Calibration)
    model_card: list[Table] = field(default_factory=list)
    """Empty unless the bundle comes from a trial, whose record it is built from."""
    seen_photos: SeenPhotos = field(default_factory=SeenPhotos)
    """Empty for a pretrained model, and for an export of version 0.1."""

    @classmethod
    def from_path(cls, path: str | Path, cache: Cache) -> Self:
        """Load an exported model, a trial's directory, or the best trial of a sweep's output directory."""
        if (Path(path).expanduser() / MARKER_FILE).exists():
            return cls.from_trial(best_trial(path), cache)
        model_directory = resolve_model_directory(path).resolve()
        record_path = model_directory.parent / RECORD_FILE
        if record_path.exists() and (model_directory.parents[2] / MARKER_FILE).exists():
            if (record := TrialDirectory(model_directory.parent).read_record()) is None:
                raise create_damage_error(record_path)
            evaluations = load_evaluations(OutputDirectory.open(model_directory.parents[2]), record)
            return cls.from_trial(_select_evaluation(evaluations), cache)
        calibration = Calibration.from_directory(model_directory)
        return cls(load_model(path, cache=cache), calibration, seen_photos=SeenPhotos.from_directory(model_directory))

    @classmethod
    def from_trial(cls, trial: Trial, cache: Cache) -> Self:
        """Load the model of a finished trial, and calibrate it on the trial's validation embeddings."""
        record, files = trial.record, trial.directory.get_trial(trial.record.trial)
        if record.status != "done":
            raise InputError(f"Trial {record.trial} has no finished model: its status is {record.status}.")
        if not record.model_kept:
            raise InputError(
                f"A hyperparameter search deleted the weights of trial {record.trial}. Train its settings again."
            )
        files.verify_files(record)
        model = load_model(trial.model, cache=cache)
        if model.cropper.key != model.recipe.framing:
            raise InputError(f"The detector has changed since trial {record.trial} ran. Run its study again.")
        split_table = trial.directory.read_split(record)
        val_rows = split_table[split_table["split"] == "val"]
        seen_photos = load_seen_photos(trial.model, record, split_table)
        seen_photos.raise_on_overlap(val_rows, "calibrate the model on these validation photos", roles=["training"])
        val_embeddings = files.read_arrays("embeddings", record)["val"]
        data_name = format_data_name(record.data.name, record.data.synthetic)
        calibration = Calibration.from_validation(val_rows, val_embeddings, data_name)
        model_card = build_model_card(record, split_table, calibration)
        return cls(model, calibration, model_card, add_signatures(seen_photos, split_table, cache))

    @classmethod
    def from_pretrained(cls, cache: Cache) -> Self:
        """Create a `zero_shot` model from the default backbone. It has no calibration, because it has no data."""
        settings = Settings(method="zero_shot", precision="fp32")
        backbone = inspect_encoder(settings.backbone, None, settings, cache)
        return cls(Model(Recipe(settings=settings, encoders={"backbone": backbone}, framing="none"), {}, cache))

    def save_to_directory(self, directory: Path) -> None:
        """Write the bundle to a new or empty `directory`, which becomes loadable only once all files are written."""
        if directory.exists():  # It may be a mount point or the working directory, so it cannot be replaced.
            self.write_metadata(directory)
            self.model.save(directory)
            self.write_metadata(directory)  # `Model.save` copies the trial's `SeenPhotos`, which has no signatures.
            return
        temporary_directory = directory.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            self.model.save(temporary_directory)
            self.write_metadata(temporary_directory)
            temporary_directory.replace(directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def write_metadata(self, directory: Path) -> None:
        """Write the metadata that is not empty to a directory of the same model."""
        if self.seen_photos.hashes:
            self.seen_photos.write_to_directory(directory)
        if self.calibration.impostors:
            self.calibration.write_to_directory(directory)
        if self.model_card:
            write_bytes(directory / MODEL_CARD_FILE, to_markdown(self.model_card).encode())


def _find_trial(output_directory: str | Path, trial_id: str) -> Trial:
    trials = read_trials(open_directories([output_directory]))
    if evaluations := [trial for trial in trials if trial.record.trial == trial_id]:
        return _select_evaluation(evaluations)
    suggestion = format_suggestion(trial_id, (trial.record.trial for trial in trials))
    raise InputError(f"{output_directory} has no trial '{trial_id}'.{suggestion}")


def _select_evaluation(evaluations: list[Trial]) -> Trial:
    """Return the latest of a trial's `evaluations` that can be exported, or else the latest."""
    return max(reversed(evaluations), key=lambda trial: trial.done and trial.record.model_kept)
