"""Helpers that generate small photo datasets, and read and split them."""

import random

from PIL import ExifTags, Image

from petreid.config.sections import SplitSettings
from petreid.data.loading import read_photos
from petreid.data.splits import split_photos
from petreid.store.cache import Cache


def write_photo(path, seed=None, size=(16, 12), day=None):
    """Write a JPEG of random pixels that are determined by `seed`, or by default by `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.frombytes("RGB", size, random.Random(str(seed or path)).randbytes(3 * size[0] * size[1]))
    exif = Image.Exif()
    if day:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{day} 12:00:00"
    image.save(path, "JPEG", exif=exif)
    return path


def write_photos(root, relative_paths):
    """Write a distinct photo at each of `relative_paths`, and return `root`."""
    for relative_path in relative_paths:
        write_photo(root / relative_path, seed=relative_path)
    return root


def write_animal_photos(root, identities, photos=3, tag=""):
    """Write one directory of photos per identity, and return `root`. Different tags produce different images."""
    for identity in identities:
        for index in range(photos):
            write_photo(root / str(identity) / f"{index}.jpg", seed=f"{tag} {identity} {index}")
    return root


def read_sources(*sources):
    return read_photos(sources, Cache.from_directory())


def split_sources(*sources, **settings):
    return split_photos(read_sources(*sources), SplitSettings(**settings))


def get_identities(table, *splits):
    return set(table.loc[table["split"].isin(splits), "identity"])


def get_labels(table, root, column="identity"):
    """Return the values of `column`, keyed by path relative to `root`."""
    return dict(zip(table["path"].str.removeprefix(f"{root}/"), table[column].fillna(""), strict=True))
