import shutil

import pandas as pd
import pytest

from petreid import InputError, export_model
from petreid.evaluation.seen_photos import SEEN_PHOTOS_FILE, SeenPhotos
from petreid.store.output_directory import OutputDirectory
from tests import harness


@pytest.fixture(scope="module")
def output_path(pets, tmp_path_factory):
    return harness.run_test_trial(pets, tmp_path_factory.mktemp("runs"), {"method": "whitened"}).path.parents[1]


@pytest.fixture
def directory(output_path, tmp_path):
    return OutputDirectory.open(shutil.copytree(output_path, tmp_path / "runs"))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_export_recognizes_renamed_photos_and_reveals_no_name_or_digest(directory, tmp_path, is_recorded):
    (record,) = directory.read_records()
    if not is_recorded:
        (directory.get_trial(record.trial).model_path / SEEN_PHOTOS_FILE).unlink()
    export_model(directory.path, tmp_path / "model")
    seen_photos, table = SeenPhotos.from_directory(tmp_path / "model"), directory.read_split(record)
    renamed = table.assign(identity="other", path="other.jpg")
    for role, split in (("training", "train"), ("validation", "val")):
        assert seen_photos.find_seen_rows(renamed, [role]).tolist() == (table["split"] == split).tolist()
    text = (tmp_path / "model" / SEEN_PHOTOS_FILE).read_text()
    assert not [value for value in [*table["identity"], *table["digest"].str[:12]] if value in text]


def test_zero_shot_model_has_no_training_photos(pets, tmp_path):
    trial = harness.run_test_trial(pets, tmp_path, {"method": "zero_shot"})
    hashes = SeenPhotos.from_directory(trial.model_path).hashes
    assert (len(hashes["training"]), len(hashes["validation"])) == (0, 8)


@pytest.mark.parametrize(("split", "command"), [("query", ["audit", "reranking"]), ("val", ["export"])])
def test_audit_and_calibration_reject_training_photos(directory, run_cli, monkeypatch, tmp_path, split, command):
    (path,) = directory.list_split_paths()
    table = pd.read_parquet(path)
    table.loc[(table["split"] == split).idxmax(), "digest"] = table["digest"][table["split"] == "train"].iloc[0]
    table.to_parquet(path)
    monkeypatch.chdir(tmp_path)
    assert "used 1 of these photos, of 1 animal" in run_cli(*command, directory.path, status=2).err


def test_scoring_rejects_photos_of_a_training_animal(pets, tmp_path):
    """Without the photos that `train.max_photos` skips, the trial's id is the same."""
    photos, changes = shutil.copytree(pets, tmp_path / "photos"), {"method": "whitened", "train.max_photos": 2}
    trial = harness.run_test_trial(photos, tmp_path / "runs", changes)
    rows = OutputDirectory.open(tmp_path / "runs").read_split(trial.read_record()).query("split == 'train'")
    (photos / "test" / "renamed").mkdir()
    for path in rows[rows["identity"] == rows["identity"].iloc[0]].sort_values("digest")["path"][2:]:
        shutil.move(path, photos / "test" / "renamed")

    assert harness.run_test_trial(photos, tmp_path / "runs", changes) == trial
    record = trial.read_record()
    assert (record.status, len(record.earlier_evaluations)) == ("failed", 1)
    assert "used 2 of these photos, of 1 animal (renamed)" in record.error


def test_other_box_in_a_training_photo_is_not_seen():
    rows = pd.DataFrame({"digest": "a", "box_left": [0, 0.5], "box_top": 0, "box_right": [0.5, 1], "box_bottom": 1})
    seen_photos = SeenPhotos.from_rows(rows[:1], rows[:0], "salt")
    seen_photos.raise_on_overlap(rows[1:], "score")
    with pytest.raises(InputError, match="used 1 of these photos"):
        seen_photos.raise_on_overlap(rows, "score")
