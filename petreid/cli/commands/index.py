"""`petreid index`: creates or updates a gallery."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from petreid.cli import options
from petreid.console import print_message, print_to_stderr
from petreid.errors import InputError


def command(
    gallery: Annotated[Path, Option(metavar="DIR", help="The gallery's directory. It is created if needed.")],
    photos: Annotated[
        list[str] | None, Argument(metavar="PHOTOS...", help="Directories or tables, as for --data.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(metavar="DIR", help="An exported model, a trial or an output directory. Default: pretrained ViT-B."),
    ] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="NAME", help="Remove an animal, photo, directory or table; repeatable.")
    ] = None,
    int8: Annotated[bool, Option("--int8", help="Quantize a new gallery's model: faster on an x86 CPU.")] = False,
    undo: Annotated[bool, Option("--undo", help="Revert the last change; repeat for earlier ones.")] = False,
    cache_dir: options.CacheOption = None,
) -> None:
    """Create or update a gallery of known animals. Only new photos are embedded."""
    if undo and (photos or remove or model):
        raise InputError("--undo cannot be combined with PHOTOS, --remove or --model. Run it on its own.")
    if not (photos or remove or undo):
        raise InputError("PHOTOS is required. Pass a directory with one subdirectory per animal, or a table.")

    from petreid.formatting import format_count
    from petreid.matching.gallery import Gallery
    from petreid.matching.indexing import index_photos, undo_index

    if undo:
        summary = undo_index(gallery)
        change = f"Undo restored {format_count(summary.added, 'photo')} and removed {summary.removed:,}."
    else:
        summary = index_photos(photos or [], gallery, model=model, remove=remove or [], int8=int8, cache=cache_dir)
        change = f"Embedded {format_count(summary.added, 'new photo')} and removed {summary.removed:,}."
        change += " `petreid index --undo` reverts this." * bool(summary.removed)
    for file in summary.skipped:
        print_to_stderr(str(file))
    lines = [
        *summary.notes,
        change,
        f"{gallery} now contains {format_count(summary.photos, 'photo')} of {format_count(summary.animals, 'animal')}.",
    ]
    if len(summary.sources) > 1:
        lines += [f"  {format_count(count, 'photo')} from {origin}" for origin, count in summary.sources.items()]
    if summary.photos:
        score, basis = Gallery(gallery).threshold()
        lines.append(f"Searches will be uncalibrated. {basis}" if score is None else basis)
    print_message(*lines)
