"""`petreid collect`: merges output directories into Parquet files."""

from pathlib import Path
from typing import Annotated

from typer import Option

from petreid.cli import options
from petreid.console import print_message

_DEFAULT_DESTINATION = Path("collected")


def command(
    directories: options.DirectoriesArgument = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help=f"The destination. Default: DIR if there is only one, or else {_DEFAULT_DESTINATION}."
        ),
    ] = None,
) -> None:
    """Merge output directories into Parquet files. They contain trials, epochs and audits. Sweeps may be running."""
    from petreid.analysis.collect import write_collection
    from petreid.formatting import format_count

    sources = options.resolve_directories(directories)
    destination = out or (sources[0] if len(sources) == 1 else _DEFAULT_DESTINATION)
    for path, frame in write_collection(sources, destination).items():
        print_message(f"{path}: {format_count(len(frame), 'row')}")
