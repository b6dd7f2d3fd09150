import re
from pathlib import Path
from unittest.mock import patch

import pytest

from petreid.sweep.executors.ray_compat import create_short_temp_directory
from tests import harness

RAY_INTERNALS = re.compile(
    r"\bray(\.\w+)*\._(?!_)\w"  # A private module or attribute, such as `ray._private`.
    r"|\bfrom ray[\w.]* import (\([^)]*|.*)\b_\w"  # The same, imported by name.
    r"|\b(_temp_dir|TrialProgressCallback|get_pickled_error)\b"
    r"|\"(TUNE_|RAY_(?!AUTH_))\w+\""  # An environment variable, except those of token authentication.
)


def test_only_ray_compat_uses_ray_internals():
    directories = ("petreid", "sweeps", "analysis", "benchmarks")
    paths = [path for directory in directories for path in (harness.ROOT / directory).rglob("*.py")]
    matches = [path.relative_to(harness.ROOT) for path in paths if RAY_INTERNALS.search(path.read_text("utf-8"))]
    assert matches == [Path("petreid/sweep/executors/ray_compat.py")]


@pytest.mark.parametrize(
    "source", ["import ray._private.node", "from ray._private import node", "from ray import tune, _private"]
)
def test_ray_internals_pattern_matches_each_import_form(source):
    assert RAY_INTERNALS.search(source)


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_create_short_temp_directory_falls_back_to_tmp_except_on_windows(tmp_path, platform):
    (long_directory := tmp_path / ("t" * 90)).mkdir()
    with (
        patch("tempfile.tempdir", str(long_directory)),
        patch("sys.platform", platform),
        create_short_temp_directory() as path,
    ):
        assert Path(path).parent == (long_directory if platform == "win32" else Path("/tmp"))
    assert not Path(path).exists()
