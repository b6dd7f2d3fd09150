"""`petreid clean`: deletes the cache, and the stale files of an output directory."""

import sys
from typing import Annotated

import typer
from rich.filesize import decimal

from petreid.cli import options
from petreid.console import print_message
from petreid.errors import InputError
from petreid.formatting import format_list
from petreid.store.cache import Cache
from petreid.store.cleanup import find_cache_entries, find_stale_files, measure_total_size, remove_paths
from petreid.store.locks import is_directory_locked
from petreid.store.output_directory import MARKER_FILE, OutputDirectory


def command(
    out: options.DirectoryArgument = options.DEFAULT_OUT,
    cache_dir: options.CacheOption = None,
    yes: Annotated[bool, typer.Option("--yes", help="Remove the stale files without confirmation.")] = False,
) -> None:
    """Delete the cache, and offer to remove stale files. Results, models and your own files are always kept."""
    cache = Cache.from_directory(cache_dir)
    directory = OutputDirectory.open(out) if out != options.DEFAULT_OUT or (out / MARKER_FILE).exists() else None
    for path in [cache.directory, *([directory.path] if directory else [])]:
        if is_directory_locked(path):
            raise InputError(f"A petreid command is running in {path}. Run `petreid clean` after it ends.")
    cache_paths = find_cache_entries(cache)
    cache_size = measure_total_size(cache_paths)
    remove_paths(cache_paths, cache.directory)
    print_message(f"Freed {decimal(cache_size)} of cache in {cache.root}.")
    if other_names := sorted(path.name for path in cache.directory.glob("*") if path.name != "running"):
        print_message(f"Kept what petreid did not write in {cache.directory}: {format_list(other_names)}.")

    if directory and (stale_files := find_stale_files(directory.path)):
        print_message(f"{out} also contains:")
        for description, paths in stale_files.items():
            print_message(f"  {decimal(measure_total_size(paths))} in {len(paths)} {description}")
        if yes or (sys.stdin.isatty() and typer.confirm("Remove them?")):
            remove_paths([path for paths in stale_files.values() for path in paths], directory.path)
            print_message("Removed.")
        else:
            print_message("Kept. Add --yes to remove them.")
