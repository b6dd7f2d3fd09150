import pytest

from petreid.config.overrides import DEFAULTS
from petreid.store.file_io import read_settings, write_atomically, write_settings


def test_write_atomically_leaves_only_the_old_file_after_an_error(tmp_path):
    (tmp_path / "record").write_text("old")
    with pytest.raises(OSError), write_atomically(tmp_path / "record") as temp_path:
        temp_path.write_text("ne")
        raise OSError("No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_settings_file_round_trips(tmp_path):
    values = DEFAULTS | {"weights": 'C:\\my "best"\\été 🐕.safetensors', "train.lr": 1e-7}
    write_settings(tmp_path / "best.toml", values)
    assert read_settings(tmp_path / "best.toml") == values


def test_read_settings_accepts_a_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "settings.toml").write_bytes(b'\xef\xbb\xbfmethod = "vit"\r\n\r\n[dve]\r\nweight = 0.2  # why not\r\n')
    assert read_settings(tmp_path / "settings.toml") == {"method": "vit", "dve.weight": 0.2}
