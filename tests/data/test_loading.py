import os
import shutil

import pytest

from petreid import InputError
from petreid.data import file_scan
from petreid.data.loading import read_photos
from petreid.data.source import Source
from petreid.data.synthetic import generate_demo_dataset
from petreid.store.cache import Cache
from tests.data.datasets import get_labels, read_sources, split_sources, write_animal_photos, write_photo


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths decoded so far. `TIMESTAMP_RESOLUTION_SECONDS` is 0, so that new files are cached."""
    paths, inspect_file = [], file_scan._inspect_file
    monkeypatch.setattr(file_scan, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(file_scan, "_inspect_file", lambda path: paths.append(path) or inspect_file(path))
    return paths


def test_inspect_files_decodes_only_changed_files(tmp_path, decoded_paths):
    cold = read_sources(write_animal_photos(tmp_path, "AB")).table
    decoded_paths.clear()
    assert read_sources(tmp_path).table.equals(cold)
    assert not decoded_paths

    edited = tmp_path / "A/0.jpg"
    before = edited.stat()
    write_photo(edited, seed="another")
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    added = write_photo(tmp_path / "B/new.jpg")
    warm = read_sources(tmp_path).table
    assert sorted(decoded_paths) == [str(edited), str(added)]
    assert warm.equals(read_photos([tmp_path], Cache(tmp_path / ".empty")).table)


def test_inspect_files_caches_two_tables_of_one_directory(tmp_path, decoded_paths):
    write_animal_photos(tmp_path, "AB")
    tables = [tmp_path / f"{number}.csv" for number in range(2)]
    for table in tables:
        table.write_text(f"path,id\nA/{table.stem}.jpg,A\nB/{table.stem}.jpg,B")
    read_sources(*tables)
    read_sources(*tables)
    assert len(decoded_paths) == 4


def test_inspect_files_rebuilds_corrupt_cache(tmp_path, decoded_paths):
    cache = Cache(tmp_path / "cache")
    cold = read_photos([write_animal_photos(tmp_path / "set", "AB")], cache).table
    (cache_file,) = cache.directory.rglob("*.parquet")
    cache_file.write_bytes(cache_file.read_bytes()[:100])
    assert read_photos([tmp_path / "set"], cache).table.equals(cold)


def test_read_and_split_do_not_write_to_source_directory(tmp_path):
    write_animal_photos(tmp_path, range(8))
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}
    split_sources(tmp_path)
    assert {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]} == before


def test_read_photos_skips_few_unreadable_files_and_rejects_many(tmp_path):
    write_animal_photos(tmp_path, "AB")
    (tmp_path / "A/empty.jpg").touch()
    assert read_sources(tmp_path).skipped == [(str(tmp_path / "A/empty.jpg"), "the file is empty")]
    for number in range(5):
        (tmp_path / f"B/empty{number}.jpg").touch()
    with pytest.raises(InputError, match="6 of the 12 photos"):
        read_sources(tmp_path)


def test_read_photos_drops_duplicates_with_different_metadata(tmp_path):
    write_animal_photos(tmp_path, "AB")
    shutil.copy(tmp_path / "A/0.jpg", tmp_path / "A/0 (1).jpg")
    write_photo(tmp_path / "B/dated.jpg", seed=" B 0", day="2024:03:01")
    photos = read_sources(tmp_path)
    assert sorted(photos.skipped) == [
        (f"{tmp_path}/A/0 (1).jpg", f"it is a copy of {tmp_path}/A/0.jpg"),
        (f"{tmp_path}/B/0.jpg", f"it is a copy of {tmp_path}/B/dated.jpg"),
    ]
    assert get_labels(photos.table, tmp_path, "day")["B/dated.jpg"] == "2024-03-01"


def test_read_photos_keeps_identities_of_pooled_sources_distinct(tmp_path):
    cats, dogs = (
        write_animal_photos(tmp_path / "cats/photos", [12], tag="cat"),
        write_animal_photos(tmp_path / "dogs/photos", [12], tag="dog"),
    )
    table = read_sources(f"{cats},species=cat", Source(dogs, species="Dog")).table
    assert table["identity"].nunique() == table["source"].nunique() == 2
    assert set(table["species"]) == {"cat", "dog"}


def test_source_accepts_directory_named_like_option(tmp_path):
    assert read_sources(f"{write_animal_photos(tmp_path / 'a,use=b', 'AB')},name=mine").name == "mine"


def test_source_options_override_defaults():
    assert Source.from_value("pets,species=cat", species="dog", use="test").options.model_dump(exclude_none=True) == {
        "species": "cat",
        "use": "test",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}/pets,querys=one", "Did you mean 'queries'"),
        ("{}/pets,queries=two", "queries cannot be 'two'"),
        ("{}/pets,test=2.5", "whole number"),
        ("{}/pets,species=cow", "no species 'cow'"),
        ("{}/pest", "Did you mean .*pets"),
        ("{}/pets/cats/A/0.jpg", "neither a directory nor a table"),
        ("", "empty"),
    ],
)
def test_invalid_source_error_explains_cause(tmp_path, text, message):
    write_animal_photos(tmp_path / "pets/cats", "AB")
    with pytest.raises(InputError, match=message):
        read_sources(text.format(tmp_path))


def test_demo_dataset_ignores_cache_limit_and_stays_synthetic_when_copied(tmp_path):
    full_cache = Cache(tmp_path / "cache", max_gb=0)
    photos = read_photos([], full_cache)
    assert photos.synthetic
    assert photos.table["identity"].value_counts().tolist() == [8] * 72
    assert photos.table["digest"].equals(read_sources().table["digest"])
    assert read_sources(shutil.copytree(generate_demo_dataset(full_cache) / "test", tmp_path / "mine")).synthetic
    assert not read_sources(write_animal_photos(tmp_path / "real", "AB")).synthetic
