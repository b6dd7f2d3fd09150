"""`petreid summary`: prints or exports the result tables of studies."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from petreid.cli import options
from petreid.console import console, print_message
from petreid.errors import InputError


class TableFormat(StrEnum):
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"


_FORMATS_BY_SUFFIX = {".md": TableFormat.MARKDOWN, ".tex": TableFormat.LATEX, ".csv": TableFormat.CSV}


def command(
    directories: options.DirectoriesArgument = None,
    study: options.StudyOption = None,
    together: options.TogetherOption = False,
    metric: options.MetricOption = "map",
    columns: Annotated[
        str | None, Option(metavar="A,B", help="The table's columns, such as val_map,test_tar_1e2,time.")
    ] = None,
    table_format: Annotated[
        TableFormat | None, Option("--format", case_sensitive=False, help="Export the tables in this format.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Export to a .md, .tex or .csv file.")] = None,
) -> None:
    """Show each study's table and winner. Every row is compared with the base and the baselines."""
    from petreid.analysis.comparison import build_comparison_tables
    from petreid.analysis.conclusion import conclusion
    from petreid.analysis.loading import load_studies
    from petreid.analysis.pareto import parse_columns
    from petreid.analysis.side_by_side import build_test_set_tables
    from petreid.analysis.summary import build_summary_tables
    from petreid.rendering.tables import join_paragraphs, to_csv, to_latex, to_markdown
    from petreid.store.file_io import write_bytes

    if out and not (table_format := table_format or _FORMATS_BY_SUFFIX.get(out.suffix.lower())):
        raise InputError(f"--out should end in .md, .tex or .csv unless --format is given, got '{out}'.")
    studies = load_studies(*options.resolve_directories(directories), study=study, together=together, curves=False)
    table_columns = parse_columns(columns, studies)
    if table_format is TableFormat.CSV:
        import pandas as pd

        from petreid.analysis import frames

        text = to_csv(pd.concat([frames.summary(results, table_columns, metric) for results in studies]))
    else:
        tables = {
            results: build_summary_tables(results, table_columns) + build_comparison_tables(results, metric)
            for results in studies
        }
        test_set_tables = build_test_set_tables(studies)
        if table_format is None:
            for results in studies:
                console.print(join_paragraphs([*tables[results], *conclusion(results, metric)]), "")
            for table in test_set_tables:
                console.print(table, "")
            return
        format_tables = to_latex if table_format is TableFormat.LATEX else to_markdown
        text = format_tables([*(table for results in studies for table in tables[results]), *test_set_tables])
    if out:
        write_bytes(out.expanduser(), text.encode())
        print_message(f"Wrote {out}")
    else:
        echo(text, nl=False)
