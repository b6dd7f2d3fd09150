import shutil

import pytest

from petreid.matching.indexing import index_photos
from tests.export.fixtures import holdout_photos, model_directory, output_directory, trials  # noqa: F401


@pytest.fixture
def source_directory(holdout_photos, tmp_path):  # noqa: F811
    """Seven test animals, with the first three photos of each."""
    directory = tmp_path / "shelter"
    for animal_index, photos in enumerate(holdout_photos[:7]):
        (animal_directory := directory / f"pet {animal_index}").mkdir(parents=True)
        for photo_index, photo in enumerate(photos[:3]):
            shutil.copy(photo, animal_directory / f"{photo_index}.jpg")
    return directory


@pytest.fixture
def gallery_path(source_directory, model_directory, tmp_path):  # noqa: F811
    index_photos(source_directory, tmp_path / "gallery", model=model_directory)
    return tmp_path / "gallery"
