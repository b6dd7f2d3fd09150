"""`petreid data`: summarizes a data set and its splits."""

import json
import os
from typing import Annotated, Any

from rich.table import Table
from typer import Argument

from petreid.cli import options
from petreid.console import console, print_message, to_plain_text
from petreid.errors import InputError
from petreid.formatting import format_count, format_data_name, format_list

_MAX_GROUP_LINES, _MAX_SKIPPED_LINES = 10, 20


def command(
    paths: Annotated[
        list[str] | None,
        Argument(metavar="[PATH]...", help="Directories or tables of photos, as for --data. Default: a synthetic set."),
    ] = None,
    changes: options.SetOption = None,
    out: options.OutOption = options.DEFAULT_OUT,
    cache_dir: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Summarize your photos and their splits. Near-duplicates and skipped files are listed with the reason."""
    from petreid.config.overrides import from_dotted, parse_assignments
    from petreid.data.loading import read_photos
    from petreid.data.splits import split_photos, summarize_dataset
    from petreid.store.cache import Cache
    from petreid.store.output_directory import OutputDirectory

    print_summary = _print_json if as_json else _print_text
    settings = from_dotted(parse_assignments(changes))
    photos = read_photos(paths or [], Cache.from_directory(cache_dir, settings.cache.max_gb))
    try:
        split = split_photos(photos, settings.split, OutputDirectory(out.expanduser()).list_split_paths())
    except InputError:
        print_summary(summarize_dataset(photos, None))
        raise
    print_summary(summarize_dataset(photos, split))


def _print_json(summary: dict[str, Any]) -> None:
    print(json.dumps(summary, indent=1))


def _print_text(summary: dict[str, Any]) -> None:
    name = format_data_name(summary["name"], summary["synthetic"])
    lines = [
        f"{name}: {format_count(summary['photos'], 'photo')} of {format_count(summary['identities'], 'animal')}",
        *summary["notes"],
    ]
    print_message("\n  ".join(lines))
    if summary["cohort"]:
        console.print("", _build_split_table(summary))
    _print_list("Groups of near-duplicates", list(map(_format_group, summary["groups"])), _MAX_GROUP_LINES)
    _print_list("Skipped", [f"{file['path']}: {file['reason']}" for file in summary["skipped"]], _MAX_SKIPPED_LINES)


def _print_list(title: str, items: list[str], max_lines: int) -> None:
    if items:
        overflow = [f"and {len(items) - max_lines:,} more, which --json lists"] if len(items) > max_lines else []
        print_message("\n  ".join([f"\n{title}: {len(items):,}", *items[:max_lines], *overflow]))


def _format_group(group: dict[str, Any]) -> str:
    filenames = format_list(map(os.path.basename, group["paths"]), 3)
    return f"{group['identity']}: {filenames} ({format_list(group['reasons'])})"


def _build_split_table(summary: dict[str, Any]) -> Table:
    table = Table("photos / animals", box=None)
    for split in summary["splits"]:
        table.add_column(split, justify="right")
    source_summaries = summary["sources"].items() if len(summary["sources"]) > 1 else ()
    for name, source_summary in [*source_summaries, ("all", summary)]:
        cells = [f"{counts['photos']:,} / {counts['identities']:,}" for counts in source_summary["splits"].values()]
        table.add_row(to_plain_text(name), *cells)
    return table
