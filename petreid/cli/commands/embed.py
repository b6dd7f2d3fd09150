"""`petreid embed`: writes the embeddings of photos to a Parquet file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from petreid.cli import options
from petreid.console import print_message, print_to_stderr
from petreid.errors import InputError


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="An exported model, a trial or an output directory.")],
    photos: Annotated[list[str], Argument(metavar="PHOTOS...", help="Photos, directories or tables.")],
    out: Annotated[Path, Option(metavar="FILE.parquet", help="One row per photo: path, identity, embedding.")],
    int8: options.Int8Option = False,
    cache_dir: options.CacheOption = None,
) -> None:
    """Write the embeddings of photos to a Parquet file."""
    from petreid.data.loading import read_any_photos
    from petreid.export.bundle import Bundle
    from petreid.export.overlap import list_overlap_warnings
    from petreid.formatting import format_count
    from petreid.matching.embedding import embed_rows, validate_embeddings_path, write_embeddings
    from petreid.store.cache import Cache

    out, cache = out.expanduser(), Cache.from_directory(cache_dir)
    if out.suffix.lower() != ".parquet":
        raise InputError(f"--out must end in .parquet, got '{out.name}'.")
    validate_embeddings_path(out)
    table, skipped = read_any_photos(photos, cache)
    for file in skipped:
        print_to_stderr(str(file))
    table = table.sort_values("path", kind="stable")
    bundle = Bundle.from_path(model, cache)
    for warning in list_overlap_warnings(bundle.seen_photos, table, cache):
        print_to_stderr(warning)
    if int8:
        bundle.model.quantize()
    write_embeddings(out, table, embed_rows(bundle.model, table))
    print_message(f"Wrote {format_count(len(table), 'embedding')} to {out}")
