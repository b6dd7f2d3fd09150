"""Placeholders, equal names, and path patterns."""

import pytest

from petreid import InputError
from tests.data.datasets import get_identities, read_sources, split_sources, write_animal_photos
from tests.data.listings import create_files, get_column, list_animals, list_source, write_records

CODES = [f"w{number:03}" for number in range(8)]
NAMES = ["Bella", "Coco", "Luna", "Max", "Milo", "Nala", "Rex", "Tom"]


@pytest.fixture(params=["table", "directories"])
def write_counts(request, tmp_path):
    """A function that writes a source with the given number of photos per name."""

    def write(counts):
        names = [name for name, count in counts.items() for _ in range(count)]
        if request.param == "directories":
            return create_files(tmp_path, [f"{name}/{index}.jpg" for index, name in enumerate(names)])
        records = [{"Image": f"{index}.jpg", "Id": name} for index, name in enumerate(names)]
        write_records(tmp_path / "labels.csv", records)
        return create_files(tmp_path, [record["Image"] for record in records])

    return write


@pytest.mark.parametrize(
    ("animals", "placeholder", "count"),
    [
        *((NAMES, word, 2) for word in ("new_whale", "____", "-1", "Unidentified", "no-id", "_unknown cats", "???")),
        *((NAMES, word, 9) for word in ("NA", "None", "misc")),
        *((CODES, word, 1) for word in ("NA", "N_A", "-999", "NewWhale", "Unbekannt", "lynx_unknown")),
        ([str(number) for number in range(1, 9)], "0", 55),
        (CODES, "neurčeno", 40),
        (CODES, "0000", 40),
    ],
)
def test_placeholder_is_skipped_and_reported(write_counts, animals, placeholder, count):
    listing = list_source(write_counts(dict.fromkeys(animals, 3) | {placeholder: count}))
    assert list_animals(listing) == animals
    assert (listing.rows["animal"] == "unknown").sum() == count
    assert f"'{placeholder}' ({count} photo" in listing.text


@pytest.mark.parametrize(
    ("animals", "name", "count"),
    [
        (NAMES, "NA", 3),
        (NAMES, "unknown_7", 3),
        (NAMES, "New York", 3),
        (CODES, "new cat", 8),
        (CODES, "0", 4),
        (CODES, "w900", 40),
        (CODES, "Na", 3),
        (NAMES, "Nan", 9),
        (NAMES, "Mr Whiskers", 200),
    ],
)
def test_animal_that_resembles_placeholder_is_kept(write_counts, animals, name, count):
    assert name in list_animals(list_source(write_counts(dict.fromkeys(animals, 3) | {name: count})))


def test_animal_zero_with_many_photos_is_kept_and_reported(write_counts):
    listing = list_source(write_counts(dict.fromkeys("12345678", 4) | {"0": 35}))
    assert list_animals(listing) == list("012345678")
    assert "'0' has 35 photos" in listing.text


@pytest.mark.parametrize(("animals", "name"), [(NAMES, "leftover"), (CODES, "Bella")])
def test_oversized_name_in_another_style_requires_option(write_counts, animals, name):
    root = write_counts(dict.fromkeys(animals, 3) | {name: 40})
    with pytest.raises(InputError, match=f"'{name}' has 40 photos.*unknown={name}.*known={name}"):
        list_source(root)
    assert list_animals(list_source(root, f"unknown={name.upper()}+{animals[-1]}")) == animals[:-1]
    assert list_animals(list_source(root, f"known={name}")) == sorted([name, *animals])


def test_unquoted_na_of_r_is_missing_and_quoted_na_is_name(tmp_path):
    text = '"","file","name"\r\n"1","a.jpg",NA\r\n"2","b.jpg","NA"\r\n"3","c.jpg","A,NA,B"\r\n"4","d.jpg",NA'
    (create_files(tmp_path, [f"{stem}.jpg" for stem in "abcd"]) / "labels.csv").write_bytes(text.encode())
    assert list(get_column(list_source(tmp_path)).values()) == ["", "NA", "A,NA,B", ""]


def test_year_and_serial_number_is_not_date(tmp_path):
    names = [f"2023000{number}" for number in range(1, 7)]
    assert list_animals(list_source(create_files(tmp_path, [f"{name}/a.jpg" for name in names]))) == names


def test_placeholder_directory_may_have_subdirectories(tmp_path):
    create_files(
        tmp_path, [*(f"{name}/a.jpg" for name in NAMES), "unknown/a/1.jpg", "unknown/b/1.jpg", "Rex/unknown/1.jpg"]
    )
    listing = list_source(tmp_path)
    assert (list_animals(listing), get_column(listing)["Rex/unknown/1.jpg"]) == (NAMES, "Rex")


def test_saved_split_keeps_every_name_and_its_metadata(tmp_path):
    write_animal_photos(tmp_path / "set", [*range(9), "new_whale"])
    write_records(tmp_path / "set/sex.csv", {"id": range(9), "sex": "f"})
    table = split_sources(f"{tmp_path}/set,known=new_whale").table
    table.to_parquet(tmp_path / "split.parquet")
    assert "new_whale" in set(table["identity"])
    assert (
        split_sources(tmp_path / "split.parquet").table.drop(columns="reserved").equals(table.drop(columns="reserved"))
    )


