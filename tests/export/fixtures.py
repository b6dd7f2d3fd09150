"""Trained and exported models, for the tests of both `export` and `matching`."""

import pytest

from petreid.data.loading import read_photos
from petreid.export.bundle import export_model
from petreid.store.cache import Cache
from tests import harness


@pytest.fixture(scope="session")
def trials(tmp_path_factory):
    """Two trials on the demo set, in one output directory, by method."""
    directory = tmp_path_factory.mktemp("runs")
    return {method: harness.run_test_trial((), directory, {"method": method}) for method in ("whitened", "dual_stream")}


@pytest.fixture(scope="session")
def output_directory(trials):
    return trials["whitened"].path.parents[1]


@pytest.fixture(scope="session")
def model_directory(trials, output_directory, tmp_path_factory):
    """An export of the `whitened` trial."""
    directory = tmp_path_factory.mktemp("model")
    export_model(output_directory, directory, trial=trials["whitened"].path.name)
    return directory


@pytest.fixture(scope="session")
def holdout_photos():
    """The photo paths of the demo set's test animals, as one list per animal."""
    table = read_photos([], Cache.from_directory()).table.dropna(subset="split").query("split not in ['train', 'val']")
    return [sorted(rows["path"]) for _, rows in table.groupby("identity")]
