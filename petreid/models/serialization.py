"""A model on disk: `model.json` with its recipe, `weights.safetensors`, and any copy of its detector."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel, field_validator
from torch import Tensor

from petreid.config.recipe import Recipe
from petreid.config.sections import DetectorSettings
from petreid.cropping.cropper import Cropper
from petreid.cropping.huggingface import Detr
from petreid.cropping.yolo import Yolo
from petreid.errors import InputError
from petreid.formatting import format_count, format_list
from petreid.store.file_io import read_versioned, write_atomically, write_bytes
from petreid.store.trial_directory import TrialDirectory

FORMAT = 1
YOLO_FILE, DETECTOR_DIRECTORY, SEGMENTER_DIRECTORY = "detector.pt", "detector", "segmenter"


class ModelDescription(BaseModel):
    """The contents of `model.json`."""

    format: int = FORMAT
    recipe: Recipe
    stored_encoders: list[str] | None = None
    """The encoders whose tensors are in the weights file. Models stored by version 0.1 do not list them."""

    @field_validator("recipe", mode="before")
    @classmethod
    def _keep_original_decoding(cls, recipe: object) -> object:
        """A file without `color_profiles` is from a version that ignored them."""
        return {"color_profiles": False} | recipe if isinstance(recipe, dict) else recipe


def raise_on_key_mismatch(missing: Collection[str], unexpected: Collection[str], origin: object) -> None:
    """Raise `InputError` if a file, named by `origin`, has missing or unexpected tensors."""
    problems = [
        f"{format_count(len(keys), f'{kind} tensor')} ({format_list(sorted(keys), 3)})"
        for kind, keys in (("missing", missing), ("unexpected", unexpected))
        if keys
    ]
    if problems:
        raise InputError(f"The weights in {origin} do not fit the model: {' and '.join(problems)}.")


def validate_state_dict(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], origin: object) -> None:
    """Raise `InputError` unless `actual` has exactly the keys and shapes of `expected`."""
    raise_on_key_mismatch(expected.keys() - actual.keys(), actual.keys() - expected.keys(), origin)
    for key, tensor in actual.items():
        if tensor.shape != expected[key].shape:
            raise InputError(
                f"The weights in {origin} do not fit the model: "
                f"{key} has shape {tuple(tensor.shape)}, expected {tuple(expected[key].shape)}."
            )


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors would make the file readable by its owner only.
        safetensors.torch.save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, temporary_path, metadata
        )
        temporary_path.chmod(default_mode)


def extract_submodule_state(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def save_model(directory: Path, recipe: Recipe, weights: Mapping[str, Tensor]) -> None:
    """Write `weights.safetensors` and `model.json` to `directory`.

    `weights` has the embedder's tensors and, under `NAME.network.`, those of each encoder that is stored.
    """
    write_tensors(directory / "weights.safetensors", weights)
    description = ModelDescription(recipe=recipe, stored_encoders=_list_encoders(recipe, weights))
    write_bytes(directory / "model.json", description.model_dump_json(indent=1).encode())


def _list_encoders(recipe: Recipe, weights: Mapping[str, Tensor]) -> list[str]:
    return [name for name in recipe.encoders if extract_submodule_state(weights, f"{name}.network.")]


def list_required_encoders(directory: Path, description: ModelDescription, weights: Mapping[str, Tensor]) -> list[str]:
    """Return the encoders that must be loaded from `weights`, because pretrained ones would give another model."""
    if description.stored_encoders is not None:
        return description.stored_encoders
    recipe = description.recipe
    if set(present := _list_encoders(recipe, weights)) - {"backbone"}:  # Only an export stores frozen encoders.
        return list(recipe.encoders)
    record = TrialDirectory(directory.parent).read_record()
    cannot_be_frozen = not recipe.frozen_epochs or recipe.settings.train.select == "last"
    fine_tuned = recipe.unfreezes and (cannot_be_frozen or (record and record.before_unfreeze is False))
    return ["backbone"] if fine_tuned else present


def read_weights(directory: Path) -> dict[str, Tensor]:
    path = directory / "weights.safetensors"
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def resolve_model_directory(path: str | Path) -> Path:
    """Return the model's directory, given that directory or the trial or gallery that holds it."""
    directory = Path(path).expanduser()
    return directory / "model" if (directory / "model").is_dir() else directory


def read_description(directory: Path) -> ModelDescription:
    path = directory / "model.json"
    if not path.is_file():
        raise InputError(f"{directory} is not a petreid model: it has no model.json.")
    return read_versioned(ModelDescription, path, FORMAT)


def copy_detector_files(cropper: Cropper, directory: Path) -> None:
    """Copy the detector and segmenter files that `cropper` uses into a model's directory."""
    if cropper.key == "none":  # Computing the key also downloads any missing file.
        return
    detector, files = cropper.detections.detector, {}
    if isinstance(detector, Yolo):
        files[directory / YOLO_FILE] = detector.weights
    elif isinstance(detector, Detr):
        files = {directory / DETECTOR_DIRECTORY / file.name: file for file in detector.files}
    if cropper.uses_silhouette:
        files |= {directory / SEGMENTER_DIRECTORY / file.name: file for file in cropper.detections.sam.files}
    for destination, original in files.items():
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(original, temporary_path)


def resolve_detector_files(settings: DetectorSettings, directory: Path) -> DetectorSettings:
    """Return `settings` with the model directory's copies instead of the original detector and segmenter."""
    copies = [("model", YOLO_FILE), ("model", DETECTOR_DIRECTORY), ("segmenter", SEGMENTER_DIRECTORY)]
    return settings.model_copy(
        update={key: str(directory / name) for key, name in copies if (directory / name).exists()}
    )
