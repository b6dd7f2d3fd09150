"""The YOLO detector: a client of `yolo_process`, the subprocess that runs ultralytics."""

import json
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from PIL import Image

from petreid.config.sections import DetectorSettings
from petreid.cropping.detector import Box, Detection, resolve_class_ids
from petreid.errors import InputError
from petreid.store.cache import Cache
from petreid.store.weights import compute_file_sha256


class Yolo:
    """A `Detector` for an ultralytics `.pt` file."""

    def __init__(self, settings: DetectorSettings, cache: Cache) -> None:
        self._settings, self._cache = settings, cache
        self._client: _YoloClient | None = None

    @cached_property
    def weights(self) -> Path:
        """The user's file or, for weights that ultralytics publishes, their path in the cache."""
        path = Path(self._settings.model).expanduser()
        if path.is_file():
            return path
        if path.name != self._settings.model:
            raise InputError(f"detector.model: the file {path} does not exist.")
        return self._cache.get_path("yolo", path.name)

    @cached_property
    def key(self) -> str:
        if not self.weights.exists():
            self._ensure_client()  # The subprocess downloads the weights as it starts.
        return compute_file_sha256(self.weights, self._cache)

    def detect_boxes(self, image: Image.Image) -> list[Detection]:
        client = self._ensure_client()
        options = {"classes": resolve_class_ids(self._settings, client.class_names), "conf": self._settings.confidence}
        boxes, scores = client.send_request(json.dumps([*image.size, options]).encode() + b"\n" + image.tobytes())
        return [Detection(Box(*box), score) for box, score in zip(boxes, scores, strict=True)]

    def release_model(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def _ensure_client(self) -> "_YoloClient":
        self._client = self._client or _YoloClient(self._settings.model, self.weights)
        return self._client


class _YoloClient:
    """Starts `yolo_process`, which exits when its standard input is closed, and so never outlives this process."""

    def __init__(self, model_name: str, weights_path: Path) -> None:
        if not find_spec("ultralytics"):
            raise InputError(f"detector.model={model_name} needs ultralytics: install petreid[yolo] from its checkout.")
        self._model_name = model_name
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "petreid.cropping.yolo_process", weights_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
        )
        self.close = weakref.finalize(self, _stop_process, self._process, self._stderr_file)
        self.class_names: dict[int, str] = dict(self.send_request(b""))

    def send_request(self, request: bytes) -> Any:
        """Return the next response. If the subprocess has exited, raise `InputError` with its last line of stderr."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        if response := self._process.stdout.readline():
            return json.loads(response)
        self._process.wait()
        self._stderr_file.seek(0)
        reason = self._stderr_file.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"detector.model: ultralytics could not run {self._model_name}. {reason}")


def _stop_process(process: "subprocess.Popen[bytes]", stderr_file: IO[bytes]) -> None:
    process.communicate()
    stderr_file.close()
