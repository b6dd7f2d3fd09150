"""Run the manual's commands and Python examples in order, in a directory with the files that they refer to.

Training uses minimal settings. On pages that document datasets or published runs, it is a dry run.
"""

import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

from petreid import Gallery
from tests import harness
from tests.data.datasets import write_animal_photos

COMMAND_PATTERN = re.compile(r"^    (petreid .*|python sweeps/.*)", re.MULTILINE)
PAGES = [
    page for page in sorted((harness.ROOT / "docs").glob("*.md")) if COMMAND_PATTERN.search(page.read_text("utf-8"))
]
TRAINING_PAGES = ("README.md", "sweeps.md")
OUTPUT_OPTIONS = ("--out", "--html", "--gallery", "--figures")


def run_commands(page, fast_mask_settings):
    for line in COMMAND_PATTERN.findall(page.read_text("utf-8")):
        arguments = shlex.split(line, comments=True)
        if arguments[0] == "python":
            arguments = [harness.ROOT / arguments[1], *arguments[2:]]
        if "--figures" in arguments and not shutil.which("chromium"):
            pytest.skip("chromium is not on PATH")
        if "best.pt" in line:
            continue  # tests/cropping/test_yolo.py trains such weights.
        if "verdicts" in arguments:
            pd.read_csv(arguments[-1]).assign(verdict="intact").to_csv(arguments[-1], index=False)
        assert harness.run_in_process(*arguments, *get_speedup_options(arguments, page, fast_mask_settings)) == 0, line
        assert all(
            Path(arguments[index + 1]).exists()
            for index, argument in enumerate(arguments)
            if argument in OUTPUT_OPTIONS
        ), line


def get_speedup_options(arguments, page, fast_mask_settings):
    if arguments[1] == "crop" or "masks" in arguments:
        return [f"--set={override}" for override in fast_mask_settings]
    if arguments[0] == "petreid" and arguments[1] not in ("train", "sweep"):
        return []
    if page.name not in TRAINING_PAGES:
        return ["--dry-run"]
    return [f"--set={key}={value}" for key, value in harness.MINIMAL_SETTINGS.items()] + ["--no-ray"] * (
        arguments[1] != "train"
    )


@pytest.fixture(scope="module")
def readme_directory(pets, fast_mask_settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("readme")
    shutil.copytree(pets, directory / "my-dogs")
    for name in ("lost", "lost1", "lost2"):
        shutil.copy(min((pets / "test" / "pet 0").iterdir()), directory / f"{name}.jpg")
    with chdir(directory):
        run_commands(harness.ROOT / "README.md", fast_mask_settings)
    return directory


@pytest.fixture(scope="module")
def dataset_directories(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sets")
    for name, animals in {"PHOTOS": 20, "dogs": 20, "MPDD": 80, "PetFace": 20, "cats": 170}.items():
        write_animal_photos(directory / name, range(animals), photos=4 if name == "MPDD" else 2, tag=name)
    return list(directory.iterdir())


def test_readme_commands_produce_report_and_match(readme_directory):
    results = pd.read_parquet(readme_directory / "runs" / "results.parquet")
    assert results["status"].tolist() == ["done"] * 15
    assert "joined" in (readme_directory / "runs" / "report.html").read_text("utf-8")
    assert Gallery(readme_directory / "gallery").search(readme_directory / "lost.jpg").matches[0].identity == "pet 0"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(
    page, readme_directory, dataset_directories, pets, fast_mask_settings, tmp_path, monkeypatch, capsys
):
    shutil.copytree(readme_directory, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("gallery"))
    monkeypatch.chdir(tmp_path)
    for directory in dataset_directories:
        Path(directory.name).symlink_to(directory)
    for machine in ("laptop", "lab"):
        Path(machine).mkdir()
        Path(machine, "runs").symlink_to(tmp_path / "runs")
    shutil.copytree(pets / "test", "shelter")
    town_photos = sorted((pets / "train" / "pet 3").iterdir())
    pd.DataFrame({"path": town_photos, "name": "Rex"}).to_csv("town.csv", index=False)

    run_commands(page, fast_mask_settings)

    for program in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(program, {"__name__": "example"})
    if page.name == "sweeps.md":
        stdout = capsys.readouterr().out
        assert re.findall(r"^Study +(\w+)", stdout, re.MULTILINE) == ["sweep", "train", "margins", "rates"]
        assert stdout.count("Trials") == 4
