"""Install petreid in .venv, then run the demo, the linters or the tests. Any Python from 3.8 can start it.

python run.py demo                     a sweep on synthetic animals, and its Pareto front
python run.py lint                     ruff, mypy and import-linter
python run.py test [PYTEST OPTIONS]    the linters and the tests; with options, only the tests
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
DEVELOPMENT_EXTRAS = "[dev,figures,yolo]"


def run_program(program: str, *arguments: str) -> None:
    if status := subprocess.call([BIN_DIRECTORY / program, *arguments], cwd=ROOT):
        sys.exit(status)


def probe_python(*command: str | Path, module: str = "ensurepip") -> str | None:
    """Return the base interpreter of `command` if it is PYTHON_VERSION and has `module`. A pyenv shim may not run."""
    code = f"import sys, {module}; print('%d.%d' % sys.version_info[:2], sys._base_executable)"
    try:
        output = subprocess.check_output([*command, "-c", code], cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    version, _, executable = output.strip().partition(" ")
    return executable if version == PYTHON_VERSION else None


def find_python() -> str | None:
    names = (f"python{PYTHON_VERSION}", "python3", "python")
    commands = [[sys.executable], *([str(Path(entry, name))] for name in names for entry in os.get_exec_path())]
    if os.name == "nt":
        commands.append(["py", f"-{PYTHON_VERSION}"])
    return next(filter(None, (probe_python(*command) for command in commands)), None)


def download_python() -> str:
    """Install PYTHON_VERSION in uv's data directory. Without a uv on PATH, a temporary one comes from pip."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            if not (uv := shutil.which("uv")):
                bin_directory = Path(directory, BIN_DIRECTORY.name)
                subprocess.check_call([sys.executable, "-m", "venv", directory])
                subprocess.check_call([bin_directory / "python", "-m", "pip", "install", "--quiet", "uv"])
                uv = str(bin_directory / "uv")
            subprocess.check_call([uv, "python", "install", "--no-bin", PYTHON_VERSION])
            find_command = [uv, "python", "find", "--system", "--managed-python", PYTHON_VERSION]
            return subprocess.check_output(find_command, text=True).strip()
        except (OSError, subprocess.CalledProcessError):
            sys.exit(
                f"petreid needs Python {PYTHON_VERSION} with its venv module. None is on PATH, and uv could not "
                "install one. Install it from https://www.python.org/downloads/ and run this command again."
            )


def ensure_environment() -> None:
    """Create .venv, or rebuild it if it is broken or has another Python version."""
    if (VENV_DIRECTORY / "pyvenv.cfg").exists() and probe_python(BIN_DIRECTORY / "python", module="pip"):
        return
    python = find_python() or download_python()
    action = "Rebuilding" if VENV_DIRECTORY.exists() else "Creating"
    print(f"{action} .venv with Python {PYTHON_VERSION}, which petreid needs: {python}", flush=True)
    if status := subprocess.call([python, "-m", "venv", "--clear", VENV_DIRECTORY]):
        sys.exit(status)


def install_project(extras: str = "") -> None:
    """Install petreid with `extras`, unless pyproject.toml is unchanged since the last installation."""
    ensure_environment()
    requirements, marker = (ROOT / "pyproject.toml").read_bytes(), VENV_DIRECTORY / f"installed{extras}.toml"
    if not marker.exists() or marker.read_bytes() != requirements:
        run_program("python", "-m", "pip", "install", "--editable", f".{extras}")
        marker.write_bytes(requirements)


def run_demo() -> None:
    install_project()
    run_program("python", "sweeps/multiseed.py", "--out", "runs")
    run_program("python", "analysis/pareto.py", "runs")


def run_linters() -> None:
    install_project(DEVELOPMENT_EXTRAS)
    run_program("ruff", "check")
    run_program("ruff", "format", "--check")
    run_program("mypy")
    run_program("lint-imports")


def run_tests(*options: str) -> None:
    if not options:
        run_linters()
    install_project(DEVELOPMENT_EXTRAS)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Tests run in parallel, and idle threads would spin.
    run_program(
        "python", "-m", "pytest", *(options or ["--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"])
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["demo"]:
        run_demo()
    elif sys.argv[1:] == ["lint"]:
        run_linters()
    elif sys.argv[1:2] == ["test"]:
        run_tests(*sys.argv[2:])
    else:
        print(__doc__)
        sys.exit(0 if sys.argv[1:] in (["--help"], ["-h"]) else 2)