@pytest.mark.parametrize("name", ["Re\tx", "Rex\x07", "\x00Rex", "Rex\tmale"])
def test_control_character_in_name_is_rejected(tmp_path, name):
    create_files(tmp_path, ["a.jpg", "b.jpg"])
    (tmp_path / "labels.csv").write_text(f"path,id\na.jpg,Rex\nb.jpg,{name}\n" + "a.jpg,Rex\n" * 20)
    with pytest.raises(InputError, match=r"Row 3 .* control character"):
        list_source(tmp_path)


@pytest.mark.parametrize("options", ["", "level=3"])
@pytest.mark.parametrize(
    "dates", [["2023Aug14", "2023Aug15"], ["2023-08-14", "2023_08_15"], ["14.08.2023", "15 Aug 2023"]]
)
def test_animals_below_dates_are_merged_with_groups_and_days(tmp_path, dates, options):
    create_files(tmp_path, [f"farm/{date}/{cow}/{n}.jpg" for date in dates for cow in CODES for n in range(2)])
    listing = list_source(tmp_path, options)
    assert list_animals(listing) == CODES
    assert set(listing.rows[["group", "day"]].itertuples(index=False)) == set(
        zip(dates, ["2023-08-14", "2023-08-15"], strict=True)
    )
    assert len(list_animals(list_source(tmp_path, "equal_names=different"))) == 16


@pytest.mark.parametrize(
    ("dates", "level", "days"),
    [(["2023/08/14", "2023/08/15"], 4, {"2023-08-14", "2023-08-15"}), (["August 2023", "2023-09"], 2, {""})],
)
def test_animals_below_months_or_nested_dates_are_merged(tmp_path, dates, level, days):
    create_files(tmp_path, [f"{date}/{cow}/a.jpg" for date in dates for cow in CODES])
    listing = list_source(tmp_path, f"level={level}")
    assert (list_animals(listing), set(listing.rows["day"])) == (CODES, days)


@pytest.mark.parametrize("video", ["MVI_000{}", "GX01000{}"])
def test_directory_of_camera_video_is_group(tmp_path, video):
    listing = list_source(create_files(tmp_path, [f"{name}/{video.format(n)}/a.jpg" for name in NAMES for n in (1, 2)]))
    assert (list_animals(listing), listing.rows["group"].nunique()) == (NAMES, 2)


def test_repeated_names_are_different_only_if_their_parents_contain_the_splits(tmp_path):
    records = [(split, parent, name) for split in ("train", "test") for parent in "AB" for name in NAMES]
    create_files(tmp_path / "outer", [f"{parent}/{split}/{name}/a.jpg" for split, parent, name in records])
    assert len(list_animals(list_source(tmp_path / "outer", "level=2"))) == 16
    create_files(tmp_path / "inner", [f"{split}/{parent}/{name}/a.jpg" for split, parent, name in records])
    with pytest.raises(InputError, match="equal_names=same"):
        list_source(tmp_path / "inner", "level=2")


@pytest.mark.parametrize(("test_count", "expected"), [(4, 6), (12, 18)])
def test_prefixed_numbers_are_different_animals_only_in_much_larger_test_split(tmp_path, test_count, expected):
    counts = {"train": 6, "test": test_count}
    create_files(tmp_path, [f"{split}/id_{n}/a.jpg" for split, count in counts.items() for n in range(count)])
    assert len(list_animals(list_source(tmp_path))) == expected


@pytest.mark.parametrize("template", ["cam{}/{}", "day {}/camera_1/{}", "{1}/cam{0}", "{1}/2024-01-0{0}/left"])
def test_cameras_above_or_below_animals_do_not_divide_them(tmp_path, template):
    create_files(tmp_path, [f"{template.format(number, name)}/a.jpg" for number in (1, 2) for name in NAMES])
    assert list_animals(list_source(tmp_path)) == NAMES


def test_names_repeated_under_unknown_directories_require_option(tmp_path):
    create_files(tmp_path, [f"{category}/{name}/a.jpg" for category in ("Contrast", "Random") for name in NAMES])
    with pytest.raises(InputError, match=r"8 names .* 'Bella' in Contrast and Random.*equal_names=same"):
        list_source(tmp_path, "level=2")
    assert list_animals(list_source(tmp_path, "level=2,equal_names=same")) == NAMES
    assert "Random/Bella" in list_animals(list_source(tmp_path, "level=2,equal_names=different"))


def test_numbers_below_videos_require_option(tmp_path):
    create_files(tmp_path, [f"video_{video}/{track}/a.jpg" for video in (1, 2) for track in range(4)])
    with pytest.raises(InputError, match="'0' in video_1 and video_2"):
        list_source(tmp_path)
    assert set(list_source(tmp_path, "equal_names=same").rows["group"]) == {"video_1", "video_2"}


