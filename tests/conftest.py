import os
import shutil
import uuid
from pathlib import Path

import pytest

from petreid.data.loading import read_photos
from petreid.store.cache import Cache
from tests import harness
from tests.cropping.small_sam import save_small_sam


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """One cache for the whole test session, separate from the user's."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PETREID_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session", autouse=True)
def isolated_session_state(tmp_path_factory):
    """The state directory of fixtures that outlive a test, separate from the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PETREID_STATE", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def isolated_state(tmp_path_factory, monkeypatch):
    """An empty state directory, so that no test reads the reservations of another."""
    directory = tmp_path_factory.getbasetemp() / "states" / uuid.uuid4().hex
    monkeypatch.setenv("PETREID_STATE", str(directory))
    return directory


@pytest.fixture(scope="session")
def real_data():
    """The directory of real photos."""
    if not os.environ.get("PETREID_TEST_DATA"):
        pytest.skip("PETREID_TEST_DATA is not set to the directory of real photos")
    return Path(os.environ["PETREID_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """Twelve synthetic animals with four photos each, three of them published as the test set."""
    directory = tmp_path_factory.mktemp("my pets")
    table = read_photos([], Cache.from_directory()).table
    for index, (_, rows) in enumerate(list(table.groupby("identity"))[:12]):
        animal_directory = directory / ("test" if index < 3 else "train") / f"pet {index}"
        animal_directory.mkdir(parents=True)
        for path in sorted(rows["path"])[:4]:
            shutil.copy(path, animal_directory)
    return directory


@pytest.fixture(scope="session")
def fast_mask_settings(tmp_path_factory):
    """``KEY=VALUE`` overrides with which segmentation takes milliseconds."""
    return ["detector.model=none", f"detector.segmenter={save_small_sam(tmp_path_factory.mktemp('sam'))}"]


@pytest.fixture
def run_cli(capsys):
    """Run a `petreid` command in this process, check its exit status, and return its captured output."""

    def run_cli(*arguments, status=0):
        actual_status = harness.run_in_process("petreid", *arguments)
        output = capsys.readouterr()
        assert actual_status == status, output
        return output

    return run_cli
