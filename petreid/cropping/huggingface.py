"""The DETR detector and the SAM segmenter, which transformers loads on first use."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from petreid.config.sections import DetectorSettings
from petreid.cropping.detector import Box, Detection, resolve_class_ids
from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.store.cache import Cache
from petreid.store.weights import MissingHubFileError, compute_file_sha256, fetch_hub_file, get_hub_revision

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
IMAGE_PROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
"""transformers saves an image processor as the first, and a processor that wraps one, such as SAM's, as the second."""
MASK_SIZE = 256
"""A silhouette is a square mask of this size, SAM's native resolution, that covers the whole photo."""


class HuggingFaceModel:
    """A transformers model and its processor, from a local directory or from the Hugging Face Hub."""

    def __init__(self, setting_key: str, name: str, cache: Cache, revisions: Mapping[str, str]) -> None:
        """`setting_key` is for errors. `revisions` pins repositories to commits, and others use their main branch."""
        self._setting_key, self._name, self._cache = setting_key, name, cache
        self._pinned_revision = revisions.get(name)
        self._model_and_processor: tuple[Any, Any] | None = None

    @property
    def _directory(self) -> Path:
        return Path(self._name).expanduser()

    @cached_property
    def files(self) -> list[Path]:
        """The paths of the model config, the processor config and the weights. Missing Hub files are downloaded."""
        return self._list_local_files(self._directory) if self._directory.is_dir() else self._fetch_hub_files()

    @property
    def revisions(self) -> dict[str, str]:
        """The commit in use, by repository name. Empty for a local directory."""
        return {} if self._directory.is_dir() else {self._name: get_hub_revision(self.files[0])}

    @cached_property
    def key(self) -> str:
        """The hash of the content of `files`."""
        return compute_hash([compute_file_sha256(path, self._cache) for path in self.files])

    def load_model(self, model_class: str, processor_class: str) -> tuple[Any, Any]:
        """Return the model, on the GPU if there is one, and its processor. The arguments name transformers classes."""
        if self._model_and_processor is None:
            import torch
            import transformers

            transformers.logging.disable_progress_bar()
            transformers.logging.set_verbosity_error()
            directory = self.files[0].parent
            try:
                model, loading_info = getattr(transformers, model_class).from_pretrained(
                    directory, use_safetensors=True, trust_remote_code=False, output_loading_info=True
                )
            except (ValueError, OSError, RuntimeError) as error:
                reason = str(error).splitlines()[0]
                raise InputError(
                    f"{self._setting_key}: {self._name} cannot be loaded as {model_class}. {reason}"
                ) from None
            if loading_info["missing_keys"]:
                raise InputError(f"{self._setting_key}: {self._name} lacks some weights that {model_class} requires.")
            processor = getattr(transformers, processor_class).from_pretrained(directory, trust_remote_code=False)
            device = "cuda" if torch.cuda.is_available() else "cpu"
            self._model_and_processor = model.to(device, torch.float32).eval().requires_grad_(False), processor
        return self._model_and_processor

    def release_model(self) -> None:
        if self._model_and_processor:
            import torch

            self._model_and_processor = None
            torch.cuda.empty_cache()

    def _list_local_files(self, directory: Path) -> list[Path]:
        processor_file = IMAGE_PROCESSOR_FILE if (directory / IMAGE_PROCESSOR_FILE).is_file() else PROCESSOR_FILE
        paths = [directory / name for name in (CONFIG_FILE, processor_file, WEIGHTS_FILE)]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise InputError(f"{self._setting_key}: the directory {self._name} has no {missing[0]}.")
        return paths

    def _fetch_hub_files(self) -> list[Path]:
        """Fetch all files from one commit."""
        if self._name.count("/") != 1 or self._name.startswith(("/", ".", "~")):
            raise InputError(
                f"{self._setting_key}: '{self._name}' is neither a directory nor a Hugging Face repository name "
                "such as 'owner/model'."
            )
        config_path = fetch_hub_file(self._name, CONFIG_FILE, self._pinned_revision)
        revision = get_hub_revision(config_path)
        try:
            processor_path = fetch_hub_file(self._name, IMAGE_PROCESSOR_FILE, revision)
        except MissingHubFileError:
            processor_path = fetch_hub_file(self._name, PROCESSOR_FILE, revision)
        return [config_path, processor_path, fetch_hub_file(self._name, WEIGHTS_FILE, revision)]


class Detr(HuggingFaceModel):
    """DETR, or any other object detection model of transformers."""

    def __init__(self, settings: DetectorSettings, cache: Cache, revisions: Mapping[str, str]) -> None:
        super().__init__("detector.model", settings.model, cache, revisions)
        self._settings = settings

    def detect_boxes(self, image: Image.Image) -> list[Detection]:
        model, processor = self.load_model("AutoModelForObjectDetection", "AutoImageProcessor")
        class_ids = resolve_class_ids(self._settings, model.config.id2label)
        output = model(**processor(images=image, return_tensors="pt").to(model.device))
        (result,) = processor.post_process_object_detection(output, threshold=self._settings.confidence)
        boxes, scores, labels = (result[name].tolist() for name in ("boxes", "scores", "labels"))
        return [
            Detection(Box(*box), score)
            for box, score, label in zip(boxes, scores, labels, strict=True)
            if label in class_ids
        ]


class Sam(HuggingFaceModel):
    """Segment Anything, prompted with a box."""

    def __init__(self, name: str, cache: Cache, revisions: Mapping[str, str]) -> None:
        super().__init__("detector.segmenter", name, cache, revisions)

    def segment_silhouette(self, image: Image.Image, box: Box) -> NDArray[np.bool_]:
        """Return the (`MASK_SIZE`, `MASK_SIZE`) mask of the object in `box`."""
        model, processor = self.load_model("SamModel", "SamProcessor")
        pixel_box = list(map(float, box.to_pixels(image.size)))
        inputs = processor(images=image, input_boxes=[[pixel_box]], return_tensors="pt")
        pixels, boxes = (inputs[name].float().to(model.device) for name in ("pixel_values", "input_boxes"))
        logits = model(pixel_values=pixels, input_boxes=boxes, multimask_output=False).pred_masks.cpu()
        (masks,) = processor.post_process_masks(logits, [(MASK_SIZE, MASK_SIZE)], inputs["reshaped_input_sizes"])
        return np.asarray(masks[0, 0])
