"""Validates the settings of the commands that crop or mask photos without training."""

from petreid.config.overrides import from_dotted
from petreid.config.sections import FlatSettings
from petreid.config.settings import Settings
from petreid.errors import InputError


def parse_crop_settings(values: FlatSettings, *extra_sections: str) -> Settings:
    """Parse `values`, rejecting any key outside the sections `detector`, `cache` and `extra_sections`."""
    settings = from_dotted(values)
    for key in values:
        if key.partition(".")[0] not in ("detector", "cache", *extra_sections):
            raise InputError(f"The setting {key} has no effect on this command. Remove it from --set.")
    return settings
