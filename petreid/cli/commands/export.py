"""`petreid export`: writes a trial's model as a self-contained directory."""

from pathlib import Path
from typing import Annotated

from typer import Option

from petreid.cli import options
from petreid.console import console, print_message


def command(
    results: options.DirectoryArgument = options.DEFAULT_OUT,
    out: Annotated[Path, Option(metavar="DIR", help="A new directory for the model.")] = Path("model"),
    trial: Annotated[str | None, Option(metavar="ID", help="Default: the best trial on validation.")] = None,
    int8: options.Int8Option = False,
    cache_dir: options.CacheOption = None,
) -> None:
    """Export a trial's model as a self-contained directory. It includes match thresholds and a model card."""
    from petreid.export.bundle import export_model
    from petreid.rendering.tables import join_paragraphs

    model_card = export_model(results, out, trial=trial, int8=int8, cache=cache_dir)
    console.print(join_paragraphs(model_card), "")
    print_message(f"Wrote {out}")
