"""Adding settings keeps trial and study ids: tested with a copy of the package that has a new one in every section."""

import re
import shutil

import pandas as pd

from tests import harness


def copy_package_with_new_settings(directory):
    package = shutil.copytree(harness.ROOT / "petreid", directory / "petreid", ignore=shutil.ignore_patterns("*.pyc"))
    for path in (package / "config").glob("*.py"):
        # The settings of a loss are its constructor's arguments, so a new one would need new loss code too.
        pattern = r'(class (?!ArcFace)\w*Settings\(Section\):\n    """.*?"""\n)'
        path.write_text(re.sub(pattern, r"\1    added: float = 0.0\n", path.read_text(), flags=re.DOTALL))


def test_new_settings_change_ids_only_at_non_default_values(pets, tmp_path, run_cli):
    output_directory = tmp_path / "runs"
    arguments = ["sweep", "--no-ray", *harness.build_arguments(pets, output_directory, {"dve.weight": 0.2})]
    run_cli(*arguments)
    expected = pd.read_parquet(output_directory / "results.parquet")
    copy_package_with_new_settings(tmp_path)

    assert "3 already done, 0 to run" in harness.run_subprocess(*harness.PETREID, *arguments, cwd=tmp_path).stdout
    actual = pd.read_parquet(output_directory / "results.parquet")
    pd.testing.assert_frame_equal(actual[expected.columns], expected)
    assert len(list(output_directory.glob("studies/*.json"))) == 1

    varied = harness.run_subprocess(
        *harness.PETREID, *arguments, "--vary", "train.added=0,0.5,1", "--dry-run", cwd=tmp_path
    )
    assert "3 already done, 2 to run" in varied.stdout
