import shutil
from dataclasses import replace

import pandas as pd
import pytest

from petreid import InputError
from petreid.config.sections import SplitSettings
from petreid.data.reservations import SplitHistory, save_reservations
from petreid.data.schema import BOX_COLUMNS
from petreid.data.splits import split_photos
from tests import harness
from tests.data.datasets import get_identities, read_sources, split_sources, write_animal_photos

NAMES = [first + second for first in "ABCDE" for second in "abcdef"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return read_sources(write_animal_photos(tmp_path_factory.mktemp("large"), NAMES, photos=2))


@pytest.fixture(scope="module")
def small(large):
    return replace(large, table=large.table[large.table["identity"].isin(NAMES[:8])])


@pytest.fixture(scope="module")
def settings(small):
    """Settings with which `small` needs a reserved animal."""
    candidates = (SplitSettings(seed=seed) for seed in range(20))
    return next(value for value in candidates if split_photos(small, value).table["reserved"].notna().any())


def get_test_animals(split):
    return get_identities(split.table, "query", "gallery")


def test_reserved_animals_remain_test_animals_after_growth_moves_and_renames(small, large, settings, tmp_path):
    before = split_photos(small, settings)
    assert not get_test_animals(before) <= get_test_animals(split_photos(large, settings))
    save_reservations(before.table)
    root = write_animal_photos(tmp_path, NAMES, photos=2)
    reserved = before.table.dropna(subset="reserved")["identity"].iloc[0]
    shutil.move(root / reserved, root / "Renamed")
    after = split_photos(read_sources(root), settings)
    assert get_test_animals(before) - {reserved} | {"Renamed"} <= get_test_animals(after)


def test_reservation_applies_only_to_its_seed(small, large, settings):
    other_settings = SplitSettings(seed=settings.seed + 1)
    expected = split_photos(large, other_settings).cohort
    save_reservations(split_photos(small, settings).table)
    assert split_photos(large, other_settings).cohort == expected


def test_later_reservation_does_not_change_a_resumed_study(small, large, settings, tmp_path):
    first_run = split_photos(large, settings)
    first_run.table.to_parquet(tmp_path / "split.parquet")
    save_reservations(split_photos(small, settings).table)
    assert split_photos(large, settings, [tmp_path / "split.parquet"]).cohort == first_run.cohort
    assert split_photos(large, settings).cohort != first_run.cohort


def test_group_photo_reserves_only_the_animal_in_the_saved_box():
    rows = pd.DataFrame([(0, 0, 0.5, 1), (0.5, 0, 1, 1)], columns=BOX_COLUMNS).assign(digest="a", identity=["A", "B"])
    save_reservations(rows[:1].assign(reserved="key", split="query"))
    assert SplitHistory([]).find_shared_reservations(rows, "key", pd.Index([])).tolist() == ["A"]


def test_only_a_real_run_saves_reservations(small, settings, run_cli, isolated_state, tmp_path):
    root, seed_option = write_animal_photos(tmp_path / "pets", NAMES[:8], photos=2), f"--set=split.seed={settings.seed}"
    sweep = [
        "sweep",
        *harness.build_arguments(root, tmp_path / "runs", {"method": "zero_shot"}),
        "--no-ray",
        seed_option,
    ]
    run_cli("data", root, seed_option)
    run_cli(*sweep, "--dry-run")
    assert not isolated_state.exists()
    run_cli(*sweep)
    grown = split_sources(write_animal_photos(root, NAMES, photos=2), seed=settings.seed)
    assert get_test_animals(split_photos(small, settings)) <= get_test_animals(grown)
    assert grown.table["reserved"].notna().any()


def test_unwritable_state_directory_gives_a_warning(small, settings, isolated_state, capsys):
    table = split_photos(small, settings).table
    isolated_state.parent.mkdir(exist_ok=True)
    isolated_state.touch()
    save_reservations(table)
    assert "Set PETREID_STATE" in capsys.readouterr().err


def test_damaged_reservation_is_named(small, settings, isolated_state):
    save_reservations(split_photos(small, settings).table)
    (path,) = isolated_state.rglob("*.parquet")
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match=path.name):
        split_photos(small, settings)
