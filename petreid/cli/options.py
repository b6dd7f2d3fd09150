"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_OUT = Path("runs")
HTML_SUFFIXES = (".html", ".htm")

DirectoryArgument = Annotated[Path, Argument(metavar="[DIR]", help="The output directory of a sweep.")]
DirectoriesArgument = Annotated[
    list[Path] | None, Argument(metavar="[DIR]...", help=f"The output directories of sweeps. Default: {DEFAULT_OUT}.")
]
DataOption = Annotated[
    list[str] | None,
    Option("--data", metavar="PATH", help="A directory or table of photos; repeat to pool. Default: a synthetic set."),
]
OutOption = Annotated[Path, Option("--out", metavar="DIR", help="The output directory.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting; repeat for more.")
]
CacheOption = Annotated[
    Path | None, Option("--cache", metavar="DIR", help="The cache directory. Default: ~/.cache/petreid.")
]
Int8Option = Annotated[bool, Option("--int8", help="Quantize the model: faster on an x86 CPU.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
StudyOption = Annotated[str | None, Option("--study", metavar="NAME", help="Include only the studies of this name.")]
TogetherOption = Annotated[bool, Option("--together", help="Merge all studies on the same data and split into one.")]
MetricOption = Annotated[
    str, Option("--metric", metavar="NAME", help="The metric to compare rows by: map, rank1, rank5 or rank10.")
]


def resolve_directories(directories: list[Path] | None) -> list[Path]:
    return directories or [DEFAULT_OUT]


def resolve_page_path(out: Path | None, directories: list[Path] | None, default_name: str) -> Path:
    """Return `out` if it is an HTML file. Otherwise return `default_name` in `out`, or in the first directory."""
    if out is None:
        return resolve_directories(directories)[0].expanduser() / default_name
    out = out.expanduser()
    return out if out.suffix.lower() in HTML_SUFFIXES else out / default_name
