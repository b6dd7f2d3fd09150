"""No command deletes or overwrites a file that petreid did not write."""

import pytest

from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.rendering.html import write_html
from petreid.store.cache import Cache
from petreid.store.cleanup import find_model_files, remove_paths
from petreid.store.locks import lock_directory
from petreid.store.output_directory import OutputDirectory

UUID, HASH, TRIAL = "0123456789ab4cde8f0123456789abcd", compute_hash(0), "trials/0123456789ab"
GENERATED_FILES = [
    f"out/running/{UUID}.lock",
    f"out/running/{UUID}/tune/tuner.pkl",
    f"out/{TRIAL}/checkpoint.safetensors",
    f"out/{TRIAL}/model/.{UUID}.partial",
    f"cache/petreid-cache/pixels/{HASH}/{UUID}.rows",
    f"cache/petreid-cache/files/{HASH}.parquet",
    f"cache/petreid-cache/digests/.{UUID}.partial",
    f"cache/petreid-cache/running/{UUID}.lock",
    "cache/petreid-cache/demo-1/demo/test/synthetic-00/0.jpg",
    "cache/petreid-cache/yolo/yolov8n.pt",
]
KEPT_FILES = [
    "out/running/Rex/0.jpg",
    "out/running/uv.lock",
    "out/running/fedcba9876544321abcdef0123456789/metrics.csv",
    f"out/{TRIAL}/record.json",
    f"out/{TRIAL}/.notes.partial",
    "out/trials/mine/checkpoint.safetensors",
    "out/trials/ba9876543210/checkpoint.safetensors",
    f"cache/pixels/{HASH}",
    "cache/petreid-cache/notes.txt",
    "cache/petreid-cache/pixels/notes.txt",
    f"cache/petreid-cache/photos/{HASH}.jpg",
    "cache/petreid-cache/running/uv.lock",
]


def write_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def read_files(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.name != "petreid.json")
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


@pytest.fixture
def run_clean(run_cli, tmp_path):
    OutputDirectory.create(tmp_path / "out")
    return lambda status=0: run_cli("clean", tmp_path / "out", "--cache", tmp_path / "cache", "--yes", status=status)


def test_clean_deletes_generated_files_and_no_others(run_clean, tmp_path):
    write_files(tmp_path, GENERATED_FILES + KEPT_FILES)
    assert "notes.txt, photos and pixels" in " ".join(run_clean().out.split())
    assert read_files(tmp_path) == {name: name for name in KEPT_FILES}


@pytest.mark.parametrize(
    "name",
    [
        *("out/running", "out/trials", f"out/{TRIAL}", f"out/running/{UUID}", f"out/{TRIAL}/checkpoint.safetensors"),
        *("cache/petreid-cache/pixels", f"cache/petreid-cache/pixels/{HASH}", "cache/petreid-cache/yolo/yolov8n.pt"),
    ],
)
def test_clean_neither_follows_nor_deletes_a_symbolic_link(run_clean, tmp_path, name):
    write_files(tmp_path, [path for path in GENERATED_FILES + KEPT_FILES if not path.endswith(".lock")])
    (tmp_path / "target").mkdir()
    (tmp_path / name).symlink_to((tmp_path / name).rename(tmp_path / "target" / "moved"))
    expected = read_files(tmp_path / "target")
    run_clean()
    assert (tmp_path / name).is_symlink() and read_files(tmp_path / "target") == expected


def test_clean_empties_a_cache_that_is_linked_to_another_disk(run_clean, tmp_path):
    write_files(tmp_path / "disk", [f"digests/{HASH}", "thesis.tex"])
    (tmp_path / "cache").mkdir()
    Cache(tmp_path / "cache").directory.symlink_to(tmp_path / "disk")
    run_clean()
    assert [path.name for path in (tmp_path / "disk").iterdir()] == ["thesis.tex"]


def test_clean_fails_while_a_command_runs(run_clean, tmp_path):
    with lock_directory(tmp_path / "out"):
        assert "is running" in run_clean(status=2).err


def test_removing_a_model_keeps_other_files_in_its_directory(tmp_path):
    write_files(tmp_path, [f"{trial}/model/{name}" for trial in "ab" for name in ("model.json", "weights.safetensors")])
    write_files(tmp_path, ["b/model/model.onnx"])
    for trial in (tmp_path / "a", tmp_path / "b"):
        remove_paths(find_model_files(trial / "model"), trial)
    assert list(read_files(tmp_path)) == ["b/model/model.onnx"] and list((tmp_path / "a").iterdir()) == []


@pytest.mark.parametrize("name", ["results.parquet", "epochs.parquet", "crops/boxes.parquet"])
def test_directory_with_a_conflicting_file_cannot_become_an_output_directory(tmp_path, name):
    write_files(tmp_path, [name])
    with pytest.raises(InputError, match=name):
        OutputDirectory.create(tmp_path)
    assert not (tmp_path / "petreid.json").exists()


def test_write_html_replaces_only_its_own_pages(tmp_path):
    def write_page(title):
        write_html(tmp_path / "page.html", "contact_sheet.html", title=title, lines=[], sections={}, thumbnail_size=8)

    write_page("first")
    write_page("second")
    assert "second" in (tmp_path / "page.html").read_text()
    write_files(tmp_path, ["page.html"])
    with pytest.raises(InputError, match="petreid did not write it"):
        write_page("third")
    assert read_files(tmp_path) == {"page.html": "page.html"}
