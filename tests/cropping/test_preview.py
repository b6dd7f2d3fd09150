import numpy as np
import pandas as pd
import pytest
from PIL import Image

from petreid.config.sections import DetectorSettings
from petreid.cropping.cropper import Cropper
from petreid.cropping.preview import CropPreview
from petreid.data.loading import read_any_photos
from petreid.data.schema import BOX_COLUMNS
from petreid.errors import InputError
from tests.data.datasets import write_photos


def test_crop_preview_writes_a_contact_sheet_and_boxes_that_are_a_valid_data_source(tmp_path, cache):
    for number in range(3):
        Image.new("RGB", (200, 100), (80 * number, 0, 0)).save(tmp_path / f"{number}.png")
    (tmp_path / "pets.csv").write_text("path,identity,x,y,w,h\n0.png,007,20,10,100,50\n1.png,007,,,,\n2.png,Rex,,,,\n")
    table, _ = read_any_photos([str(tmp_path / "pets.csv")], cache)
    preview = CropPreview.from_table(Cropper("soft", DetectorSettings(model="none"), cache), table)

    preview.write_boxes(tmp_path / "boxes.parquet")
    preview.write_sheet(tmp_path / "sheet.html", "Preview", sample_size=3)

    reloaded, _ = read_any_photos([str(tmp_path / "boxes.parquet")], cache)
    assert preview.count_outcomes()["fallback_share"] == 2 / 3
    np.testing.assert_allclose(reloaded[BOX_COLUMNS].dropna(), [[0.1, 0.1, 0.6, 0.6]])
    pd.testing.assert_frame_equal(reloaded[["path", "identity"]], table[["path", "identity"]])
    sheet = (tmp_path / "sheet.html").read_text()
    assert (sheet.count("<figure>"), sheet.count("0.png, box from the table")) == (3, 1)


def test_read_any_photos_names_the_unreadable_file(tmp_path, cache):
    with pytest.raises(InputError, match=r"absent\.jpg cannot be read: no such file"):
        read_any_photos([str(tmp_path / "absent.jpg")], cache)


def test_detector_settings_make_a_local_weights_path_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best.pt").touch()
    assert DetectorSettings(model="best.pt").model == str(tmp_path / "best.pt")
    assert DetectorSettings(model="yolov8n.pt").model == "yolov8n.pt"


def test_read_any_photos_accepts_unlabeled_photos_and_ignores_unrelated_csv_files(tmp_path, cache):
    write_photos(tmp_path, ["Rex/a.jpg", "unknown/b.jpg", "c.jpg"])
    (tmp_path / "unknown" / "costs.csv").write_text("what,cost\nfood,3\n")
    table, skipped = read_any_photos([str(tmp_path)], cache)
    assert (table["identity"].fillna("").tolist(), skipped) == (["Rex", "", ""], [])
    assert len(read_any_photos([str(tmp_path / "unknown")], cache)[0]) == 1
