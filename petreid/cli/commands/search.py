"""`petreid search`: searches a gallery for the animal in the query photos."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from petreid.cli import options
from petreid.console import console, print_to_stderr
from petreid.errors import InputError


def command(
    photos: Annotated[list[Path], Argument(metavar="PHOTO...", help="One or more photos of the same animal.")],
    gallery: Annotated[Path, Option(metavar="DIR", help="A gallery that `petreid index` built.")],
    top: Annotated[int, Option(min=1, metavar="N", help="The number of animals to list.")] = 5,
    false_alarms: Annotated[
        float, Option(metavar="FRACTION", help="The maximum rate of likely matches in searches for an absent animal.")
    ] = 0.1,
    crop: Annotated[bool, Option(help="Crop the photos, if the model was trained on crops.")] = True,
    rerank: Annotated[bool, Option("--rerank", help="Order the candidates by k-reciprocal re-ranking.")] = False,
    insist: Annotated[bool, Option("--insist", help="Use photos even if their resolution is too low.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE.html", help="Also write the photos side by side.")] = None,
    as_json: options.JsonOption = False,
    cache_dir: options.CacheOption = None,
) -> None:
    """Find an animal in a gallery. It lists the most similar animals, and reports whether one is a likely match."""
    if html and html.suffix.lower() not in options.HTML_SUFFIXES:
        raise InputError(f"--html must be a file that ends in .html, got '{html}'.")
    with _pause_garbage_collection():
        from petreid.matching.gallery import Gallery

        result = Gallery(gallery, cache=cache_dir).search(
            photos, top=top, false_alarms=false_alarms, crop=crop, rerank=rerank, insist=insist
        )
    for warning in result.warnings:
        print_to_stderr(f"Warning: {warning}")
    if as_json:
        print(json.dumps(result.as_json()))
    else:
        console.print(result)
    if html:
        from petreid.matching.sheet import write_sheet

        write_sheet(result, html)
        print_to_stderr(f"Sheet: {html}")


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Skip the collections that importing torch triggers. Almost all the objects that it creates live until exit."""
    gc.disable()
    try:
        yield
    finally:
        # Move the new objects to the oldest generation, so that the next collection does not scan them all.
        # They cannot stay frozen: triton's nanobind would report them as leaks at exit.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
