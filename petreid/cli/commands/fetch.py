"""`petreid fetch`: downloads pretrained weights for offline use."""

from typing import Annotated

from typer import Option

from petreid.cli import options
from petreid.config.overrides import parse_assignments
from petreid.config.presets import PRESETS, apply_preset
from petreid.config.registry import METHODS
from petreid.console import print_message
from petreid.store.cache import Cache
from petreid.store.weights import locate_weights


def command(
    preset: Annotated[str, Option(metavar="NAME", help=f"{', '.join(PRESETS)}.")] = "paper",
    changes: options.SetOption = None,
    cache_dir: options.CacheOption = None,
) -> None:
    """Download a preset's weights for offline use. Add --set crop=silhouette for the detector and SAM."""
    from petreid.sweep.resolution import RecipeResolver

    overrides, cache = parse_assignments(changes), Cache.from_directory(cache_dir)
    resolver = RecipeResolver("fp32", cache)
    variants = [apply_preset(preset, overrides), *(apply_preset(preset, {"method": method}) for method in METHODS)]
    weight_files = (file for settings in variants for file in resolver.resolve_recipe(settings).weight_files)
    for path in dict.fromkeys(locate_weights(file, cache) for file in weight_files):
        print_message(path)
