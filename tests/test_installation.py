"""Installation from a Git URL and from a wheel, outside the checkout. Dependencies come from the test environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pandas as pd
import pytest

from tests import harness


@pytest.fixture(scope="module", autouse=True)
def isolated_environment():
    """Unset the variables that point at the checkout. In a Git hook, GIT_DIR would make `repository` commit to it."""
    git_variables = subprocess.check_output(["git", "rev-parse", "--local-env-vars"], text=True).split()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONPATH", *git_variables):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    shutil.copytree(harness.ROOT / "petreid", directory / "petreid", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(harness.ROOT / name, directory)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    harness.run_subprocess(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory, repository
    )
    return next(directory.glob("*.whl"))


def install_package(requirement, directory):
    """Install `requirement` in a new virtual environment at `directory`, and return its `bin` directory."""
    venv.create(directory, symlinks=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = directory / "bin" / "python"
    harness.run_subprocess(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement
    )
    package_path = harness.run_subprocess(python, "-c", "import petreid; print(petreid.__file__)", cwd=directory).stdout
    assert str(directory) in package_path
    return python.parent


def test_wheel_contains_type_marker_and_templates(wheel):
    templates = [path for path in (harness.ROOT / "petreid/rendering/templates").rglob("*") if path.is_file()]
    assert templates
    expected = {"petreid/py.typed", *(path.relative_to(harness.ROOT).as_posix() for path in templates)}
    with zipfile.ZipFile(wheel) as archive:
        assert expected <= set(archive.namelist())


def test_git_installation_runs_sweep_and_pareto(repository, pets, tmp_path):
    petreid = install_package(f"git+{repository.as_uri()}", tmp_path / "env") / "petreid"
    harness.run_subprocess(petreid, "sweep", *harness.build_arguments(pets, "runs"), cwd=tmp_path)
    assert "whitened" in harness.run_subprocess(petreid, "pareto", cwd=tmp_path).stdout
    assert (tmp_path / "runs" / "pareto.html").exists()


def test_wheel_installation_retrains_only_the_trials_of_an_edited_plugin(wheel, pets, tmp_path):
    bin_directory = install_package(wheel, tmp_path / "env")
    petreid, arguments = bin_directory / "petreid", harness.build_arguments(pets, "runs")
    for name in ("own_loss.py", "cosface.py"):
        shutil.copy(harness.ROOT / "sweeps" / name, tmp_path)
    study_command = [bin_directory / "python", "own_loss.py", *arguments]
    assert "0 already done, 5 to run" in harness.run_subprocess(*study_command, cwd=tmp_path).stdout

    plugin = tmp_path / "cosface.py"
    plugin.write_text(plugin.read_text().replace("self.scale * (", "0.5 * self.scale * ("))
    assert "3 already done, 2 to run" in harness.run_subprocess(*study_command, cwd=tmp_path).stdout
    results = pd.read_parquet(tmp_path / "runs" / "results.parquet")
    assert results["loss"].value_counts().tolist() == [2, 2, 1]
    assert (results["status"] == "done").all()
    assert "whitened" in harness.run_subprocess(petreid, "pareto", cwd=tmp_path).stdout
    assert "3 already done, 0 to run" in harness.run_subprocess(petreid, "sweep", *arguments, cwd=tmp_path).stdout
