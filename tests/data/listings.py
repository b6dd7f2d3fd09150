"""Helpers that list sources whose photos are empty files, which is enough to test how they are labeled."""

import pandas as pd

from petreid.data.layouts import list_photos
from petreid.data.source import Source


def create_files(root, relative_paths):
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()
    return root


def write_records(path, records, **csv_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(records).to_csv(path, index=False, **csv_options)
    return path


def list_source(location, options=""):
    """Return the listing of `location`, with its rows indexed by their path relative to its directory."""
    listing = list_photos(Source.from_value(f"{location},{options}" if options else str(location)))
    root = location if location.is_dir() else location.parent
    listing.rows.index = listing.rows["path"].str.removeprefix(f"{root}/").to_numpy()
    listing.text = " ".join(listing.notes)
    return listing


def get_column(listing, column="identity"):
    return listing.rows[column].to_dict()


def list_animals(listing):
    return sorted(set(listing.rows["identity"]) - {"", "unknown"})
