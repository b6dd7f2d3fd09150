"""Layout detection on generated trees that mimic the public datasets and users' directories."""

import json
import unicodedata

import pytest

from petreid import InputError
from tests.data.datasets import (
    get_identities,
    get_labels,
    read_sources,
    split_sources,
    write_animal_photos,
    write_photo,
    write_photos,
)


def count_by_split(table):
    return {split: (len(rows), rows["identity"].nunique()) for split, rows in table.groupby("split")}


def test_mpdd_keeps_published_split(real_data):
    table = split_sources(real_data / "MPDD").table
    assert (len(table), table["identity"].nunique()) == (1657, 191)
    assert count_by_split(table) == {"train": (828, 76), "val": (204, 19), "query": (104, 96), "gallery": (521, 96)}
    assert get_labels(table, real_data / "MPDD/pytorch")["query/146_c1_s3_1.jpg"] == "146"


def test_lion_data_uses_val_as_test(real_data):
    table = split_sources(real_data / "Lion_Data_Zero").table
    assert (len(table), table["identity"].nunique()) == (740, 94)
    assert get_identities(table, "query") == {path.name for path in (real_data / "Lion_Data_Zero/val").iterdir()}
    assert len(get_identities(table, "query")) == 19


TREES = {
    "directory per animal": {
        "007/a.JPG": "007",
        "7/a.jpeg": "7",
        "NA/a.png": "NA",
        "Val/a.jpg": "Val",
        "小白 2/猫 1.jpg": "小白 2",
        "None/old/a.jpg": "None",
        "None/b.jpg": "None",
    },
    "dogfacenet": {"x/after_4_bis/0/0.0.jpg": "0", "x/after_4_bis/0/5.1.jpg": "0", "x/after_4_bis/1/1.0.jpg": "1"},
    "friesian": {"2yizcfbkuv/1/a.jpg": "1", "2yizcfbkuv/89/b.jpg": "89"},
    "flat market": {"0002_c1s1_000451_03.jpg": "0002", "0007_c2s3_070952_01.jpg": "0007"},
    "stoat": {"S/train/3_CREK_0.jpg": "3", "S/train/4_FC01_1_x.jpg": "4", "S/query/60_-1_2_IMG_7_1_2.jpg": "60"},
    "market by camera": {"a/1_c1s1_0.jpg": "1", "a/2_c1s1_0.jpg": "2", "b/1_c2s1_0.jpg": "1", "b/2_c2s1_0.jpg": "2"},
    "market names in animal directories": {"Rex/1_c1s1_0.jpg": "Rex", "Tom/2_c1s1_0.jpg": "Tom"},
    "species above": {"cats/12/a.jpg": "cats/12", "dogs/12/a.jpg": "dogs/12", "dogs/Rex/a.jpg": "Rex"},
    "visits below": {"Rex/2024-01-05/a.jpg": "Rex", "Rex/2024-02-01/a.jpg": "Rex", "Tom/visit 1/a.jpg": "Tom"},
    "splits below": {"Rex/train/a.jpg": "Rex", "Rex/test/b.jpg": "Rex", "Tom/train/a.jpg": "Tom"},
    "dates as file names": {f"{animal}/0{day}_01_2024.jpg": animal for animal in ("Rex", "Tom") for day in (5, 6)},
    "numbered file names": {f"{animal}/00{n}_{animal}_2024.jpg": animal for animal in ("Rex", "Tom") for n in (1, 2)},
    "numbered, splits below": {f"{animal}/test/{n}_{animal}_24.jpg": animal for animal in "ABCDE" for n in (1, 2)},
    "a cat called Val, with visits": {f"{animal}/2024-01-05/a.jpg": animal for animal in ("Rex", "Tom", "Val")},
    "microchips": {f"98512000123456{n}/a.jpg": f"98512000123456{n}" for n in range(2)},
    "one animal with a subdirectory": {"Rex/a.jpg": "Rex", "Rex/edited/b.jpg": "Rex"},
    "batches": {f"batch {n // 5}/pet{n}/a.jpg": f"pet{n}" for n in range(10)},
}


@pytest.mark.parametrize("expected", TREES.values(), ids=TREES)
@pytest.mark.parametrize("wrapper", ["", "Downloads/archive (1)"])
def test_read_directories_finds_animals_at_any_depth(tmp_path, expected, wrapper):
    root = write_photos(tmp_path / wrapper, expected)
    actual = get_labels(read_sources(tmp_path).table, root)
    assert {path: name.removeprefix(f"{wrapper}/") for path, name in actual.items()} == expected


