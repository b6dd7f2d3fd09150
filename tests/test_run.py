"""run.py's commands and choice of interpreter, in a temporary copy. Nothing is installed or downloaded."""

import runpy
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CURRENT_VERSION = "{}.{}".format(*sys.version_info)
CURRENT_PYTHON = sys._base_executable
LINTER_CALLS = ["ruff check", "ruff format --check", "mypy", "lint-imports"]

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The stub programs are shell scripts")


def write_stub(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The globals of a run.py that needs the current Python, but was started by another. PATH has a failing shim."""
    (checkout := tmp_path / "my checkout").mkdir()
    shutil.copy(ROOT / "run.py", checkout)
    (checkout / ".python-version").write_text(f"{CURRENT_VERSION}\n")
    write_stub(tmp_path / "shims" / f"python{CURRENT_VERSION}", "echo 'pyenv: command not found' >&2; exit 127")
    other_python = write_stub(tmp_path / "shims" / "python3", 'test "$1" = -c && echo 3.99 "$0"')
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'shims'}:{tmp_path / 'bin'}")
    monkeypatch.setattr(sys, "executable", str(other_python))
    return runpy.run_path(str(checkout / "run.py"))


def test_pyproject_requires_the_version_in_the_python_version_file():
    major, minor = map(int, (ROOT / ".python-version").read_text().split("."))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["requires-python"] == f">={major}.{minor},<{major}.{minor + 1}"


def test_ensure_environment_rebuilds_another_python_version_once(script, tmp_path, capfd):
    (tmp_path / "bin" / f"python{CURRENT_VERSION}").symlink_to(CURRENT_PYTHON)
    python = write_stub(script["BIN_DIRECTORY"] / "python", 'echo 3.11 "$0"')
    (script["VENV_DIRECTORY"] / "pyvenv.cfg").touch()
    (marker := script["VENV_DIRECTORY"] / "installed.toml").touch()

    script["ensure_environment"]()
    (line,) = capfd.readouterr().out.splitlines()
    assert line.startswith(f"Rebuilding .venv with Python {CURRENT_VERSION}")
    assert not marker.exists()
    assert f"(python {CURRENT_VERSION})" in subprocess.check_output([python, "-m", "pip", "--version"], text=True)

    marker.touch()
    script["ensure_environment"]()
    assert marker.exists()
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("venv_state", ["absent", "no pip", "dangling interpreter"])
def test_ensure_environment_builds_an_absent_or_broken_venv_with_uv(script, tmp_path, capfd, venv_state):
    if venv_state != "absent":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "executable", CURRENT_PYTHON)
            venv.create(script["VENV_DIRECTORY"], symlinks=True)
    if venv_state == "dangling interpreter":
        (script["BIN_DIRECTORY"] / "python").unlink()
        (script["BIN_DIRECTORY"] / "python").symlink_to(tmp_path / "uninstalled")
    log = tmp_path / "calls.log"
    downloaded = write_stub(tmp_path / "downloaded" / "python", f'echo "python $*" >> "{log}"')
    write_stub(tmp_path / "bin" / "uv", f'echo "uv $*" >> "{log}"; if [ "$2" = find ]; then echo "{downloaded}"; fi')

    script["ensure_environment"]()

    install_call, _, venv_call = log.read_text().splitlines()
    assert install_call == f"uv python install --no-bin {CURRENT_VERSION}"
    assert venv_call == f"python -m venv --clear {script['VENV_DIRECTORY']}"
    (line,) = capfd.readouterr().out.splitlines()
    assert line.startswith("Creating" if venv_state == "absent" else "Rebuilding")
    assert line.endswith(str(downloaded))


@pytest.mark.parametrize("uv_on_path", [True, False])
def test_ensure_environment_explains_a_failed_download_and_keeps_the_venv(script, tmp_path, uv_on_path):
    if uv_on_path:
        write_stub(tmp_path / "bin" / "uv", "exit 1")
    old_python = write_stub(script["BIN_DIRECTORY"] / "python", 'echo 3.11 "$0"')
    with pytest.raises(SystemExit, match=rf"needs Python {CURRENT_VERSION} .* uv could not install one"):
        script["ensure_environment"]()
    assert old_python.exists()


@pytest.mark.parametrize(
    ("arguments", "failing_program", "expected_calls"),
    [
        (["lint"], None, LINTER_CALLS),
        (["test"], None, [*LINTER_CALLS, "python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile"]),
        (["test", "-x"], None, ["python -m pytest -x"]),
        (["test"], "mypy", LINTER_CALLS[:3]),
    ],
)
def test_commands_run_their_checks_until_one_fails(script, tmp_path, arguments, failing_program, expected_calls):
    log = tmp_path / "calls.log"
    for program in ("python", "ruff", "mypy", "lint-imports"):
        answer_probe = f'test "$1" = -c && echo {CURRENT_VERSION} "$0" && exit'
        exit_status = 3 if program == failing_program else 0
        write_stub(
            script["BIN_DIRECTORY"] / program, f'{answer_probe}; echo {program} "$@" >> "{log}"; exit {exit_status}'
        )
    (script["VENV_DIRECTORY"] / "pyvenv.cfg").touch()
    (script["ROOT"] / "pyproject.toml").touch()

    status = subprocess.call([CURRENT_PYTHON, script["ROOT"] / "run.py", *arguments])

    assert status == (3 if failing_program else 0)
    assert log.read_text().splitlines() == ["python -m pip install --editable .[dev,figures,yolo]", *expected_calls]
