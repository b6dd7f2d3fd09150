"""Hugging Face downloads, with the real client against a hub on loopback whose main branch can move."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers

from petreid import InputError, load_model
from petreid.config.sections import DetectorSettings
from petreid.config.settings import Settings
from petreid.cropping.cropper import Cropper
from petreid.models.introspection import inspect_encoder
from petreid.store.cache import Cache
from petreid.store.weights import fetch_first_hub_file, fetch_hub_file, parse_hub_name
from tests import harness
from tests.cropping.small_sam import save_small_sam

FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40
BACKBONE, SEGMENTER = "timm/test_vit.r160_in1k", "example/sam"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, _, location = self.path.lstrip("/").partition("/resolve/")
        revision, _, name = location.partition("/")
        commit = self.server.main if revision == "main" else revision
        content = self.server.files.get((repository, commit, name), b"")
        status, error_code = (200, "") if content else self.server.error
        self.server.request_count += 1
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.main, server.error, server.request_count = {}, FIRST_COMMIT, (404, "EntryNotFound"), 0
        template = f"http://127.0.0.1:{server.server_port}" + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 2**32)  # Too large for a socket.
        monkeypatch.setenv("PETREID_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.fixture
def trial(hub, pets, tmp_path):
    """A trial at the first commit. Then the main branch moves, and another program updates the local cache."""
    sam = Path(save_small_sam(tmp_path / "sam"))
    for commit in (FIRST_COMMIT, SECOND_COMMIT):
        backbone = safetensors.torch.save(timm.create_model("test_vit").state_dict())
        hub.files[BACKBONE, commit, "model.safetensors"] = backbone
        hub.files |= {(SEGMENTER, commit, path.name): path.read_bytes() for path in sam.iterdir()}
    inverted = {key: -tensor for key, tensor in safetensors.torch.load_file(sam / "model.safetensors").items()}
    hub.files[SEGMENTER, SECOND_COMMIT, "model.safetensors"] = safetensors.torch.save(inverted, {"format": "pt"})
    cropping = {"crop": "silhouette", "detector.model": "none", "detector.segmenter": SEGMENTER}
    trial = harness.run_test_trial(pets, tmp_path / "runs", {"method": "zero_shot", "backbone": BACKBONE} | cropping)
    hub.main = SECOND_COMMIT
    for repository, commit, name in hub.files:
        if commit == SECOND_COMMIT:
            huggingface_hub.hf_hub_download(repository, name)
    return trial


def assert_stored_embeddings(trial):
    actual = load_model(trial.path).embed(harness.list_query_photos(trial))
    np.testing.assert_allclose(actual, trial.read_arrays("embeddings")["query"], atol=1e-4)


def test_load_model_uses_recorded_revisions_with_a_warm_or_empty_cache(hub, trial, tmp_path, monkeypatch):
    assert trial.read_record().revisions == {BACKBONE: FIRST_COMMIT, SEGMENTER: FIRST_COMMIT}
    request_count = hub.request_count
    assert_stored_embeddings(trial)
    assert hub.request_count == request_count

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
    assert_stored_embeddings(trial)
    assert hub.request_count > request_count


def test_locate_weights_finds_a_cached_file_by_hash_without_a_revision(trial):
    description = json.loads((trial.model_path / "model.json").read_text())
    del description["recipe"]["encoders"]["backbone"]["source"]["weights"]["revision"]
    (trial.model_path / "model.json").write_text(json.dumps(description))
    assert_stored_embeddings(trial)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            (403, "GatedRepo"),
            "gated: accept its terms at https://huggingface.co/example/model, and run `hf auth login`",
        ),
        ((401, "RepoNotFound"), "no such public repository"),
        ((404, "RevisionNotFound"), "no longer has that revision"),
        ((404, "EntryNotFound"), "has no file model.safetensors"),
    ],
)
def test_fetch_hub_file_names_the_cause_of_a_rejected_download(hub, error, message):
    hub.error = error
    with pytest.raises(InputError, match=message) as raised:
        fetch_hub_file("example/model", "model.safetensors", FIRST_COMMIT)
    assert "network" not in str(raised.value)


@pytest.mark.parametrize("on_hub", [False, True])
def test_sam_loads_with_the_processor_that_transformers_saves(hub, pets, tmp_path, on_hub):
    directory, image = Path(save_small_sam(tmp_path / "sam")), next(pets.rglob("*.jpg"))

    def mask_image(segmenter):
        cropper = Cropper(
            "silhouette", DetectorSettings(model="none", segmenter=str(segmenter)), Cache.from_directory()
        )
        return np.asarray(next(cropper.crop_photos([image], 32)))

    expected = mask_image(directory)
    transformers.SamProcessor.from_pretrained(directory).save_pretrained(directory)
    (directory / "preprocessor_config.json").unlink()
    hub.files = {(SEGMENTER, FIRST_COMMIT, path.name): path.read_bytes() for path in directory.iterdir()}
    np.testing.assert_array_equal(mask_image(SEGMENTER if on_hub else directory), expected)


def serialize_with_torch(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("hf-hub:lab/net", "hf-hub:lab/net"),
        ("hf_hub:lab/net@v1", "hf-hub:lab/net@v1"),
        ("https://huggingface.co/lab/net/", "hf-hub:lab/net"),
        ("lab/net", "hf-hub:lab/net"),
        ("hf-hub:local/net", "hf-hub:local/net"),
        ("hf-hub:timm/test_vit.r160_in1k@v1", "hf-hub:timm/test_vit.r160_in1k@v1"),
        *((value, None) for value in ("local/net", "lab/net.pth", "./net", "~/net", "a/b/c", "hf-hub:timm/x", "net")),
    ],
)
def test_parse_hub_name_tells_repositories_from_paths(value, expected, tmp_path, monkeypatch):
    (tmp_path / "local").mkdir()
    monkeypatch.chdir(tmp_path)
    assert parse_hub_name(value) == expected


@pytest.mark.parametrize("location", ["hub", "pinned", "directory"])
def test_backbone_with_bin_weights_and_older_config_equals_timm(hub, pets, tmp_path, location):
    """The layout of MegaDescriptor: a repository outside timm's registry, whose weights are a training checkpoint."""
    network, normalization = (
        timm.create_model("test_convnext", num_classes=0).eval(),
        {"mean": [0.2] * 3, "std": [0.7] * 3},
    )
    files = {
        "config.json": json.dumps({"architecture": "test_convnext"} | normalization).encode(),
        "pytorch_model.bin": serialize_with_torch({"model": network.state_dict(), "epoch": 3}),
    }
    for name, content in files.items():
        hub.files["lab/net", FIRST_COMMIT, name] = content
        (tmp_path / name).write_bytes(content)
    hub.main = SECOND_COMMIT if location == "pinned" else FIRST_COMMIT
    backbone = {"hub": "hf-hub:lab/net", "pinned": f"hf-hub:lab/net@{FIRST_COMMIT}", "directory": str(tmp_path)}
    trial = harness.run_test_trial(pets, tmp_path / "runs", {"method": "zero_shot", "backbone": backbone[location]})
    hub.main = SECOND_COMMIT
    model = load_model(trial.path)
    source = model.recipe.encoders["backbone"].source
    assert (source.mean, source.std) == ((0.2,) * 3, (0.7,) * 3)
    torch.testing.assert_close(model.encoders["backbone"].network.stem.state_dict(), network.stem.state_dict())
    assert trial.read_record().revisions == ({} if location == "directory" else {"lab/net": FIRST_COMMIT})
    assert_stored_embeddings(trial)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no weights file"),
        ({"a.pth": b"1", "b.pth": b"2"}, r"several weights files: a\.pth and b\.pth"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"pytorch_model.bin": serialize_with_torch({"a": torch.ones(99)})[:200]}, r"pytorch_model\.bin .* truncated"),
        ({"config.json": b'{"model_type": "dinov2"}'}, "not a timm model"),
        ({"config.json": b'{"architecture": "hf-hub:lab/net"}'}, "which timm .* lacks"),
        ({"config.json": b"{"}, "not valid JSON"),
    ],
)
def test_unusable_backbone_directory_is_rejected_with_its_cause(tmp_path, files, message):
    for name, content in ({"config.json": b'{"architecture": "test_vit"}'} | files).items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        inspect_encoder(str(tmp_path), None, Settings(), Cache.from_directory())


def test_cached_pickle_replaces_safetensors_only_in_a_pinned_snapshot(hub):
    names = ["model.safetensors", "pytorch_model.bin"]
    hub.files |= {("lab/net", FIRST_COMMIT, name): name.encode() for name in names}
    fetch_hub_file("lab/net", "pytorch_model.bin")
    assert fetch_first_hub_file("lab/net", names, FIRST_COMMIT).name == "pytorch_model.bin"
    assert fetch_first_hub_file("lab/net", names).name == "model.safetensors"


def test_hub_pickle_never_runs_code(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    payload = serialize_with_torch({"model": CreatesFileWhenUnpickled(tmp_path / "executed")})
    hub.files["lab/net", FIRST_COMMIT, "config.json"] = b'{"architecture": "test_vit"}'
    hub.files["lab/net", FIRST_COMMIT, "pytorch_model.bin"] = payload
    with pytest.raises(InputError, match="unpickling them could run code"):
        inspect_encoder("hf-hub:lab/net", None, Settings(), Cache.from_directory())
    assert not (tmp_path / "executed").exists()
