import numpy as np
import pandas as pd
import pytest

from petreid.data.file_scan import inspect_files
from petreid.data.schema import BOX_COLUMNS
from petreid.store.cache import Cache


@pytest.fixture
def cache(tmp_path):
    return Cache.from_directory(tmp_path / "cache")


@pytest.fixture
def make_table(cache):
    """A factory for a table of photo files, which all have the same `box`, or none."""

    def build_table(*paths, box=(np.nan,) * 4):
        paths = list(map(str, paths))
        rows = pd.DataFrame({"path": paths, "digest": inspect_files(paths, cache)["digest"][paths].tolist()})
        return rows.assign(**dict(zip(BOX_COLUMNS, box, strict=True)))

    return build_table
