"""The subprocess that runs ultralytics. Importing ultralytics patches Pillow and torch, so no other process does.

Each response is one line of JSON on standard output: first the model's class names, then the boxes and scores of each
image. Each request is one line of JSON with the image's size and the options of `predict`, followed by its RGB bytes.
"""

import json
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from petreid.store.file_io import write_atomically


@contextmanager
def configure_ultralytics() -> Iterator[Path]:
    """Disable telemetry, automatic installs and unrestricted unpickling. Enter this before importing ultralytics.

    It yields a temporary directory that replaces the user's ultralytics settings directory.
    """
    with tempfile.TemporaryDirectory(prefix="petreid-yolo-") as temporary_directory:
        os.environ.pop("ULTRALYTICS_API_KEY", None)
        os.environ.update(
            YOLO_OFFLINE="1",
            YOLO_AUTOINSTALL="false",
            YOLO_CONFIG_DIR=temporary_directory,
            YOLO_VERBOSE="false",
            ULTRALYTICS_SAFE_LOAD="1",
        )
        yield Path(temporary_directory)


def serve_requests(weights_path: Path) -> None:
    """Respond to requests until standard input is closed."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Anything that ultralytics prints would corrupt the responses.
    with configure_ultralytics() as temporary_directory:
        model = _load_model(weights_path, temporary_directory)
        print(json.dumps(list(model.names.items())), file=responses, flush=True)
        while header := sys.stdin.buffer.readline():
            width, height, options = json.loads(header)
            image = Image.frombytes("RGB", (width, height), sys.stdin.buffer.read(3 * width * height))
            boxes = model.predict(image, project=temporary_directory, **options)[0].boxes
            print(json.dumps([boxes.xyxyn.tolist(), boxes.conf.tolist()]), file=responses, flush=True)


def _load_model(weights_path: Path, temporary_directory: Path) -> Any:
    """If `weights_path` does not exist, first download the published weights of that name to it."""
    from ultralytics import YOLO
    from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES, attempt_download_asset

    if not weights_path.exists():
        if weights_path.name not in GITHUB_ASSETS_NAMES:
            raise FileNotFoundError("The file does not exist, and ultralytics publishes no weights of that name.")
        with write_atomically(weights_path) as temporary_path:
            shutil.copyfile(attempt_download_asset(temporary_directory / weights_path.name), temporary_path)
    if not zipfile.is_zipfile(weights_path):  # ultralytics would report an unsupported checkpoint type.
        raise ValueError("The file is empty, truncated or corrupted: it is not a PyTorch zip archive.")
    # ultralytics changes its behavior by the file's name and strips apostrophes from its path, so it gets a copy.
    return YOLO(shutil.copyfile(weights_path, temporary_directory / "weights.pt"))


if __name__ == "__main__":
    try:
        serve_requests(Path(sys.argv[1]))
    except Exception as error:  # The client shows the user only the last line of stderr.
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
