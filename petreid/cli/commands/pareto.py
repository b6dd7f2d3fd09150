"""`petreid pareto`: prints and plots the Pareto fronts of studies."""

from pathlib import Path
from typing import Annotated

from typer import Option

from petreid.cli import options
from petreid.console import console, print_message, to_plain_text

_OBJECTIVE_HELP = (
    "A metric (map, rank1, tar_1e2, eer, ...), time, memory or a numeric setting. Append :max or :min to override its "
    "default direction. Repeat the option, or separate with commas. Default: rank1,map."
)


def command(
    directories: options.DirectoriesArgument = None,
    objective: Annotated[
        list[str] | None, Option("--objective", "--objectives", metavar="NAME[:max|:min]", help=_OBJECTIVE_HELP)
    ] = None,
    split: Annotated[str, Option(metavar="val|test", help="The split that the fronts are computed on.")] = "val",
    study: options.StudyOption = None,
    together: options.TogetherOption = False,
    show_all: Annotated[bool, Option("--all", help="Print every point of every front.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="The page of charts. Default: DIR/pareto.html.")] = None,
) -> None:
    """Show each study's Pareto fronts. It also reports whether any setting dominates the base beyond noise."""
    from petreid.analysis.loading import load_studies
    from petreid.analysis.page import write_page
    from petreid.analysis.pareto import parse_objectives
    from petreid.analysis.pareto_report import ParetoReport
    from petreid.rendering.tables import join_paragraphs

    studies = load_studies(*options.resolve_directories(directories), study=study, together=together, curves=False)
    objectives = parse_objectives(objective or (), split, studies)
    reports = [ParetoReport(results, objectives, show_all) for results in studies]
    for report in reports:
        console.print(
            join_paragraphs([to_plain_text(f"== {report.heading}", "bold"), *report.iter_terminal_blocks()]), ""
        )
    page_path = options.resolve_page_path(out, directories, "pareto.html")
    write_page(page_path, "Pareto fronts", [report.build_section() for report in reversed(reports)])
    print_message(f"Charts: {page_path}")
