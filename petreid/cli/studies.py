"""Turns studies and searches into commands, with the options of every command that runs trials."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from petreid.cli import options
from petreid.cli.app import run_script
from petreid.config.overrides import parse_assignments
from petreid.config.presets import PRESETS
from petreid.errors import InputError
from petreid.store.file_io import read_settings
from petreid.sweep.options import Options
from petreid.sweep.search.definition import Search
from petreid.sweep.study import Study

if TYPE_CHECKING:
    from pandas import DataFrame

EXIT_TRIALS_FAILED = 1


def run_study(study: Study) -> None:
    """Run a study as a script with the shared trial options, and then exit.

    Args:
        study: The study to run. The docstring of the calling script is the text of ``--help``.

    Example:
        >>> run_study(Study("margins", points=grid({"arcface.margin": [0.3, 0.5]})))
    """

    @runs_trials()
    def run_command(run_options: Options) -> "DataFrame":
        return study.run(**vars(run_options))

    run_script(run_command, help=sys.modules["__main__"].__doc__)


def run_search(search: Search) -> None:
    """Run a search as a script with the options of `run_study` and options for its budget, and then exit.

    Args:
        search: The search to run. The docstring of the calling script is the text of ``--help``.

    Example:
        >>> run_search(Search("rates", space={"train.lr": Range(1e-4, 1e-2, log=True)}))
    """

    @runs_trials()
    def run_command(
        run_options: Options,
        trials: Annotated[int, Option(metavar="N", help="The budget in trials, over all runs.")] = search.trials,
        minutes: Annotated[float, Option(metavar="N", help="Start no trial after this many minutes.")] = search.minutes,
        objectives: Annotated[str, Option(help="val_map, val_rank1, or both.")] = ",".join(search.objectives),
        losses: Annotated[str, Option(metavar="A,B", help="Search each of these losses with the full budget.")] = "",
    ) -> "DataFrame":
        families = [{"loss": loss} for loss in _split_list(losses)] or search.families
        updated = replace(search, trials=trials, minutes=minutes, objectives=_split_list(objectives), families=families)
        return updated.run(**vars(run_options))

    run_script(run_command, help=sys.modules["__main__"].__doc__)


def runs_trials(*excluded_options: str) -> Callable[[Callable[..., "DataFrame | None"]], Callable[..., None]]:
    """Turn a function whose first parameter is `Options` into a command with the options that fill it.

    Args:
        *excluded_options: The names of shared options that the command does not offer, such as ``"address"``.

    Returns:
        A decorator. The command exits with status 1 if the function returns a table with a trial that has no result.

    Example:
        >>> @runs_trials()
        ... def main(options: Options) -> DataFrame:
        ...     return study.run(**vars(options))
        >>> run_script(main)
    """

    def decorate_function(function: Callable[..., "DataFrame | None"]) -> Callable[..., None]:
        shared_parameters = {
            name: parameter
            for name, parameter in inspect.signature(_parse_options).parameters.items()
            if name not in excluded_options
        }

        @wraps(function)
        def run_command(**arguments: Any) -> None:
            run_options = _parse_options(**{name: arguments.pop(name) for name in shared_parameters})
            results = function(run_options, **arguments)
            if results is not None and not run_options.dry_run and not results["status"].isin(["done", "pruned"]).all():
                raise typer.Exit(EXIT_TRIALS_FAILED)

        parameters = [*list(inspect.signature(function).parameters.values())[1:], *shared_parameters.values()]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_function


def _parse_options(
    data: options.DataOption = None,
    out: options.OutOption = options.DEFAULT_OUT,
    preset: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(PRESETS)}. Default: paper, or demo without --data.")
    ] = None,
    settings: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of settings; --set overrides it.")
    ] = None,
    changes: options.SetOption = None,
    seeds: Annotated[str | None, Option(metavar="7,42,123", help="Run every point at these seeds.")] = None,
    baselines: Annotated[bool, Option(help="Include the untrained zero_shot and whitened.")] = True,
    address: Annotated[str | None, Option(metavar="RAY", help="Run on this Ray cluster: HOST:PORT or auto.")] = None,
    ray: Annotated[bool, Option(help="Without Ray, trials run in this process, sequentially.")] = True,
    cache: options.CacheOption = None,
    threads: Annotated[int | None, Option(metavar="N", help="The number of CPU threads for each trial.")] = None,
    gpu_memory: Annotated[float | None, Option(metavar="GB", help="The memory limit for each GPU.")] = None,
    gpus_per_trial: Annotated[
        float | None, Option(metavar="FRACTION", help="The fraction of a GPU for each trial. Default: the fastest.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and run nothing.")] = False,
) -> Options:
    """Build `Options` from the command line. `runs_trials` adds this signature to each command."""
    return Options(
        data=data,
        out=out,
        preset=preset,
        settings=(read_settings(settings) if settings else {}) | parse_assignments(changes),
        seeds=[] if seeds is None else _parse_seeds(seeds),
        baselines=baselines,
        address=address,
        ray=ray,
        cache=cache,
        threads=threads,
        gpu_memory=gpu_memory,
        gpus_per_trial=gpus_per_trial,
        dry_run=dry_run,
    )


def _split_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse_seeds(text: str) -> list[int]:
    items = _split_list(text)
    if not items or not all(item.isdecimal() for item in items):
        raise InputError(f"--seeds must be whole numbers such as 7,42,123, got '{text}'.")
    return [int(item) for item in items]
