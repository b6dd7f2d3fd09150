import numpy as np
import pandas as pd
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def background_biased_table(tmp_path_factory):
    """A table of wide photos whose box contains random pixels, so that only the background identifies the animal."""
    directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for animal in range(20):
        animal_directory = directory / ("train" if animal < 12 else "test") / f"dog {animal}"
        animal_directory.mkdir(parents=True)
        background = rng.integers(256, size=(2, 8, 3), dtype=np.uint8)
        for number in range(4):
            background[:, 3:5] = rng.integers(110, 146, size=(2, 2, 3))
            image = Image.fromarray(background).resize((256, 64), Image.Resampling.NEAREST)
            image.save(animal_directory / f"{number}.png")
    rows = [(path, path.parent.name, path.parent.parent.name) for path in directory.rglob("*.png")]
    table = pd.DataFrame(rows, columns=["path", "identity", "split"]).assign(x=96, y=0, w=64, h=64)
    table.to_csv(directory / "photos.csv", index=False)
    return directory / "photos.csv"
