import shutil
from dataclasses import replace
from random import Random

import pandas as pd
import pytest

from petreid import InputError
from petreid.config.sections import SplitSettings
from petreid.data.splits import split_photos
from tests.data.datasets import get_identities, read_sources, split_sources, write_animal_photos, write_photo

TEST_SPLITS = ("query", "gallery")


def get_training_rows(table):
    rows = table[~table["split"].isin(TEST_SPLITS)]
    return rows[["digest", "split", "group"]].fillna("").assign(animal=rows["identity"].factorize()[0]).values.tolist()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """120 animals with alphabetic or numeric names and 1 to 6 photos. A third of them have sighting groups."""
    root, rng = tmp_path_factory.mktemp("dataset"), Random(0)
    for animal in range(120):
        name = str(animal) if animal % 2 else "".join(rng.choices("abcdefgh", k=8))
        for number in range(rng.randint(1, 6)):
            file = f"{rng.randint(1, 3)}_leftphoto{number}.jpg" if animal % 3 == 0 else f"{number}.jpg"
            write_photo(root / name / file, seed=f"{name} {number}")
    return read_sources(root)


def filter_photos(photos, mask):
    return replace(photos, table=photos.table[mask])


@pytest.mark.parametrize("seed", range(24))
def test_split_invariants_hold_for_random_datasets_and_settings(dataset, seed):
    rng = Random(seed)
    names = rng.sample(sorted(set(dataset.table["identity"])), rng.randint(20, 120))
    photos = filter_photos(dataset, dataset.table["identity"].isin(names))
    queries = ("half", "one", "all")[seed % 3]
    table = split_photos(photos, SplitSettings(seed=seed, queries=queries, test=rng.uniform(0.1, 0.5))).table

    identity_sets = get_identities(table, "train"), get_identities(table, "val"), get_identities(table, *TEST_SPLITS)
    assert sorted(name for identities in identity_sets for name in identities) == sorted(names)
    table["unit"] = table["group"].fillna(table["digest"])
    query, gallery, val = (table[table["split"] == split] for split in ("query", "gallery", "val"))
    assert val.groupby("identity")["unit"].nunique().min() > 1
    if queries == "all":
        assert query["digest"].tolist() == gallery["digest"].tolist()
        return
    assert table["digest"].is_unique
    assert not set(query["unit"]) & set(gallery["unit"])
    assert set(query["identity"]) <= set(gallery["identity"])
    for name, rows in table[table["split"].isin(TEST_SPLITS)].groupby("identity"):
        animal_queries, unit_count = query[query["identity"] == name], rows["unit"].nunique()
        assert (
            len(animal_queries) == min(1, unit_count - 1)
            if queries == "one"
            else animal_queries["unit"].nunique() == unit_count // 2
        )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("test", [0.2, 3])
def test_held_out_animals_remain_in_test_as_small_dataset_grows(dataset, tmp_path, seed, test):
    rng = Random(seed)
    arrival = {name: rng.random() for name in sorted(set(dataset.table["identity"]))}
    times = dataset.table["identity"].map(arrival) + [rng.random() / 50 for _ in range(len(dataset.table))]
    test_ids = set()
    for cutoff in (0.16, 0.2, 0.3, 0.5, 2):
        settings = SplitSettings(seed=seed, test=test)
        table = split_photos(filter_photos(dataset, times < cutoff), settings, tmp_path.iterdir()).table
        table.to_parquet(tmp_path / f"{cutoff}.parquet")
        assert test_ids <= (test_ids := get_identities(table, *TEST_SPLITS))


@pytest.mark.parametrize("seed", range(10))
def test_unreserved_test_animals_are_stable_without_earlier_splits(dataset, seed):
    subset_index = dataset.table.sample(200, random_state=seed).index
    before = split_photos(
        filter_photos(dataset, dataset.table.index.isin(subset_index)), SplitSettings(seed=seed)
    ).table
    after = split_photos(dataset, SplitSettings(seed=seed)).table
    assert get_identities(before[before["reserved"].isna()], *TEST_SPLITS) <= get_identities(after, *TEST_SPLITS)


def test_numbered_animals_match_test_fraction(tmp_path):
    photos = read_sources(write_animal_photos(tmp_path, [f"cat_{n:03}" for n in range(30)], photos=2))
    test_sets = [
        frozenset(get_identities(split_photos(photos, SplitSettings(seed=seed)).table, *TEST_SPLITS))
        for seed in range(12)
    ]
    assert {len(test) for test in test_sets} <= {5, 6, 7}
    assert len(set(test_sets)) > 6


