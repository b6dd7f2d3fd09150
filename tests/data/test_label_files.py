"""The roles of columns, tables beside directories, COCO JSON and Camtrap DP, and the accounting of every input."""

import itertools
import json
import math

import pandas as pd
import pytest

from petreid import InputError
from petreid.data.loading import read_any_photos
from petreid.data.schema import BOX_COLUMNS
from petreid.store.cache import Cache
from tests.data.datasets import read_sources, split_sources, write_photo, write_photos
from tests.data.listings import create_files, get_column, list_animals, list_source, write_records

FILES = [f"p{index}.jpg" for index in range(24)]
ANIMALS = [f"a{index // 4}" for index in range(24)]
EXPECTED = {f"images/{file}": animal for file, animal in zip(FILES, ANIMALS, strict=True)}
NESTED = {f"images/{animal}/{file}": animal for file, animal in zip(FILES, ANIMALS, strict=True)}
ENCOUNTERS = [f"e{index // 2}" for index in range(24)]
STEMS = [file.removesuffix(".jpg") for file in FILES]

TABLES = {
    "right whales": {"Image": FILES, "whaleID": ANIMALS},
    "turtle recall": {"image_id": STEMS, "image_location": "top", "turtle_id": ANIMALS},
    "kaggle": {"id": STEMS, "label": ANIMALS},
    "row id": {"id": range(24), "file": FILES, "name": ANIMALS},
    "zooniverse": {"subject_id": range(24), "file": FILES, "name": ANIMALS},
    "absent second photo": {"photo": FILES, "photo2": [f"old{file}" for file in FILES], "name": ANIMALS},
    "species as animal": {"file": FILES, "animal": "cat", "name": ANIMALS},
    "german": {"Datei": FILES, "Geschlecht": ["m", "w"] * 12, "Tier": ANIMALS, "Gewicht": [1.5, 2.5] * 12},
    "german without extensions": {"Bild": STEMS, "Tier": ANIMALS},
    "renamed directory": {"name": ANIMALS, "file_path": [f"D:\\sets\\old\\{file}" for file in FILES]},
    "urls": {"name": ANIMALS, "url": [f"https://example.org/a%20b/{file}?size=2" for file in FILES]},
    "directory and name": {"Path": "/images/", "FileName": FILES, "ID": ANIMALS},
    "masks": {"mask": [f"m{file}" for file in FILES], "crop": FILES, "Ear tag": ANIMALS},
}


@pytest.mark.parametrize("step", [1, -1], ids=["forward", "reversed"])
@pytest.mark.parametrize("columns", TABLES.values(), ids=TABLES)
def test_columns_are_found_by_header_or_content(tmp_path, columns, step):
    columns = dict(list(columns.items())[::step])
    table_path = write_records(create_files(tmp_path, EXPECTED) / "labels.csv", columns)
    for location in (table_path, tmp_path):
        listing = list_source(location)
        assert get_column(listing) == EXPECTED
        assert all(f"'{header}'" in listing.text for header in columns)


@pytest.mark.parametrize(("name", "separator"), [("labels.csv", ";"), ("list_train.txt", " ")])
def test_table_without_header_is_read(tmp_path, name, separator):
    create_files(tmp_path, EXPECTED)
    table_path = write_records(tmp_path / name, {"a": FILES, "b": ANIMALS}, header=False, sep=separator)
    assert get_column(list_source(table_path)) == EXPECTED


