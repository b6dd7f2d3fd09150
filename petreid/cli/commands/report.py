"""`petreid report`: writes the HTML report of studies."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from petreid.cli import options
from petreid.console import print_message


def command(
    directories: options.DirectoriesArgument = None,
    study: options.StudyOption = None,
    together: options.TogetherOption = False,
    metric: options.MetricOption = "map",
    photos: Annotated[bool, Option(help="Show the worst queries. Omit them to share the report.")] = True,
    figures: Annotated[Path | None, Option(metavar="DIR", help="Also save each figure there, as SVG and PDF.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: DIR/report.html.")] = None,
) -> None:
    """Write one HTML file of conclusions, tables and charts. It covers every study, and opens offline."""
    from petreid.analysis.charts import charts
    from petreid.analysis.labels import make_unique
    from petreid.analysis.loading import load_studies
    from petreid.analysis.report import write_report
    from petreid.analysis.saving import save_figures

    studies = load_studies(*options.resolve_directories(directories), study=study, together=together)
    page_path = options.resolve_page_path(out, directories, "report.html")
    write_report(studies, page_path, metric=metric, photos=photos)
    print_message(f"Report: {page_path}")
    if figures:
        stems = make_unique([_to_slug(f"{results.record.name} {results.data.name}")[:100] for results in studies])
        figures_by_name = {
            f"{_to_slug(stem)}-{name}": figure
            for stem, results in zip(stems, studies, strict=True)
            for name, figure in charts(results, metric=metric).items()
        }
        save_figures(figures_by_name, figures)
        print_message(f"Figures: {len(figures_by_name)} as SVG and PDF in {figures}")


def _to_slug(text: str) -> str:
    return re.sub(r"\W+", "-", text.lower()).strip("-")
