"""The input of the search runner: a `Search` and its options, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from petreid.config.overrides import to_dotted
from petreid.config.recipe import load_plugins
from petreid.config.sections import FlatSettings
from petreid.config.settings import Settings
from petreid.errors import InputError
from petreid.sweep.options import Options
from petreid.sweep.search.space import Range, Space, cast_range, select_family_space
from petreid.sweep.study import Study, grid

_PLUGIN_KEYS = ("method", "loss", "backbone")


@dataclass(frozen=True)
class SearchSpec:
    name: str
    space: Space
    base: FlatSettings
    families: Sequence[FlatSettings]
    objectives: Sequence[str]
    seeds: Sequence[int]
    max_points: int
    """The budget of each family, over all runs."""
    max_seconds: float
    finalist_count: int
    options: Options

    def build_settings(self, points: Sequence[FlatSettings], *, all_seeds: bool = False) -> list[Settings]:
        """Return the settings of `points` at the first seed, or at every seed."""
        seeds = self.seeds if all_seeds else self.seeds[:1]
        return Study(self.name, points, self.base).build_settings(replace(self.options, seeds=seeds))

    def build_baseline_settings(self) -> list[Settings]:
        return Study(self.name, base=self.base).build_baseline_settings(self.options)

    def build_family_space(self, fixed: FlatSettings) -> Space:
        """Return the space of the family with the overrides `fixed`. Each range has the type of its setting."""
        space = select_family_space(self.space, fixed, self.build_settings([{}])[0].loss)
        choices = {key: values for key in _PLUGIN_KEYS if (values := space.get(key)) and not isinstance(values, Range)}
        points = [fixed | point for point in grid(choices)]
        return {
            key: self._resolve_range(key, values, points) if isinstance(values, Range) else values
            for key, values in space.items()
        }

    def _resolve_range(self, key: str, interval: Range, points: Sequence[FlatSettings]) -> Range:
        """Find the setting's type by validating a float: an integer setting converts it, or rejects its fraction."""
        values = []
        for settings in self.build_settings([point | {key: float(interval.low)} for point in points]):
            if key.startswith("own."):
                options = (plugin.options for plugin in load_plugins(settings).values())
                values += [option[name] for option in options if (name := key.removeprefix("own.")) in option]
            else:
                values.append(to_dotted(settings)[key])
        if len({isinstance(value, int) for value in values}) > 1:
            raise InputError(
                f"{key} is an integer in one plug-in and a float in another, so one Range cannot serve both. "
                "Search them as separate families, or rename one parameter."
            )
        return cast_range(key, interval, is_integer=isinstance(values[0], int)) if values else interval