def test_several_possible_identity_columns_require_option(tmp_path):
    columns = {"Datei": FILES, "Tier": ANIMALS, "Begegnung": ENCOUNTERS}
    write_records(create_files(tmp_path, EXPECTED) / "labels.csv", columns)
    with pytest.raises(InputError, match=r"'Tier' and 'Begegnung' differ.*identity_column="):
        list_source(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'Tier'"):
        list_source(tmp_path, "identity_column=Teir")
    listing = list_source(tmp_path, "identity_column=tier,group_column=Begegnung")
    assert (get_column(listing), listing.rows["group"].tolist()) == (EXPECTED, ENCOUNTERS)
    assert len(list_animals(list_source(tmp_path, "identity_column=Tier+Begegnung"))) == 12


def test_ambiguous_table_does_not_prevent_embedding_flat_directory(tmp_path):
    write_records(write_photos(tmp_path, FILES) / "t.csv", {"Datei": FILES, "Tier": ANIMALS, "Begegnung": ENCOUNTERS})
    table, skipped = read_any_photos([str(tmp_path)], Cache.from_directory())
    assert (len(table), skipped) == (24, [])


def test_unused_columns_are_kept_as_metadata(tmp_path):
    write_photos(tmp_path, ["a.jpg"])
    write_records(tmp_path / "labels.csv", [{"path": "a.jpg", "id": 1, "Coat color": "red", "visit": 2}])
    photos = read_sources(f"{tmp_path},group_column=none")
    assert photos.table[["meta.Coat color", "meta.visit"]].values.tolist() == [["red", "2"]]
    assert "Not used, and kept as metadata: 'Coat color' and 'visit'." in photos.notes[0]


def test_repeated_file_names_are_resolved_by_other_columns(tmp_path):
    records = [
        {"Station": station, "Camera": camera, "age": 1, "file": f"{n}.jpg", "name": f"{station}{camera}{n}"}
        for station, camera, n in itertools.product("NS", (1, 2), range(3))
    ]
    expected = {"{Station}/{Camera}/{file}".format(**record): record["name"] for record in records}
    listing = list_source(write_records(create_files(tmp_path, expected) / "t.csv", records))
    assert get_column(listing) == expected
    assert "path from 'Station', 'Camera' and 'file'" in listing.text
    with pytest.raises(InputError, match="could be any of"):
        list_source(write_records(tmp_path / "t.csv", pd.DataFrame(records).drop(columns="Camera")))


def test_missing_photo_of_relocated_table_is_not_matched_by_name(tmp_path):
    create_files(tmp_path, [*NESTED, "images/other/lost.jpg"])
    paths = [f"/home/me/{path.removeprefix('images/')}" for path in [*NESTED, "a0/lost.jpg"]]
    listing = list_source(write_records(tmp_path / "labels.csv", {"path": paths, "id": [*ANIMALS, "a0"]}))
    assert get_column(listing) == NESTED | {"/home/me/a0/lost.jpg": "a0"}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"year": 2020, "month": 3, "day": [5, 6, ""]}, ["2020-03-05", "2020-03-06", ""]),
        ({"Year": 20, "Month": "March", "Day": [5, 6, 7]}, ["2020-03-05", "2020-03-06", "2020-03-07"]),
        ({"day": [1, 2, 3], "date": "2020-03-05"}, ["2020-03-05"] * 3),
        ({"year": 2020.0, "month": 3.0, "day": [5, 6, None]}, ["2020-03-05", "2020-03-06", ""]),
        ({"day": [1, 2, 3]}, [""] * 3),
        ({"Datum": ["13.03.2020", "14.03.2020", ""], "born": "2011-01-01"}, ["2020-03-13", "2020-03-14", ""]),
    ],
)
def test_date_is_found_over_several_columns_or_by_content(tmp_path, columns, expected):
    table_path = write_records(create_files(tmp_path, FILES) / "t.csv", {"file": FILES[:3], "id": "Rex"} | columns)
    assert list_source(table_path).rows["day"].tolist() == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"timestamp": "2020-03-05T13:04:05+02:00"},
        {"date": "2020:03:05 13:04:05"},
        {"date": "5 March 2020", "time": "1:04:05 PM"},
    ],
)
def test_capture_time_is_read_from_date_or_time_column(tmp_path, columns):
    table_path = write_records(create_files(tmp_path, FILES) / "t.csv", [{"file": FILES[0], "id": "Rex"} | columns])
    assert list_source(table_path).rows["capture_time"].tolist() == [pd.Timestamp("2020-03-05 13:04:05").timestamp()]