@pytest.mark.parametrize(
    ("same_group", "other_group"),
    [
        (["00_aibang/00_v001_f000010.jpg", "00_aibang/00_v001_f000020.jpg"], "00_aibang/00_v002_f000010.jpg"),
        (["000/000C01T000F000.jpg", "000/000C01T000F001.jpg"], "000/000C01T001F000.jpg"),
        (["train/218/5_leftphoto.jpg", "train/218/5_rightphoto.jpg"], "train/218/6_leftphoto.jpg"),
        (["Rex/2024-01-05/a.jpg", "Rex/2024-01-05/b.jpg"], "Rex/2024-01-06/a.jpg"),
    ],
    ids=["ipanda", "polar bear", "nyala", "visits"],
)
def test_read_directories_groups_photos_by_sighting(tmp_path, same_group, other_group):
    (tmp_path / "animal_db.csv").write_text("id,name,sex,zoo,tracklets\n0,Vera,f,Nuremberg,2\n")
    table = read_sources(write_photos(tmp_path, [*same_group, other_group])).table
    groups = get_labels(table, tmp_path, "group")
    assert table["identity"].nunique() == 1
    assert groups[same_group[0]] == groups[same_group[1]] != groups[other_group]


def test_sea_star_names_determine_species(tmp_path):
    table = read_sources(write_photos(tmp_path, ["s/Anau14/IMG_1.jpg", "s/Asru76/IMG_2.jpg"])).table
    assert sorted(table["species"]) == ["anthenea australiae", "asterias rubens"]


def test_cat_individuals_nested_copies_do_not_conflict_with_originals(tmp_path):
    write_animal_photos(tmp_path, ["0001", "0002", "0003"])
    write_animal_photos(tmp_path / "0001", ["0002"])
    photos = read_sources(tmp_path)
    assert photos.table["identity"].value_counts().to_dict() == {"0001": 3, "0002": 3, "0003": 3}
    assert {file.path for file in photos.skipped} == {str(path) for path in tmp_path.glob("0001/0002/*")}


def test_stoat_uses_same_photos_as_query_and_gallery(tmp_path):
    write_photos(tmp_path, [f"train/{animal}_CREK_{n}.jpg" for animal in range(6) for n in range(2)])
    for name in (f"{animal}_P164_{n}.jpg" for animal in (10, 11) for n in range(2)):
        write_photo(tmp_path / "query" / name, seed=name)
        write_photo(tmp_path / "gallery" / name, seed=name)
    assert count_by_split(split_sources(tmp_path).table) == {
        "train": (8, 4),
        "val": (4, 2),
        "query": (4, 2),
        "gallery": (4, 2),
    }


def test_read_dogfacenet_applies_split_lists(tmp_path):
    write_animal_photos(tmp_path / "after_4_bis", range(9))
    (tmp_path / "classes_train.txt").write_text("".join(f"{dog}\n" * 3 for dog in range(6)))
    (tmp_path / "classes_test.txt").write_text("6\n6\n7\n8\n")
    assert get_identities(split_sources(tmp_path).table, "query") == {"6", "7", "8"}


def test_read_petface_supports_one_query_and_one_gallery_photo(tmp_path):
    for species in ("cat", "dog"):
        names = [f"{species}/{animal:06}/{n:02}.png" for animal in range(9) for n in range(3)]
        write_photos(tmp_path / "PetFace/images", names)
        (list_directory := tmp_path / "PetFace/split" / species).mkdir(parents=True)
        (list_directory / "train.csv").write_text("filename,label\n" + "".join(f"{name},0\n" for name in names[:11]))
        (list_directory / "reidentification.csv").write_text(f"filename,label\n{names[11]},3\n")
        (list_directory / "val.txt").write_text("\n".join(names[12:18]))
        (list_directory / "test.txt").write_text("\n".join(names[18:]))
    table = split_sources(f"{tmp_path},species=dog,queries=one,gallery=one").table
    assert count_by_split(table) == {"train": (12, 4), "val": (6, 2), "query": (3, 3), "gallery": (3, 3)}
    assert get_identities(table, "val") == {"dog/000004", "dog/000005"}
    assert read_sources(tmp_path).table["identity"].nunique() == 18


