import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import petreid
from petreid.errors import InputError
from petreid.matching import gallery_history
from petreid.matching.gallery import Gallery
from petreid.matching.indexing import index_photos
from petreid.models.inference import Model
from tests import harness

KILL_DURING_WRITE_SCRIPT = """
import os, signal, sys
from petreid.matching.indexing import index_photos
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
index_photos(sys.argv[1], sys.argv[2])
"""


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch passed to `Model.forward`."""
    sizes, forward = [], Model.forward
    monkeypatch.setattr(Model, "forward", lambda self, images: sizes.append(len(images)) or forward(self, images))
    return sizes


def read_entry_table(gallery_path):
    return pd.read_feather(gallery_path / "photos.arrow")


def assert_embeddings_match_photos(gallery_path):
    rows = read_entry_table(gallery_path)
    expected = petreid.load_model(gallery_path).embed(rows["path"])
    np.testing.assert_allclose(np.stack(rows["embedding"]), expected, atol=1e-4)


def test_index_embeds_only_new_photos_even_with_empty_cache(
    gallery_path, source_directory, holdout_photos, batch_sizes, tmp_path
):
    shutil.copy(holdout_photos[3][5], source_directory / "pet 3" / "new.jpg")
    shutil.copy(holdout_photos[4][5], source_directory / "pet 4" / "0.jpg")
    shutil.rmtree(source_directory / "pet 0")
    (source_directory / "pet 1").rename(source_directory / "Rex")
    summary = index_photos(source_directory, gallery_path, cache=tmp_path / "empty cache")
    assert (sum(batch_sizes), summary.added, summary.removed, summary.photos, summary.animals) == (2, 2, 4, 19, 6)
    rows = read_entry_table(gallery_path)
    assert set(rows["path"]) == set(map(str, source_directory.glob("*/*")))
    assert [Path(path).parent.name for path in rows["path"]] == rows["identity"].tolist()
    assert_embeddings_match_photos(gallery_path)


def test_index_follows_moved_directory(gallery_path, source_directory, batch_sizes, tmp_path):
    summary = index_photos(source_directory.rename(tmp_path / "moved"), gallery_path)
    assert (sum(batch_sizes), summary.removed, summary.sources) == (0, 0, {str(tmp_path / "moved"): 21})


def test_index_does_not_duplicate_animal_after_move_and_deletion(gallery_path, source_directory, tmp_path):
    (source_directory / "pet 0" / "0.jpg").unlink()
    summary = index_photos(source_directory.rename(tmp_path / "moved"), gallery_path)
    assert (summary.animals, summary.removed, summary.sources) == (7, 1, {str(tmp_path / "moved"): 20})


def test_index_keeps_and_reports_photo_with_two_labels(gallery_path, source_directory):
    shutil.copy(source_directory / "pet 0" / "0.jpg", source_directory / "pet 1" / "both.jpg")
    summary = index_photos(source_directory, gallery_path)
    assert summary.photos == 22 and summary.notes[-1].endswith("labelled as pet 0 and pet 1.")


def test_index_disambiguates_equal_names_across_sources(gallery_path, source_directory, holdout_photos, tmp_path):
    table_path = tmp_path / "town.csv"
    rows = pd.DataFrame({"path": [holdout_photos[8][0], holdout_photos[9][0]], "identity": ["pet 0", "007"]})
    rows.to_csv(table_path, index=False)
    assert index_photos(table_path, gallery_path).animals == 9
    assert {"007", "pet 1", "shelter/pet 0", "town/pet 0"} < set(read_entry_table(gallery_path)["identity"])
    assert_embeddings_match_photos(gallery_path)
    assert index_photos([], gallery_path, remove=table_path).removed == 2
    assert set(read_entry_table(gallery_path)["identity"]) == {path.name for path in source_directory.iterdir()}


def test_index_removes_animals_photos_and_directories(gallery_path, source_directory):
    with pytest.raises(InputError, match="Did you mean 'pet 1'"):
        index_photos([], gallery_path, remove=["pet 0", "pet1"])
    targets = ["pet 0", source_directory / "pet 1", source_directory / "pet 2" / "0.jpg"]
    assert index_photos([], gallery_path, remove=targets).removed == 7
    assert index_photos([], gallery_path, remove=source_directory).photos == 0
    with pytest.raises(InputError, match="is empty"):
        Gallery(gallery_path)
    assert index_photos(source_directory, gallery_path).photos == Gallery(gallery_path).photos == 21


def test_gallery_rejects_other_model_and_accepts_trial_of_same_model(
    gallery_path, source_directory, trials, holdout_photos
):
    original_bytes = (gallery_path / "photos.arrow").read_bytes()
    with pytest.raises(InputError, match="not the model that the gallery"):
        index_photos(source_directory, gallery_path, model=trials["dual_stream"].path)
    assert index_photos(source_directory, gallery_path, model=trials["whitened"].path).added == 0
    assert (gallery_path / "photos.arrow").read_bytes() == original_bytes
    petreid.load_model(trials["dual_stream"].path).save(gallery_path / "model")
    with pytest.raises(InputError, match="not the model that the gallery"):
        Gallery(gallery_path).search(holdout_photos[0][0])


def test_index_adds_calibration_of_same_model(source_directory, model_directory, tmp_path):
    petreid.load_model(model_directory).save(tmp_path / "uncalibrated")
    index_photos(source_directory, tmp_path / "gallery", model=tmp_path / "uncalibrated")
    assert Gallery(tmp_path / "gallery").threshold().score is None
    index_photos(source_directory, tmp_path / "gallery", model=model_directory)
    assert Gallery(tmp_path / "gallery").threshold().score is not None
    petreid.undo_index(tmp_path / "gallery")
    assert Gallery(tmp_path / "gallery").threshold().score is None


def test_gallery_that_ignores_color_profiles_accepts_calibration_and_keeps_its_decoding(
    source_directory, model_directory, tmp_path
):
    petreid.load_model(model_directory).save(tmp_path / "older")
    description = json.loads((tmp_path / "older" / "model.json").read_text())
    del description["recipe"]["color_profiles"]
    (tmp_path / "older" / "model.json").write_text(json.dumps(description))
    index_photos(source_directory, tmp_path / "gallery", model=tmp_path / "older")
    assert index_photos(source_directory, tmp_path / "gallery", model=model_directory).added == 0
    gallery = Gallery(tmp_path / "gallery")
    assert gallery.threshold().score is not None and not gallery.model.recipe.color_profiles


def test_killed_index_preserves_gallery_and_cached_embeddings(
    gallery_path, source_directory, holdout_photos, batch_sizes
):
    shutil.copytree(Path(holdout_photos[10][0]).parent, source_directory / "new pet")
    original_bytes = (gallery_path / "photos.arrow").read_bytes()
    harness.run_subprocess(
        sys.executable, "-c", KILL_DURING_WRITE_SCRIPT, source_directory, gallery_path, status=-signal.SIGKILL
    )
    assert (gallery_path / "photos.arrow").read_bytes() == original_bytes
    assert index_photos(source_directory, gallery_path).animals == 8
    assert not batch_sizes and not list(gallery_path.rglob(".*"))


def test_concurrent_index_calls_both_apply(gallery_path, holdout_photos, tmp_path):
    for animal_index in (11, 12):
        shutil.copytree(
            Path(holdout_photos[animal_index][0]).parent, tmp_path / f"intake {animal_index}" / f"pet {animal_index}"
        )
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: index_photos(source, gallery_path), list(tmp_path.glob("intake *"))))
    assert Gallery(gallery_path).animals == 9


def test_index_reports_unreadable_photo_and_rejects_nonempty_directory(gallery_path, source_directory, model_directory):
    (source_directory / "pet 0" / "broken.jpg").write_text("not an image")
    assert [Path(file.path).name for file in index_photos(source_directory, gallery_path).skipped] == ["broken.jpg"]
    with pytest.raises(InputError, match="other files"):
        index_photos(source_directory, source_directory, model=model_directory)


def test_index_of_one_species_keeps_other_species(model_directory, holdout_photos, tmp_path):
    table_path, gallery_path = tmp_path / "pets.csv", tmp_path / "gallery"
    rows = pd.DataFrame({"path": [photos[0] for photos in holdout_photos[:3]], "name": ["Rex", "Max", "Tom"]})
    rows.assign(species=["dog", "dog", "cat"]).to_csv(table_path)
    index_photos(table_path, gallery_path, model=model_directory)
    rows.assign(species=["dog", "dog", "cat"])[1:].to_csv(table_path)
    index_photos(f"{table_path},species=dog", gallery_path)
    assert read_entry_table(gallery_path)["identity"].tolist() == ["Max", "Tom"]


def list_source_rows(gallery_path, origin):
    rows = read_entry_table(gallery_path)
    return sorted(rows.loc[rows["origin"] == str(origin), ["name", "path", "digest"]].to_numpy().tolist())


@pytest.mark.parametrize("shared_count", [1, 20])
@pytest.mark.parametrize("state", ["mounted", "unmounted", "empty mount point"])
def test_index_never_changes_rows_of_another_source(gallery_path, source_directory, tmp_path, state, shared_count):
    expected, intake = list_source_rows(gallery_path, source_directory), tmp_path / "intake"
    shutil.copytree(source_directory, intake)
    for path in sorted(intake.glob("*/*"))[shared_count:]:
        path.unlink()
    if state != "mounted":
        source_directory.rename(tmp_path / "detached")
    if state == "empty mount point":
        source_directory.mkdir()
        with pytest.raises(InputError, match="no photos"):
            index_photos(source_directory, gallery_path)

    summary = index_photos(intake, gallery_path)
    assert (summary.photos, summary.animals, summary.added, summary.removed) == (21, 7, 0, 0)
    assert any("is unavailable" in note for note in summary.notes) == (state == "unmounted")
    assert list_source_rows(gallery_path, source_directory) == expected
    nearest_photos = Gallery(gallery_path).search(intake / "pet 0" / "0.jpg").matches[0].photos
    assert len(nearest_photos) == 3 and Path(nearest_photos[0].path).exists()

    assert index_photos([], gallery_path, remove=intake).removed == 0
    assert list_source_rows(gallery_path, source_directory) == expected


def test_index_rejects_another_drive_at_the_path_of_a_source(gallery_path, source_directory, holdout_photos, tmp_path):
    source_directory.rename(tmp_path / "detached")
    shutil.copytree(Path(holdout_photos[10][0]).parent, source_directory / "pet 0")
    shutil.copy(tmp_path / "detached" / "pet 0" / "0.jpg", source_directory / "pet 0" / "shared.jpg")
    with pytest.raises(InputError, match="only 1 of the 21 photos"):
        index_photos(source_directory, gallery_path)
    assert index_photos([], gallery_path, remove=source_directory).removed == 21
    assert index_photos(source_directory, gallery_path).animals == 1


def test_index_follows_identical_copy_of_missing_source(gallery_path, source_directory, tmp_path):
    shutil.copytree(source_directory, tmp_path / "copy")
    shutil.rmtree(source_directory)
    assert index_photos(tmp_path / "copy", gallery_path).sources == {str(tmp_path / "copy"): 21}


@pytest.mark.parametrize("removed_source", ["outer", "outer/dogs"])
def test_nested_sources_share_animals_and_keep_their_own_rows(
    source_directory, model_directory, tmp_path, removed_source
):
    outer, gallery_path = tmp_path / "outer", tmp_path / "gallery"
    for index, animal_directory in enumerate(sorted(source_directory.iterdir())):
        shutil.copytree(animal_directory, outer / ("dogs" if index < 4 else "cats") / f"pet {index % 4}")
    index_photos(outer, gallery_path, model=model_directory)
    summary = index_photos(outer / "dogs", gallery_path)
    assert (summary.photos, summary.animals, Gallery(gallery_path).photos) == (21, 7, 21)
    assert summary.sources == {str(outer): 21, str(outer / "dogs"): 12}
    assert index_photos([], gallery_path, remove=tmp_path / removed_source).photos == (
        12 if removed_source == "outer" else 21
    )
    assert_embeddings_match_photos(gallery_path)


@pytest.mark.parametrize("kind", ["link", "mount point"])
def test_index_keeps_offline_subdirectory_until_it_is_removed(source_directory, model_directory, tmp_path, kind):
    outer, gallery_path = tmp_path / "outer", tmp_path / "gallery"
    (outer / "dogs").mkdir(parents=True)
    for name in ("pet 0", "pet 1"):
        (source_directory / name).rename(outer / "dogs" / name)
    if kind == "link":
        (outer / "cats").symlink_to(source_directory)
    else:
        source_directory.rename(outer / "cats")
    index_photos(outer, gallery_path, model=model_directory)
    (outer / "cats").resolve().rename(tmp_path / "detached")
    if kind == "mount point":
        (outer / "cats").mkdir()
    for path in (outer / "dogs" / "pet 0").iterdir():
        path.unlink()

    summary = index_photos(outer, gallery_path)
    assert (summary.photos, summary.removed) == (18, 3)
    assert any(note.startswith("Kept 15 photos") for note in summary.notes)
    assert index_photos([], gallery_path, remove=outer / "cats").photos == 3


def test_index_keeps_listed_photo_whose_file_is_missing(source_directory, model_directory, tmp_path):
    paths, table_path = sorted(source_directory.glob("*/*")), tmp_path / "pets.csv"
    rows = pd.DataFrame({"path": paths, "identity": [path.parent.name for path in paths]})
    rows.to_csv(table_path, index=False)
    index_photos(table_path, tmp_path / "gallery", model=model_directory)
    shutil.rmtree(source_directory / "pet 0")
    rows[1:].to_csv(table_path, index=False)
    summary = index_photos(table_path, tmp_path / "gallery")
    assert (summary.photos, summary.removed) == (20, 1)


def test_index_distinguishes_rotations_of_one_box(holdout_photos, model_directory, tmp_path):
    box = {"x": 10, "y": 10, "w": 60, "h": 40}
    rows = pd.DataFrame({"path": holdout_photos[0][0], "identity": "Rex", **box, "theta": [0.0]})
    index_photos(rows, tmp_path / "gallery", model=model_directory)
    summary = index_photos(rows.assign(theta=0.5), tmp_path / "gallery")
    assert (summary.added, summary.removed) == (1, 1)


def test_undo_reverts_each_change_in_turn_without_the_photos(gallery_path, source_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery_history, "MAX_SNAPSHOTS", 3)
    with pytest.raises(InputError, match="no change left"):
        petreid.undo_index(gallery_path)
    versions = []
    for name in ("pet 0", "pet 1", "pet 2", "pet 3"):
        versions.append((gallery_path / "photos.arrow").read_bytes())
        shutil.rmtree(source_directory / name)
        for _ in range(2):  # The second call changes nothing, so it takes no snapshot.
            index_photos(source_directory, gallery_path)
    shutil.rmtree(source_directory)
    for expected in reversed(versions[1:]):
        assert petreid.undo_index(gallery_path).added == 3
        assert (gallery_path / "photos.arrow").read_bytes() == expected
    with pytest.raises(InputError, match="no change left"):
        petreid.undo_index(gallery_path)


def test_undo_restores_damaged_entries(gallery_path, run_cli):
    assert "--undo" in run_cli("index", "--remove", "pet 0", "--gallery", gallery_path).out
    (gallery_path / "photos.arrow").write_bytes(b"truncated")
    assert "cannot be combined" in run_cli("index", "--undo", "--remove", "x", "--gallery", gallery_path, status=2).err
    assert "21 photos of 7 animals" in run_cli("index", "--undo", "--gallery", gallery_path).out


def test_index_keeps_user_files_and_model_of_gallery_without_entries(gallery_path, source_directory, trials):
    user_paths = [gallery_path / name for name in (".notes.partial", "model/notes.txt", "undo/1.photos.arrow")]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    (gallery_path / "photos.arrow").unlink()
    with pytest.raises(InputError, match="not the model that the gallery"):
        index_photos(source_directory, gallery_path, model=trials["dual_stream"].path)
    assert index_photos(source_directory, gallery_path).photos == 21
    assert [path.read_text() for path in user_paths] == ["user data"] * 3


@pytest.mark.parametrize("name", ["photos.arrow", "calibration.json"])
def test_undo_rejects_damaged_snapshot_and_keeps_the_gallery(gallery_path, name):
    index_photos([], gallery_path, remove="pet 0")
    (snapshot_path,) = gallery_path.glob(f"undo/*.{name}")
    snapshot_path.write_bytes(snapshot_path.read_bytes()[:100])
    with pytest.raises(InputError, match=f"{snapshot_path.name} is damaged, so nothing was reverted"):
        petreid.undo_index(gallery_path)
    assert Gallery(gallery_path).animals == 6


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("name", ["gallery.json", "model/model.json", "model/weights.safetensors"])
def test_index_with_its_model_repairs_damaged_gallery(
    gallery_path, source_directory, model_directory, name, is_deleted
):
    content = (path := gallery_path / name).read_bytes()
    path.write_bytes(content[: len(content) // 2])
    if is_deleted:
        path.unlink()
    assert index_photos(source_directory, gallery_path, model=model_directory).added == 0
    assert Gallery(gallery_path).search(source_directory / "pet 1/0.jpg", insist=True).matches[0].identity == "pet 1"
