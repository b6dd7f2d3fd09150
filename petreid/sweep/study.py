"""The definition of a study: the settings to compare, and the seeds to replicate them at."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from petreid.config.presets import apply_preset
from petreid.config.registry import BASELINES
from petreid.config.sections import FlatSettings
from petreid.config.settings import Settings
from petreid.data.source import Source
from petreid.errors import InputError
from petreid.store.records import SpreadKind
from petreid.sweep.options import Options

if TYPE_CHECKING:
    from pandas import DataFrame


def grid(axes: Mapping[str, Iterable[Any]]) -> list[FlatSettings]:
    """Build the Cartesian product of some settings' values.

    Args:
        axes: The values of each setting, by dotted key.

    Returns:
        One point per combination, for `Study.points`. The last axis varies fastest.

    Example:
        >>> grid({"loss": ["arcface", "circle"], "dve.weight": [0.2]})
        [{'loss': 'arcface', 'dve.weight': 0.2}, {'loss': 'circle', 'dve.weight': 0.2}]
    """
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


@dataclass(frozen=True)
class Study:
    """A comparison of settings, each replicated at several seeds.

    Args:
        name: The study's name in the results.
        points: The overrides of each table row, by dotted key. ``None`` keeps the preset's value, and `seed` pins the
            point's seed.
        base: The overrides that all points have in common. The user's settings take precedence over them.
        seeds: The seeds at which each point runs.
        sources: For a published protocol, the default `Source` options of each ``--data``, in order.
        published: The protocol's published counts, which are printed with the plan.
        apart: Run on each ``--data`` separately instead of pooling them. Sources marked `use=train` or `use=test` stay
            together.
        paper_by_data: With `apart` and the `paper` preset, further overrides of `base`, by data set name.
        columns: The metrics in the study's table, instead of the default ones.
        spread: What ± means in that table: `std`, or `interval` for the 95% t interval of the mean over seeds.

    Example:
        >>> study = Study("margins", points=grid({"arcface.margin": [0.3, 0.5]}), seeds=[7, 42])
    """

    name: str
    points: Sequence[FlatSettings] = ({},)
    base: FlatSettings = field(default_factory=dict)
    seeds: Sequence[int] = (42,)
    sources: Sequence[Mapping[str, Any]] = ()
    published: str = ""
    apart: bool = False
    paper_by_data: Mapping[str, FlatSettings] = field(default_factory=dict)
    columns: Sequence[str] = ()
    spread: SpreadKind = "std"

    def run(self, **options: Any) -> "DataFrame":
        """Run the trials that the output directory does not have yet.

        Args:
            **options: The fields of `Options`, such as `data`, `out`, `preset`, `settings` and `dry_run`.

        Returns:
            This study's rows of `results.parquet`. After a dry run, its trials' ids, statuses and settings.

        Raises:
            InputError: If an option, a setting or the data is invalid. A failed trial is a row, not an exception.

        Example:
            >>> results = Study("losses", grid({"loss": ["arcface", "circle"]})).run(data="photos", out="runs")
        """
        import pandas as pd

        runs = self.split_by_source(Options(**options))
        return pd.concat([study._run_pooled(run_options) for study, run_options in runs], ignore_index=True)

    def split_by_source(self, options: Options) -> list[tuple["Study", Options]]:
        """Split a study with `apart` into one run per data set.

        Args:
            options: The options of the whole study.

        Returns:
            The study and the options of each run. Without `apart`, there is one run.

        Raises:
            InputError: With `apart`, if the path of a source does not exist.

        Example:
            >>> len(Study("species", apart=True).split_by_source(Options(data=["cats", "dogs"])))
            2
        """
        if not (self.apart and options.sources):
            return [(self, options)]
        sources = [Source.from_value(value) for value in options.sources]
        for source in sources:  # Fail now, not hours later when the run reaches this source.
            if isinstance(source.location, Path) and not source.location.exists():
                raise InputError(f"--data {source.location} does not exist.")
        standalone = [source for source in sources if source.options.use == "all"]
        runs = [
            (self._apply_paper_overrides(source.name, options), replace(options, data=[source]))
            for source in standalone
        ]
        if pooled := [source for source in sources if source not in standalone]:
            runs.append((self, replace(options, data=pooled)))
        return runs

    def build_settings(self, options: Options) -> list[Settings]:
        """Apply the preset, `base`, the user's settings and each point, in that order.

        Args:
            options: The options of the run.

        Returns:
            The settings of each point at each seed, without the baselines.

        Raises:
            InputError: If there is no point, a point varies `split.*`, or the user sets a key that a point varies.

        Example:
            >>> [settings.seed for settings in Study("replicates", seeds=[1, 2]).build_settings(Options())]
            [1, 2]
        """
        overrides = dict(options.settings)
        seeds = [overrides.pop("seed"), *options.seeds] if "seed" in overrides else options.seeds
        self._validate_points(overrides)
        return [
            apply_preset(options.preset_name, self.base | overrides | point | {"seed": seed})
            for point in self.points
            for seed in seeds or ([point["seed"]] if "seed" in point else self.seeds)
        ]

    def build_baseline_settings(self, options: Options) -> list[Settings]:
        """Configure the untrained baselines: the study's backbone, without the preset's values for the study's method.

        Args:
            options: The options of the run.

        Returns:
            The settings of each baseline, or an empty list if `options.baselines` is false.

        Example:
            >>> [settings.method for settings in Study("any").build_baseline_settings(Options())]
            ['zero_shot', 'whitened']
        """
        base = self._build_base_settings(options)
        overrides = self.base | dict(options.settings) | {"backbone": base.backbone}
        if base.method == "joined" or base.embed.whiten:  # Then `whitening.*` configures the study's method.
            overrides = {key: value for key, value in overrides.items() if not key.startswith("whitening.")}
        methods = BASELINES if options.baselines else ()
        return [apply_preset(options.preset_name, overrides | {"method": method}) for method in methods]

    def _run_pooled(self, options: Options) -> "DataFrame":
        from petreid.sweep.runner import StudySpec, execute_study  # Imports pandas, which `--help` must not load.

        trials, base = self.build_settings(options), self._build_base_settings(options)
        unvaried = (settings for settings in trials if settings.model_copy(update={"seed": base.seed}) == base)
        spec = StudySpec(
            name=self.name,
            trials=trials,
            baselines=self.build_baseline_settings(options),
            base=next(unvaried, trials[0]),
            max_cache_gb=base.cache.max_gb,
            notes=[f"The paper has {self.published}."] if self.published else [],
            columns=self.columns,
            spread=self.spread,
        )
        return execute_study(spec, self._apply_source_defaults(options))

    def _build_base_settings(self, options: Options) -> Settings:
        return apply_preset(options.preset_name, self.base | dict(options.settings))

    def _validate_points(self, overrides: FlatSettings) -> None:
        if not self.points:
            raise InputError(f"Study.points must have at least one point, but the study {self.name} has no points.")
        for key in overrides:
            if any(point.get(key) is not None for point in self.points):
                raise InputError(f"{self.name} varies {key}, so it cannot be set for all trials. Edit the study.")
        if split_keys := [key for point in self.points for key in point if key.startswith("split.")]:
            raise InputError(f"{split_keys[0]} cannot be varied: trials on different splits cannot be compared.")

    def _apply_paper_overrides(self, data_name: str, options: Options) -> "Study":
        if options.preset_name != "paper":
            return self
        overrides_by_name = {name.casefold(): overrides for name, overrides in self.paper_by_data.items()}
        return replace(self, base=self.base | overrides_by_name.get(data_name.casefold(), {}))

    def _apply_source_defaults(self, options: Options) -> Options:
        if not self.sources:
            return options
        if len(options.sources) != len(self.sources):
            expected = " ".join(f"--data {source.get('name', 'PATH')}" for source in self.sources)
            raise InputError(
                f"{self.name} follows a published protocol, and got {len(options.sources)} of its "
                f"{len(self.sources)} data sets. Pass: {expected}"
            )
        pairs = zip(options.sources, self.sources, strict=True)
        return replace(options, data=[Source.from_value(source, **defaults) for source, defaults in pairs])
