import shutil

import pytest

from petreid.analysis.loading import load_studies
from petreid.store.output_directory import OutputDirectory
from tests.analysis.fake_sweep import (
    BASE,
    MARKUP_DATA_NAME,
    MARKUP_IDENTITY,
    MARKUP_METHOD,
    WHITENED,
    FakeSweep,
    make_dve_settings,
)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """An empty output directory, at the path that commands use by default."""
    monkeypatch.chdir(tmp_path)
    return OutputDirectory.create(tmp_path / "runs")


@pytest.fixture
def sweep(directory):
    return FakeSweep(directory)


@pytest.fixture(scope="session")
def chromium():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    return path


@pytest.fixture
def full_studies(directory):
    """A search, a multi-seed study and a DVE grid, which together have data for every kind of figure."""
    sweep = FakeSweep(directory, MARKUP_DATA_NAME, animal_count=10, queries_per_animal=4)
    sweep.add_search_study()
    sweep.add_trial(BASE | {"method": MARKUP_METHOD}, 42, level=0.6)
    sweep.add_multiseed_study(gain=0.1)
    sweep.add_dve_grid_study(gain=0.1)
    best = sweep.add_trial(make_dve_settings(3, 0.2), 42, level=0.9)
    sweep.add_photos(best, MARKUP_IDENTITY)
    for record in (best, sweep.add_trial(WHITENED, level=0.65)):
        sweep.add_audit("corruptions", record, {"dark": 0.02, "motion_blur": 0.2})
        sweep.add_audit("background", record, {"box_mask": 0.05, "erased": 0.4})
        sweep.add_audit("reranking", record, {"reranked": -0.03})
    return load_studies(directory.path)
