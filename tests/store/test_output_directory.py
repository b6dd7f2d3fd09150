import pytest

from petreid.errors import InputError
from petreid.store.output_directory import OutputDirectory


def test_create_rejects_a_newer_format(tmp_path):
    (tmp_path / "petreid.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        OutputDirectory.create(tmp_path)
