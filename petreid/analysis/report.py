"""The HTML report: the conclusions, and then the results of each study and the settings that reproduce them."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from petreid.analysis import frames
from petreid.analysis.aggregation import Row
from petreid.analysis.charts import build_diagnostic_charts
from petreid.analysis.comparison import build_comparison_tables
from petreid.analysis.conclusion import conclusion
from petreid.analysis.figures.audits import AUDIT_COLUMNS, compute_audit_means
from petreid.analysis.figures.style import MAX_PLOTTED_ROWS
from petreid.analysis.labels import format_setting_value
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import MEMORY_COLUMN, TIME_COLUMN, format_heading, format_value
from petreid.analysis.page import Block, CodeBlock, Collapsible, Section, write_page
from petreid.analysis.pareto import DEFAULT_OBJECTIVES, parse_objectives
from petreid.analysis.pareto_report import ParetoReport
from petreid.analysis.population import list_population_notes
from petreid.analysis.selection import select_best_trial, select_featured_row
from petreid.analysis.side_by_side import build_test_set_tables
from petreid.analysis.summary import build_summary_tables
from petreid.analysis.worst_queries import build_photo_row, find_worst_queries
from petreid.rendering.tables import Table

_SECONDARY_COLUMNS = [
    *(f"test_{metric}" for metric in ("rank5", "other_day_map", "auc", "eer", "tar_1e2", "tar_1e3", "found_1e1")),
    TIME_COLUMN,
    MEMORY_COLUMN,
]


def write_report(
    studies: Sequence[StudyResults], path: str | Path, *, metric: str = "map", photos: bool = True
) -> None:
    """Write one HTML file, which opens offline, with the conclusions, tables and figures of studies.

    Args:
        studies: Studies from `load_studies`. The report shows real data before synthetic, and the latest study first.
        path: The file to write.
        metric: The score that selects and compares rows: ``"map"``, ``"rank1"``, ``"rank5"`` or ``"rank10"``.
        photos: Whether to show the worst test queries. Without them, the file has no photo and no animal's name.

    Raises:
        InputError: If `metric` is invalid.

    Example:
        >>> write_report(load_studies("runs"), "report.html", photos=False)
    """
    studies = sorted(studies, key=lambda study: (study.data.synthetic, -study.record.updated))
    conclusions = [Section(study.title, conclusion(study, metric)) for study in studies]
    sections = [_build_study_section(study, metric, photos) for study in studies]
    if test_set_tables := build_test_set_tables(studies[::-1]):
        conclusions.append(Section("Test sets side by side", test_set_tables))
    write_page(Path(path).expanduser(), "petreid report", [Section("Conclusion", subsections=conclusions), *sections])


def format_train_command(study: StudyResults, row: Row) -> str:
    """Return the shell command that reproduces `row`. It sets every setting, so it does not depend on a preset."""
    arguments = ["petreid", "train", *([] if study.data.synthetic else ["--data", "PHOTOS"])]
    if not row.untrained:
        arguments += ["--seeds", ",".join(map(str, row.requested_runs))]
    for key, value in row.settings.items():
        arguments += ["--set", f"{key}={format_setting_value(value)}"]
    return shlex.join(arguments)


def _build_study_section(study: StudyResults, metric: str, photos: bool) -> Section:
    audits = frames.audits(study.trials)
    figures = build_diagnostic_charts(study, audits, metric)

    def select_figures(*names: str) -> list[Block]:
        return [figures[name] for name in names if name in figures]

    curves = select_figures("training", "cmc", "roc", "open_set")
    if curves and len(study.rows) > MAX_PLOTTED_ROWS:
        curves.insert(0, "Drawn: the base, the baselines, and the rows with most seeds or best on validation.")
    blocks_by_title: dict[str, Sequence[Block]] = {
        "Scores": list(_iter_score_blocks(study)),
        "Comparisons": _build_comparison_blocks(study, metric),
        "Pareto fronts": list(_iter_front_blocks(study)),
        "DVE grid": select_figures("dve_grid"),
        "Search": select_figures("search_history", "search_importance"),
        "Curves": curves,
        "Audits": [*select_figures("corruptions", "background"), *_build_reranking_tables(study, audits)],
        "Worst queries": list(_iter_worst_query_blocks(study, metric)) if photos else [],
        "To repeat it": list(_iter_reproduction_blocks(study, metric)),
    }
    subsections = [Section(title, blocks) for title, blocks in blocks_by_title.items() if blocks]
    return Section(study.title, subsections=subsections)


def _iter_score_blocks(study: StudyResults) -> Iterator[Block]:
    yield from build_summary_tables(study)
    if columns := [column for column in _SECONDARY_COLUMNS if any(row.get_values(column) for row in study.rows)]:
        yield Collapsible("Verification, time and memory", build_summary_tables(study, columns)[:1])


def _build_comparison_blocks(study: StudyResults, metric: str) -> Sequence[Block]:
    tables = build_comparison_tables(study, metric)
    if len(tables) < 2 or len(study.rows) <= MAX_PLOTTED_ROWS:
        return tables
    return [tables[0], Collapsible("Against the untrained baselines", tables[1:])]


def _iter_front_blocks(study: StudyResults) -> Iterator[Block]:
    if len(study.candidates) > 1:
        report = ParetoReport(study, parse_objectives(DEFAULT_OBJECTIVES, "val", [study]))
        yield from report.iter_page_blocks(plot_secondary_fronts=False)


def _build_reranking_tables(study: StudyResults, audits: pd.DataFrame) -> list[Table]:
    header = ["setting", "ranking", *map(format_heading, AUDIT_COLUMNS)]
    cells = [
        [study.get_row_name(row), condition, *(format_value(scores[column], column) for column in AUDIT_COLUMNS)]
        for row, means in compute_audit_means(study, audits, "reranking").items()
        for condition, scores in means.iterrows()
    ]
    return [Table("Re-ranking", header, cells, list_population_notes(study, "test"), (0, 1))] if cells else []


def _iter_worst_query_blocks(study: StudyResults, metric: str) -> Iterator[Block]:
    row = select_featured_row(study, metric)
    if row is None:
        return
    trial = select_best_trial(row)
    if failed_queries := find_worst_queries(trial):
        name = study.get_row_name(row) + ("" if trial.seed is None else f" at seed {trial.seed}")
        yield (
            f"The test queries that {name} ranks worst, one per animal, each beside its top five and their cosine "
            "similarity."
        )
        yield from map(build_photo_row, failed_queries)


def _iter_reproduction_blocks(study: StudyResults, metric: str) -> Iterator[Block]:
    yield _build_environment_table(study)
    blocks: list[Block] = [*_build_settings_tables(study)]
    if row := select_featured_row(study, metric):
        has_plugin = any("@" in str(value) for value in row.settings.values())
        condition = ", once you replace each value that has an @ with your plug-in file" if has_plugin else ""
        blocks.append(f"This runs {study.get_row_name(row)} again{condition}:")
        blocks.append(CodeBlock(format_train_command(study, row)))
    yield Collapsible("Every setting and trial", blocks)


def _build_environment_table(study: StudyResults) -> Table:
    """List the data, library versions, hardware and pretrained weights of the trials, each distinct value once."""
    values_by_name: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for record in (trial.record for trial in study.trials):
        weights = {f"SHA-256 of {record.settings.get(key, key)}": digest for key, digest in record.weights.items()}
        data = {
            "data": record.data.name,
            "photos and split (cohort)": record.data.cohort,
            "recipe version": record.recipe,
        }
        for name, value in (data | record.versions | record.hardware | weights).items():
            values_by_name[name][str(value)] = None
    cells = [[name, ", ".join(values)] for name, values in values_by_name.items()]
    return Table("Data, versions and hardware", ["what", "value"], cells, text_columns=(0, 1))


def _build_settings_tables(study: StudyResults) -> list[Table]:
    """Return a table of the base's settings, and one of each row's overrides and trial ids."""
    base = study.record.base or study.rows[-1].settings
    base_cells = [[key, format_setting_value(value)] for key, value in base.items()]
    row_cells = []
    for row in study.rows:
        overrides = [
            f"{key}={format_setting_value(value)}" for key, value in row.settings.items() if base.get(key) != value
        ]
        trials = [trial.record.trial + ("" if trial.seed is None else f" seed {trial.seed}") for trial in row.trials]
        row_cells.append([study.get_row_name(row), " ".join(overrides), "\n".join(trials)])
    return [
        Table("Settings of the base", ["setting", "value"], base_cells, text_columns=(0, 1)),
        Table("What each row changes", ["setting", "changes", "trials"], row_cells, text_columns=(0, 1, 2)),
    ]