def test_split_matches_known_assignment(tmp_path):
    table = split_sources(write_animal_photos(tmp_path, [*range(12), "Bella", "Luna", "Max", "Zoé"])).table
    assert (sorted(get_identities(table, *TEST_SPLITS)), sorted(get_identities(table, "val"))) == (
        ["10", "2", "7"],
        ["4", "Bella", "Max"],
    )


def test_folds_validate_every_animal_once_and_have_one_cohort(dataset):
    folds = [split_photos(dataset, SplitSettings(folds=5, fold=fold)) for fold in range(5)]
    refit = split_photos(dataset, SplitSettings(folds=5, refit=True))
    assert len({result.cohort for result in [*folds, refit]}) == 1
    assert not get_identities(refit.table, "val")
    training = refit.table[refit.table["split"] == "train"]
    unit_counts = training["group"].fillna(training["digest"]).groupby(training["identity"]).nunique()
    assert sorted(name for result in folds for name in get_identities(result.table, "val")) == sorted(
        unit_counts.index[unit_counts > 1]
    )


def test_split_ignores_paths_and_source_order(tmp_path):
    first, second = (
        write_animal_photos(tmp_path / "a", range(9), tag="a"),
        write_animal_photos(tmp_path / "b", range(9), tag="b"),
    )
    before = split_sources(first, second)
    moved = shutil.move(first, tmp_path / "z renamed")
    for path in list(moved.rglob("*.jpg")):
        path.rename(path.with_name(f"IMG_{9 - int(path.stem)}.JPG"))
    after = split_sources(second, moved)
    assert after.cohort == before.cohort
    assert get_training_rows(after.table) == get_training_rows(before.table)


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write_photo(root / "0/new.jpg"),
        lambda root: write_photo(root / "0/0.jpg", seed="edited"),
        lambda root: (root / "0/0.jpg").rename(root / "1/moved.jpg"),
    ],
    ids=["added", "edited", "relabelled"],
)
def test_cohort_changes_with_content_or_labels(tmp_path, change):
    before = split_sources(write_animal_photos(tmp_path, range(9))).cohort
    change(tmp_path)
    assert split_sources(tmp_path).cohort != before


def test_held_out_photos_do_not_affect_training_rows(tmp_path):
    before = split_sources(write_animal_photos(tmp_path, range(20))).table
    for name in get_identities(before, *TEST_SPLITS):
        write_animal_photos(tmp_path, [name], photos=5, tag="replaced")
    copy = shutil.copy(before["path"][0], tmp_path / name / "copy.jpg")
    after = split_sources(tmp_path)
    assert get_training_rows(after.table) == get_training_rows(before)
    assert [file.path for file in after.skipped] == [str(copy)]


def test_photo_of_two_training_animals_is_skipped(tmp_path):
    write_animal_photos(tmp_path / "train", "ABCDE")
    write_animal_photos(tmp_path / "test", "XY")
    shutil.copy(tmp_path / "train/A/0.jpg", tmp_path / "train/B/also.jpg")
    assert [file.reason for file in split_sources(tmp_path).skipped] == ["the same photo is assigned to A and B"] * 2


def test_training_animal_with_second_name_is_excluded_from_test(tmp_path):
    write_animal_photos(tmp_path / "train", "ABCDE")
    write_animal_photos(tmp_path / "test", "XY")
    write_photo(shutil.copytree(tmp_path / "train/A", tmp_path / "test/Z") / "new.jpg")
    result = split_sources(tmp_path)
    assert (get_identities(result.table, *TEST_SPLITS), len(result.skipped)) == (set("XY"), 4)


def test_split_rejects_source_given_twice(tmp_path):
    with pytest.raises(InputError, match="given twice"):
        split_sources(write_animal_photos(tmp_path, range(8)), tmp_path)


def test_published_split_is_kept_despite_one_leaked_photo(tmp_path):
    write_animal_photos(tmp_path / "train", "ABCDE")
    write_animal_photos(tmp_path / "test", "XYZ")
    leaked_photo = write_photo(tmp_path / "train/X/stray.jpg")
    result = split_sources(tmp_path)
    assert get_identities(result.table, *TEST_SPLITS) == set("XYZ")
    assert result.skipped == [(str(leaked_photo), "it is a training photo of a test animal")]