def test_read_atrw_uses_reid_crops_and_test_ground_truth(tmp_path):
    write_photos(tmp_path, [f"atrw_reid_train/train/{n:06}.jpg" for n in range(12)])
    write_photos(
        tmp_path, [f"atrw_{task}_test/test/{n:06}.jpg" for n in range(20, 28) for task in ("reid", "detection")]
    )
    (tmp_path / "reid_list_train.csv").write_text("".join(f"{n // 2},{n:06}.jpg\n" for n in range(12)))
    assert "without the test tigers" in read_sources(tmp_path).notes[0]
    ground_truth = [
        {"imgid": n, "entityid": 50 + n // 4, "query": "multi", "frame": [1, n // 2, n]} for n in range(20, 28)
    ]
    (tmp_path / "gt_test_plain.json").write_text(json.dumps(ground_truth))
    table = split_sources(tmp_path).table
    assert get_identities(table, "query") == {"55", "56"}
    assert table["group"].nunique() == 4
    assert table["path"].str.contains("atrw_reid_").sum() == 20


def test_wildlife_reid_10k_is_split_again_and_keeps_datasets_as_sources(tmp_path):
    lines = ["identity,path,date,orientation,species,split,dataset,cluster_id"]
    for name, species in (("MPDD", "dog"), ("ATRW", "tiger")):
        for animal in range(10):
            for n, split in enumerate(("train", "train", "test")):
                write_photo(tmp_path / (path := f"images/{name}/{animal}_{n}.jpg"))
                lines.append(f"{name}_{animal},{path},,,{species},{split},{name},")
    (tmp_path / "metadata.csv").write_text("\n".join(lines))
    result = split_sources(tmp_path)
    assert set(result.table["source"]) == {"MPDD", "ATRW"}
    assert not get_identities(result.table, "query", "gallery") & get_identities(result.table, "train", "val")
    assert any("split again" in note for note in result.notes)


def test_file_scan_ignores_system_and_non_photo_files(tmp_path):
    write_animal_photos(tmp_path, ["Rex", "Tom"])
    write_photos(tmp_path, ["__MACOSX/Rex/a.jpg", "Rex/._0.jpg", ".thumbnails/a.jpg", "runs/figures/a.png"])
    for name in (".DS_Store", "Rex/Thumbs.db", "Rex/notes.txt", "runs/petreid.json", "costs.csv", "broken.xlsx"):
        (tmp_path / name).write_text("a,b\n1,2,3\n")
    (tmp_path / "Rex/loop").symlink_to(tmp_path)
    photos = read_sources(tmp_path)
    assert (len(photos.table), photos.skipped) == (6, [])


def test_read_directories_normalizes_decomposed_accents(tmp_path):
    write_photos(tmp_path, ["train/Zoé/a.jpg", unicodedata.normalize("NFD", "test/Zoé/b.jpg")])
    assert set(read_sources(tmp_path).table["identity"]) == {"Zoé"}


@pytest.mark.parametrize("name", ["IMG_0001.jpg", "20240105_120000_1.jpg", "2024_01_05_1.jpg", "05_01_2021.jpg"])
def test_read_directories_does_not_parse_camera_filenames_as_identities(tmp_path, name):
    with pytest.raises(InputError, match="have no animal labels"):
        read_sources(write_photos(tmp_path, [name, name.replace("1.jpg", "2.jpg")]))


def test_read_directories_rejects_names_differing_in_case(tmp_path):
    with pytest.raises(InputError, match="'Bella' and 'bella' differ only in case or punctuation"):
        read_sources(write_photos(tmp_path, ["train/Bella/a.jpg", "test/bella/b.jpg"]))


def test_read_directories_rejects_mixed_layouts(tmp_path):
    write_photos(tmp_path, [f"dogs/train/{n}_c1s1_0.jpg" for n in range(9)])
    with pytest.raises(InputError, match="none does in lions/Ayo"):
        read_sources(write_photos(tmp_path, ["lions/Ayo/a.jpg", "lions/Ayo/b.jpg"]))


def test_read_directories_requires_level_for_ambiguous_depth(tmp_path):
    write_photos(tmp_path, [f"{outer}/{inner}/a.jpg" for outer in "AB" for inner in "xy"])
    with pytest.raises(InputError, match=r"level=1 .* A/x, add ,level=2"):
        read_sources(tmp_path)
    assert set(read_sources(f"{tmp_path},level=1").table["identity"]) == {"A", "B"}
    assert read_sources(f"{tmp_path},level=2").table["identity"].nunique() == 4


def test_read_directories_rejects_collection_among_animals(tmp_path):
    write_animal_photos(tmp_path, "ABCDEF")
    write_animal_photos(tmp_path / "new", "GH")
    with pytest.raises(InputError, match="new/G"):
        read_sources(tmp_path)


@pytest.mark.parametrize("parents", [["export"], ["cats", "dogs"]])
def test_read_directories_does_not_treat_dated_animals_as_sightings(tmp_path, parents):
    write_photos(
        tmp_path,
        [f"{directory}/2024-01-0{day} {directory} {day}/a.jpg" for directory in parents for day in range(1, 6)],
    )
    with pytest.raises(InputError, match="level=2"):
        read_sources(tmp_path)
    assert read_sources(f"{tmp_path},level=2").table["identity"].nunique() == 5 * len(parents)
