import pytest

from petreid import InputError, Range
from petreid.sweep.search.history import SearchHistory


@pytest.mark.parametrize("dry_run", [False, True])
def test_truncated_database_is_named(tmp_path, dry_run):
    arguments = (path := tmp_path / "search.db", "rates", {"dve.weight": Range(0.0, 1.0)}, ["val_map"], 0)
    SearchHistory(*arguments, dry_run=False).sample_point()
    path.write_bytes(path.read_bytes()[:10_000])
    with pytest.raises(InputError, match=r"search\.db is truncated or damaged"):
        SearchHistory(*arguments, dry_run=dry_run)
