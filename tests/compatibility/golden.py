"""Access to the golden files that the released commit wrote for every method and loss.

The tests of this directory use only the public interface and the files on disk, so refactoring must not change them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from petreid import Study

GOLDEN = Path(__file__).parents[1] / "fixtures" / "format-1" / "all-methods"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
TRIAL_IDS = {name: case["trial"] for name, case in EXPECTED["cases"].items()}

# Between AVX2 and SSE4 kernels, losses differ by up to 1e-6 (relative) and embeddings by up to 1e-5 (absolute).
LOSS_TOLERANCE = 1e-4
EMBEDDING_TOLERANCE = 1e-3
# In these methods a bias precedes a batch norm, so its gradient is rounding noise, which Adam scales to full steps.
# That leaves the losses unchanged, but moves evaluation-mode embeddings by up to 1e-2 between instruction sets.
EMBEDDING_TOLERANCE_BY_METHOD = {"dual_stream": 5e-2, "resnet": 5e-2}


def read_json(path):
    return json.loads(path.read_text())


def read_record(output_directory, trial_id):
    return read_json(output_directory / "trials" / trial_id / "record.json")


def read_tensor_shapes(path):
    return {name: (tensor.dtype.name, tensor.shape) for name, tensor in load_file(path).items()}


def relocate_paths(text, root):
    """Replace the directory in which the golden files were written with `root`."""
    return text.replace(EXPECTED["root"], root.as_posix())


def relocate_settings(settings, root):
    return json.loads(relocate_paths(json.dumps(settings), root))


def copy_inputs(root):
    """Copy the photos, the pretrained encoders and the plug-ins to `root`."""
    for name in ("photos", "encoders"):
        shutil.copytree(GOLDEN / name, root / name)
    shutil.copy(GOLDEN / "plugins.py.txt", root / "plugins.py")


def copy_output_directory(name, destination, root):
    """Copy a golden output directory, and point its saved models at the encoders in `root`."""
    shutil.copytree(GOLDEN / name, destination)
    for path in destination.rglob("model.json"):
        path.write_text(relocate_paths(path.read_text(), root))
    return destination


def get_run_options(root):
    return {"data": root / "photos", "preset": "demo", "baselines": False, "ray": False, "threads": 1}


def run_study(root, output_directory):
    """Run the study that wrote the golden `runs` directory, on the inputs in `root`."""
    points = [relocate_settings(case["point"], root) for case in EXPECTED["cases"].values()]
    study = Study("methods", points, relocate_settings(EXPECTED["base"], root))
    return study.run(out=output_directory, **get_run_options(root))


def assert_matches_released_trial(output_directory, trial_id):
    """Compare a trial's curves, selected epoch, tensor names and embeddings with the released uninterrupted run's."""
    actual, expected = read_record(output_directory, trial_id), read_record(GOLDEN / "runs", trial_id)
    assert actual["status"] == "done", actual["error"]
    for field in ("recipe", "weights", "code", "scoring", "best_epoch", "before_unfreeze"):
        assert actual[field] == expected[field], field
    assert actual["settings"].items() >= expected["settings"].items()
    for actual_epoch, expected_epoch in zip(actual["epochs"], expected["epochs"], strict=True):
        assert actual_epoch["frozen"] == expected_epoch["frozen"]
        assert actual_epoch["lr"] == pytest.approx(expected_epoch["lr"])
        assert actual_epoch["losses"] == pytest.approx(expected_epoch["losses"], rel=LOSS_TOLERANCE)

    actual_trial, expected_trial = (
        directory / "trials" / trial_id for directory in (output_directory, GOLDEN / "runs")
    )
    weights = "model/weights.safetensors"
    assert read_tensor_shapes(actual_trial / weights) == read_tensor_shapes(expected_trial / weights)
    tolerance = EMBEDDING_TOLERANCE_BY_METHOD.get(expected["settings"]["method"], EMBEDDING_TOLERANCE)
    embeddings = load_file(actual_trial / "embeddings.safetensors")
    for split, expected_embeddings in load_file(expected_trial / "embeddings.safetensors").items():
        np.testing.assert_allclose(embeddings[split], expected_embeddings, atol=tolerance, err_msg=split)