def test_directories_below_dates_of_several_parents_require_level(tmp_path):
    create_files(tmp_path, [f"{farm}/2024-01-05/{farm}{name}/a.jpg" for farm in "AB" for name in NAMES])
    with pytest.raises(InputError, match="such as A/2024-01-05/ABella, add ,level=3"):
        list_source(tmp_path)


def test_date_directories_without_animals_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"no animal labels.*level=1"):
        list_source(create_files(tmp_path, ["2024-01-05/a.jpg", "2024-01-06/a.jpg"]))


def test_renumbered_test_animals_are_different_animals(tmp_path):
    write_animal_photos(tmp_path / "train", range(6), tag="train")
    write_animal_photos(tmp_path / "test", range(12), tag="test")
    table = split_sources(tmp_path).table
    assert get_identities(table, "train", "val") == {f"train/{number}" for number in range(6)}
    assert table.loc[table["split"].isin(["query", "gallery"]), "identity"].nunique() == 12
    assert read_sources(f"{tmp_path},equal_names=same").table["identity"].nunique() == 12


def test_fewer_renumbered_test_animals_require_option(tmp_path):
    counts = {"train": 9, "query": 4, "gallery": 4}
    create_files(tmp_path, [f"{split}/{n}_c1s1_0.jpg" for split, count in counts.items() for n in range(count)])
    with pytest.raises(InputError, match="both numbered from 0"):
        list_source(tmp_path)
    assert len(list_animals(list_source(tmp_path, "equal_names=different"))) == 13


def test_market_names_in_two_sets_require_option(tmp_path):
    create_files(tmp_path, [f"{site}/{n}_c{camera}s1_0.jpg" for site in "AB" for n in range(5) for camera in (1, 2)])
    with pytest.raises(InputError, match="equal_names=different"):
        list_source(tmp_path)


@pytest.mark.parametrize(
    ("header", "names", "expected"), [("dataset", [1, 2, 3], 6), ("dataset", NAMES, 8), ("source", NAMES, 8)]
)
def test_source_column_separates_only_numbers_of_datasets(tmp_path, header, names, expected):
    records = [{"path": f"{source}{name}.jpg", "id": name, header: source} for source in "AB" for name in names]
    create_files(tmp_path, [record["path"] for record in records])
    assert len(list_animals(list_source(write_records(tmp_path / "labels.csv", records)))) == expected


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("{identity}_{date}_*", "x/Rex_2024-01-05_7.JPG", {"identity": "Rex", "day": "2024-01-05"}),
        ("{group}/{animal} (*)", "Trip A/Mama Kali (2).jpg", {"identity": "Mama Kali", "group": "trip a"}),
        ("{species}/**/{identity}/", "Dogs/Rex/a.jpg", {"identity": "Rex", "species": "dog"}),
        (
            "{date}_{group}_*",
            "12/20250401093214_93754_18.jpg",
            {"identity": "12", "group": "93754", "day": "2025-04-01"},
        ),
        ("{identity}_*", "cats/Rex_1.jpg", {"identity": "Rex", "species": "cat"}),
        (r"(?P<identity>\w+)_\d+\.jpg", "Mama_Kali_01.jpg", {"identity": "Mama_Kali"}),
    ],
)
def test_pattern_extracts_labels_from_path(tmp_path, pattern, path, expected):
    row = list_source(create_files(tmp_path, [path]), f"pattern={pattern}").rows.iloc[0]
    assert row[list(expected)].to_dict() == expected


def test_pattern_labels_table_and_reports_unmatched_photos(tmp_path):
    paths = ["Rex_1.jpg", "Tom_1.jpg", "cover.jpg"]
    table_path = write_records(create_files(tmp_path, paths) / "visits.csv", {"file": paths, "visit": ["a", "b", "c"]})
    for location in (tmp_path, table_path):
        listing = list_source(location, "pattern={identity}_*")
        assert get_column(listing) == {"Rex_1.jpg": "Rex", "Tom_1.jpg": "Tom", "cover.jpg": ""}
        assert get_column(listing, "group")["Tom_1.jpg"] == "b"
        assert "does not match 1 photo, such as cover.jpg" in listing.text


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{idenity}_*", "Did you mean 'identity'"),
        ("*.jpg", "at least one of"),
        ("(?P<identity>", "is invalid"),
        ("{identity}-*", "no photo's path, such as Rex/a_1.jpg"),
        ("{date}_*", "Rex/a_1.jpg with pattern.* is not a date"),
    ],
)
def test_invalid_pattern_error_names_cause(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        list_source(create_files(tmp_path, ["Rex/a_1.jpg"]), f"pattern={pattern}")


@pytest.mark.parametrize(("names", "animal_count"), [(CODES, 8), (NAMES, 9)], ids=["codes", "given names"])
def test_misspelled_species_does_not_divide_a_coded_animal(tmp_path, names, animal_count):
    records = [{"image": f"{name}{index}.jpg", "id": name, "species": "orca"} for name in names for index in range(3)]
    records[0]["species"] = "orka"
    write_records(tmp_path / "labels.csv", records)
    rows = list_source(create_files(tmp_path, [record["image"] for record in records])).rows
    assert rows["identity"].nunique() == animal_count
    assert (rows.groupby("identity")["species"].nunique() == 1).all()