def test_wildbook_rows_are_encounters(tmp_path):
    columns = {
        "Encounter.mediaAsset0": FILES[::2],
        "Encounter.mediaAsset1": [*FILES[1:-1:2], ""],
        "MarkedIndividual.individualID": ANIMALS[::2],
        "Encounter.genus": "Equus",
        "Encounter.specificEpithet": "grevyi",
        **{f"Encounter.{part}": value for part, value in (("year", 2016), ("month", 1), ("day", 30))},
    }
    pd.DataFrame(columns).to_excel(create_files(tmp_path, EXPECTED) / "import.xlsx", index=False)
    listing = list_source(tmp_path)
    assert get_column(listing) == dict(list(EXPECTED.items())[:-1])
    assert listing.rows["group"].factorize()[0].tolist() == [index // 2 for index in range(23)]
    assert set(listing.rows["species"] + " " + listing.rows["day"]) == {"equus grevyi 2016-01-30"}


def test_animalclef_database_is_split_by_animal_with_its_datasets(tmp_path):
    records = [
        {
            "identity": f"{name}_{animal}" * (n < 2),
            "path": f"{name}/{animal}-{n}.jpg",
            "split": "database" if n < 2 else "query",
            "dataset": name,
        }
        for name in ("Lynx", "Turtle")
        for animal in range(10)
        for n in range(3)
    ]
    write_records(write_photos(tmp_path, [record["path"] for record in records]) / "metadata.csv", records)
    table = split_sources(tmp_path).table
    assert set(table["source"]) == {"Lynx", "Turtle"}
    assert {"train", "query", "gallery"} <= set(table["split"])


def test_split_column_with_separate_animals_is_selected(tmp_path):
    by_animal = ["train"] * 16 + ["test"] * 8
    columns = {"path": FILES, "unique_name": ANIMALS, "split-time": ["train", "test"] * 12, "split-geo": by_animal}
    write_records(create_files(tmp_path, EXPECTED) / "metadata.csv", columns)
    assert list_source(tmp_path).rows["split"].tolist() == by_animal
    write_records(tmp_path / "metadata.csv", columns | {"split-pose": by_animal[::-1]})
    with pytest.raises(InputError, match=r"'split-geo' and 'split-pose' differ.*split_column="):
        list_source(tmp_path)


def test_kaggle_download_is_read_from_its_training_table(tmp_path):
    create_files(tmp_path, [*(f"train/{file}" for file in FILES), *(f"test/t{index}.jpg" for index in range(30))])
    write_records(tmp_path / "train.csv", {"Image": FILES, "Id": ANIMALS})
    write_records(tmp_path / "sample_submission.csv", [{"Image": "t0.jpg", "Id": "a0 a1"}])
    listing = list_source(tmp_path)
    assert (listing.rows["identity"].tolist(), len(listing.skipped)) == (ANIMALS, 30)
    assert "not used: test (30 photos). these files are not used: sample_submission.csv." in listing.text


def test_directories_give_split_that_table_lacks(tmp_path):
    splits = ["train"] * 16 + ["test"] * 8
    create_files(tmp_path, [f"{split}_images/{file}" for split, file in zip(splits, FILES, strict=True)])
    write_records(tmp_path / "labels.csv", {"file": FILES, "id": ANIMALS})
    assert list_source(tmp_path).rows["split"].tolist() == splits


def test_tables_beside_directories_add_fields_by_photo_and_by_animal(tmp_path):
    create_files(tmp_path, NESTED)
    write_records(tmp_path / "events.csv", {"file": FILES, "event_id": ENCOUNTERS, "label": [0, 1] * 12})
    write_records(tmp_path / "animals.csv", {"id": ANIMALS[::4], "date": "2011-01-01", "group": "herd"})
    write_records(tmp_path / "costs.csv", {"item": ["food"], "price": [3]})
    (tmp_path / "train.txt").write_text("\n".join(FILES[:16]))
    (tmp_path / "test.txt").write_text("a4\na5\n")
    listing = list_source(tmp_path)
    rows = listing.rows.loc[list(NESTED)]
    assert get_column(listing) == NESTED
    assert (rows["group"].tolist(), rows["split"].tolist()) == (ENCOUNTERS, ["train"] * 16 + ["test"] * 8)
    assert set(rows["day"] + rows["meta.date"] + rows["meta.group"]) == {"2011-01-01herd"}
    assert listing.notes[-1] == "these files are not used: costs.csv."


def test_photo_tables_are_combined_only_if_they_agree(tmp_path):
    write_records(create_files(tmp_path, EXPECTED) / "labels.csv", {"file": FILES, "id": ANIMALS})
    write_records(tmp_path / "visits.csv", {"file": FILES[:20], "id": ANIMALS[:20], "visit": ENCOUNTERS[:20]})
    assert list_source(tmp_path).rows["group"].tolist() == [*ENCOUNTERS[:20], *[""] * 4]
    write_records(tmp_path / "old.csv", {"file": FILES, "id": ANIMALS[::-1]})
    with pytest.raises(InputError, match="several photo tables that differ"):
        list_source(tmp_path)


def test_lists_divide_test_directory_into_queries_and_gallery(tmp_path):
    create_files(tmp_path, ["train/Rex/a b.jpg", "test/Tom/a b.jpg", "test/Tom/c.jpg"])
    (tmp_path / "list_query.txt").write_text("Tom/a b.jpg\n")
    (tmp_path / "list_gallery.txt").write_text("Tom/c.jpg\n")
    assert list_source(tmp_path).rows["split"].tolist() == ["query", "gallery", "train"]


def test_constant_event_column_is_not_group(tmp_path):
    write_records(create_files(tmp_path, EXPECTED) / "t.csv", {"file": FILES, "name": ANIMALS, "event": "intake"})
    assert set(list_source(tmp_path).rows["group"]) == {""}


def test_table_of_predictions_does_not_replace_directories(tmp_path):
    write_records(create_files(tmp_path, NESTED) / "t.csv", {"file": FILES, "prediction": ANIMALS[1:] + ANIMALS[:1]})
    assert get_column(list_source(tmp_path)) == NESTED


def test_table_of_pairs_does_not_replace_directories(tmp_path):
    write_records(tmp_path / "pairs.csv", {"img1": FILES[:-1], "img2": FILES[1:], "label": ([0, 1] * 12)[1:]})
    listing = list_source(create_files(tmp_path, NESTED))
    assert get_column(listing) == NESTED
    assert listing.notes[-1] == "these files are not used: pairs.csv."


def test_column_that_contradicts_directories_requires_option(tmp_path):
    write_records(create_files(tmp_path, NESTED) / "labels.csv", {"Datei": FILES, "Tier": ENCOUNTERS})
    with pytest.raises(InputError, match="identity_column=Tier"):
        list_source(tmp_path)
    assert get_column(list_source(tmp_path, "identity_column=none")) == NESTED


def test_dogreid_tables_are_joined_by_animal_and_video(tmp_path):
    keys = {"DOG_ID": ANIMALS, "VIDEO_ID": STEMS}
    closed_set = ["train"] * 16 + ["query", "query", "gallery", "gallery"] * 2
    splits = {"SPLIT_OPEN_SET": [*closed_set[:20], *["query"] * 4], "SPLIT_CLOSED_SET": closed_set}
    paths = [f"Images/{dog}/{dog}-{video}.jpg" for dog, video in zip(ANIMALS, STEMS, strict=True)]
    write_records(create_files(tmp_path, paths) / "splits.csv", keys | {"GROUP": ENCOUNTERS} | splits)
    write_records(tmp_path / "bounding_boxes.csv", keys | {"x_top_left": 1, "y_top_left": 2, "width": 300, "height": 4})
    write_records(tmp_path / "breeds.csv", {"DOG_ID": ANIMALS[::4], "BREED": "pug"})
    rows = list_source(tmp_path).rows.loc[paths]
    assert (rows["group"].tolist(), rows["split"].tolist()) == (ENCOUNTERS, closed_set)
    assert rows[[*BOX_COLUMNS, "meta.BREED"]].drop_duplicates().values.tolist() == [[1, 2, 301, 6, "pug"]]


@pytest.mark.parametrize(
    "names",
    [("Cows-training", "Cows-testing"), ("train2020", "test2020"), ("Train", "Test_datasets"), ("trainA", "testA")],
)
def test_split_directories_may_have_other_words(tmp_path, names):
    create_files(tmp_path, [f"{names[0]}/Rex/a.jpg", f"{names[0]}/Night Train/a.jpg", f"{names[1]}/Tom/a.jpg"])
    rows = list_source(tmp_path).rows
    assert dict(zip(rows["identity"], rows["split"], strict=True)) == {
        "Rex": "train",
        "Night Train": "train",
        "Tom": "test",
    }


def test_directories_outside_published_split_are_reported(tmp_path):
    names = {"bounding_box_train": (2, 7), "bounding_box_test": (1, 3), "query": (1, 3), "gt_bbox": (1, 2)}
    create_files(tmp_path, [f"M/{name}/{n:04}_c1s1_01_00.jpg" for name, numbers in names.items() for n in numbers])
    listing = list_source(create_files(tmp_path, ["M/gt_query/0001_good.mat"]))
    assert (len(listing.rows), len(listing.skipped)) == (6, 2)
    assert "not used: M/gt_bbox (2 photos). these files are not used: M/gt_query/0001_good.mat." in listing.text


def test_mask_directory_is_not_read(tmp_path):
    listing = list_source(create_files(tmp_path, [*NESTED, *(path.replace("images", "masks") for path in NESTED)]))
    assert get_column(listing) == NESTED
    assert "masks (24 photos)" in listing.text


def write_box_table(root, columns):
    for file in FILES[:5]:
        write_photo(root / file, size=(400, 200))
    return write_records(root / "labels.csv", {"file": FILES[:5], "id": "Rex"} | columns)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"bbox": "[200, 20, 160, 80]"}, ""),
        ({"bbox": "200 20 360 100"}, ""),
        ({"x": 0.7, "y": 0.3, "w": 0.4, "h": 0.4}, ""),
        ({"x_center": 280, "y_center": 60, "width": 160, "height": 80}, ""),
        ({"x": 50, "y": 10, "width": 40, "height": 40, "original_width": 400}, ""),
        ({"x (%)": 50, "y (%)": 10, "w (%)": 40, "h (%)": 40}, ""),
        ({"x": 2000, "y": 200, "w": 1600, "h": 800, "image_width": 4000, "image_height": 2000}, ""),
        ({"a": 50, "b": 10, "c": 90, "d": 50}, ",box_column=a+b+c+d,box_format=xyxy,box_units=percent"),
    ],
)
def test_box_format_and_units_are_inferred(tmp_path, columns, options):
    table = read_sources(f"{write_box_table(tmp_path, columns)}{options}").table
    assert table[BOX_COLUMNS].to_numpy().tolist() == [[0.5, 0.1, 0.9, 0.5]] * 5


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"bbox": "50 10 40 40"}, "box_units=percent"),
        ({"bbox": "200 100 300 150"}, "box_format=xyxy .* ,box_format=cxcywh"),
        ({"bbox": "200 20 160 80", "rotation": 90}, "angle_column=rotation"),
        ({"bbox": "200 20 160 80", "theta": "left"}, "is not an angle"),
    ],
)
def test_ambiguous_boxes_require_option(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        list_source(write_box_table(tmp_path, columns))


@pytest.mark.parametrize(("columns", "options"), [({"theta": math.pi / 2}, ""), ({"turn": 90}, "angle_column=turn")])
def test_box_rotation_is_read_in_radians(tmp_path, columns, options):
    listing = list_source(write_box_table(tmp_path, {"bbox": "200 20 160 80"} | columns), options)
    assert listing.rows["box_angle"].tolist() == pytest.approx([math.pi / 2] * 5)


def test_encoding_note_shows_name_and_option_corrects_it(tmp_path):
    (create_files(tmp_path, ["a.jpg"]) / "labels.csv").write_bytes("path,name\na.jpg,Růža\n".encode("cp1250"))
    listing = list_source(tmp_path)
    assert f"which gives {list_animals(listing)[0]!r}. If that is wrong" in listing.text
    assert list_animals(list_source(tmp_path, "encoding=cp1250")) == ["Růža"]
    with pytest.raises(InputError, match="cannot be decoded with encoding=utf-8"):
        list_source(tmp_path, "encoding=utf-8")
    with pytest.raises(InputError, match="must name a text encoding"):
        list_source(tmp_path, "encoding=czech")


def write_coco(path, annotations, categories, **image_fields):
    images = [{"id": n, "file_name": file, "width": 400, "height": 200} | image_fields for n, file in enumerate(FILES)]
    categories = [{"id": index, "name": name} for index, name in enumerate(categories)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def test_table_of_animals_precedes_coco_body_parts(tmp_path):
    write_records(create_files(tmp_path, EXPECTED) / "metadata.csv", {"file": FILES, "identity": ANIMALS})
    annotations = [{"image_id": n, "category_id": part} for n in range(24) for part in range(3)]
    write_coco(tmp_path / "annotations.json", annotations, ["turtle", "flipper", "head"])
    assert get_column(list_source(tmp_path)) == EXPECTED


def test_coco_annotations_give_names_boxes_and_species(tmp_path):
    annotations = [
        {"id": n, "image_id": n, "category_id": 0, "name": name, "bbox": [200, 20, 160, 80], "theta": 0.5 * n}
        | {"segmentation": [[1, 2]], "viewpoint": "left", "individual_ids": [1, 2]}
        for n, name in enumerate([*ANIMALS[:-1], "____"])
    ]
    json_path = tmp_path / "annotations/instances_train2020.json"
    write_coco(json_path, annotations, ["zebra_plains"], date_captured="2015-03-01 14:00:00")
    (tmp_path / "annotations/instances_val2020.json").write_text('{"images": [], "annotations": []}')
    create_files(tmp_path, [f"images/train2020/{file}" for file in FILES])
    for location in (tmp_path, json_path):
        rows = list_source(location).rows
        assert rows["identity"].tolist() == [*ANIMALS[:-1], "unknown"]
        assert rows["path"].tolist() == [f"{tmp_path}/images/train2020/{file}" for file in FILES]
        values = rows.iloc[1][[*BOX_COLUMNS, "box_angle", "species", "day", "meta.viewpoint"]].tolist()
        assert values == pytest.approx([0.5, 0.1, 0.9, 0.5, 0.5, "zebra_plains", "2015-03-01", "left"])


def test_coco_categories_may_be_animals(tmp_path):
    annotations = [{"id": n, "image_id": n, "category_id": n // 4} for n in range(24)]
    write_coco(create_files(tmp_path, EXPECTED) / "_annotations.coco.json", annotations, ANIMALS[::4])
    assert get_column(list_source(tmp_path)) == EXPECTED


def test_coco_body_parts_give_one_box_per_animal(tmp_path):
    annotations = [
        {"image_id": n, "category_id": part, "bbox": [0, 0, size, size], "attributes": {"identity": name}}
        for n, name in enumerate(ANIMALS)
        for part, size in enumerate((20, 200))
    ]
    listing = list_source(write_coco(create_files(tmp_path, EXPECTED) / "a.json", annotations, ["head", "turtle"]))
    assert (listing.rows["identity"].tolist(), set(listing.rows["box_bottom"])) == (ANIMALS, {1})


@pytest.mark.parametrize("null_value", ["", "NA"])
def test_camtrap_package_joins_media_and_event_observations(tmp_path, null_value):
    minutes = {"a": 0, "b": 1, "c": 10, "d": 20, "e": 30}
    media = [
        {"mediaID": name, "deploymentID": "d1", "timestamp": f"2021-05-31T23:{minute:02}:00-02:00"}
        | {"filePath": f"https://example.org/{name}/file", "fileName": f"{name}.jpg", "fileMediatype": "image/jpeg"}
        for name, minute in minutes.items()
    ]
    event = {"deploymentID": "d1", "eventStart": "2021-06-01T01:00:00Z", "eventEnd": "2021-06-01T01:01:00Z"}
    box = {"bboxX": 0.1, "bboxY": 0.2, "bboxWidth": 0.4, "bboxHeight": 0.3}
    observations = [
        {"observationID": 1, "eventID": "E1", "individualID": "L1", "scientificName": "Lynx lynx"} | event,
        {"observationID": 2, "eventID": "E2", "individualID": "L2", "mediaID": "c", "deploymentID": "d1"} | box,
        {"observationID": 3, "eventID": "E3", "mediaID": "d", "deploymentID": "d1"},
    ]
    write_records(create_files(tmp_path, [f"media/{name}.jpg" for name in minutes]) / "media.csv", media)
    write_records(tmp_path / "observations.csv", observations, na_rep=null_value)
    (tmp_path / "datapackage.json").write_text("{}")
    for location in (tmp_path, tmp_path / "datapackage.json"):
        rows = list_source(location).rows
        assert rows["identity"].to_dict() == {
            f"media/{n}.jpg": a for n, a in zip(minutes, ["L1", "L1", "L2", "", ""], strict=True)
        }
        assert (rows["group"].tolist()[:3], set(rows["day"])) == (["e1", "e1", "e2"], {"2021-05-31"})
        assert rows.loc["media/c.jpg", BOX_COLUMNS].tolist() == pytest.approx([0.1, 0.2, 0.5, 0.5])
        assert rows.loc["media/a.jpg", "species"] == "lynx lynx"