def test_source_options_override_split_settings(tmp_path):
    cats, dogs = (
        write_animal_photos(tmp_path / "cats", range(20), 4, "cat"),
        write_animal_photos(tmp_path / "dogs", range(6), 4, "dog"),
    )
    test_only = write_animal_photos(tmp_path / "mine", "AB", 4)
    table = split_sources(f"{cats},test=7,val=5,queries=one", f"{dogs},use=train,val=0", f"{test_only},use=test").table
    assert {name: rows["split"].value_counts().to_dict() for name, rows in table.groupby("source")} == {
        "cats": {"train": 32, "val": 20, "query": 7, "gallery": 21},
        "dogs": {"train": 24},
        "mine": {"query": 4, "gallery": 4},
    }


@pytest.mark.parametrize("queries", ["half", "one", "all"])
def test_saved_split_round_trips(dataset, tmp_path, queries):
    (origin,) = dataset.sources.values()
    extra, test_only = (
        write_animal_photos(tmp_path / "extra", range(5), tag="x"),
        write_animal_photos(tmp_path / "mine", "AB"),
    )
    saved = split_sources(origin, f"{extra},use=train", f"{test_only},use=test,queries=one", queries=queries, seed=3)
    saved.table.to_parquet(tmp_path / "saved.parquet")
    loaded = split_sources(tmp_path / "saved.parquet")
    pd.testing.assert_frame_equal(loaded.table.drop(columns="reserved"), saved.table.drop(columns="reserved"))
    assert (loaded.cohort, loaded.skipped) == (saved.cohort, [])


def test_saved_split_resolves_moved_photos_with_root(tmp_path):
    saved = split_sources(write_animal_photos(tmp_path / "old", range(9)), seed=5)
    saved.table.to_parquet(tmp_path / "saved.parquet")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert split_sources(f"{tmp_path}/saved.parquet,root={new}").cohort == saved.cohort


def test_split_notes_count_matches_from_another_day(tmp_path):
    write_animal_photos(tmp_path / "train", "ABCD")
    for name, day in (("X/a", 1), ("X/b", 2), ("Y/a", 1), ("Y/b", 1)):
        write_photo(tmp_path / f"test/{name}.jpg", day=f"2024:03:0{day}")
    assert "Queries with a match from another day: 1 of 2." in split_sources(tmp_path).notes


@pytest.mark.parametrize(
    ("count", "photos", "options", "settings", "message"),
    [
        (5, 3, "", {}, "15 photos of 5 animals.* need 6 animals"),
        (1, 3, "", {}, "need 6 animals"),
        (20, 1, "", {}, "20 animals, and 0 of these can be scored"),
        (8, 2, "", {"folds": 5}, "validation.*Decrease split.folds"),
        (8, 2, ",use=test", {}, "training.*Add a --data to train on"),
        (8, 2, ",use=train", {}, "the test split.*Add a --data to test on"),
        (8, 2, ",test=77", {}, "test=77 exceeds the"),
        (8, 2, ",test=7", {}, "test=7 exceeds the"),
    ],
)
def test_unscorable_split_is_rejected_with_suggested_fix(tmp_path, count, photos, options, settings, message):
    with pytest.raises(InputError, match=message):
        split_sources(f"{write_animal_photos(tmp_path, range(count), photos)}{options}", **settings)


def test_one_copy_of_another_sources_training_photo_excludes_test_animal(tmp_path):
    write_animal_photos(tmp_path / "a", range(8), tag="a")
    write_animal_photos(tmp_path / "b", ["Rex", "Tom", "Max"], tag="b")
    (tmp_path / "b/Rex/copy.jpg").write_bytes((tmp_path / "a/0/0.jpg").read_bytes())
    table = split_sources(f"{tmp_path}/a,use=train", f"{tmp_path}/b,use=test").table
    assert get_identities(table, "query", "gallery") == {"b/Tom", "b/Max"}
    assert (table["identity"] == "a/0").sum() == 3


def test_name_in_training_source_and_test_source_is_reported(tmp_path):
    write_animal_photos(tmp_path / "a", ["Rex", *range(7)], tag="a")
    write_animal_photos(tmp_path / "b", ["Rex", "Tom", 1], tag="b")
    notes = split_sources(f"{tmp_path}/a,use=train", f"{tmp_path}/b,use=test").notes
    assert any("another source's training animal (Rex)" in note for note in notes)
