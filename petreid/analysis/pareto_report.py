"""The Pareto fronts of a study as tables, text and charts, for the terminal and for HTML pages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from petreid.analysis.bootstrap import RESAMPLABLE_COLUMN
from petreid.analysis.figures.pareto import plot_front
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import format_heading, format_value, get_column_split, is_fraction
from petreid.analysis.page import Block, Section
from petreid.analysis.pareto import Front, Objective, compute_fronts, select_main_fronts
from petreid.analysis.population import list_population_notes
from petreid.analysis.selection import explain_missing_winner
from petreid.analysis.significance import run_dominance_tests
from petreid.analysis.summary import format_row_name, list_data_notes, list_frozen_notes, list_missing_trial_notes
from petreid.formatting import format_count, format_list
from petreid.rendering.tables import Table

_SATURATION_THRESHOLD = 0.99
_MAX_FRONTS = 6
_MAX_TABLE_ROWS = 25
_MAX_OPTIMAL_NAMES = 6
_MAX_DOMINATED_NAMES = 5


@dataclass(frozen=True)
class ParetoReport:
    """The fronts of a study. Unless `show_all` is set, a front that adds no row gets text instead of a table."""

    study: StudyResults
    objectives: Sequence[Objective]
    show_all: bool = False

    @property
    def heading(self) -> str:
        return f"{self.study.title}: fronts over {format_list(self.objectives)}"

    @cached_property
    def fronts(self) -> list[Front]:
        return compute_fronts(self.study, self.objectives)

    @cached_property
    def tables(self) -> dict[Front, Table]:
        nonempty_fronts = [front for front in self.fronts if front.points]
        fronts = nonempty_fronts if self.show_all else select_main_fronts(nonempty_fronts)[:_MAX_FRONTS]
        tables = {front: _build_front_table(self.study, front, show_all=self.show_all) for front in fronts}
        for front, table in tables.items():
            table.notes.extend([] if self.refusal else _format_dominance(self.study, front))
            table.notes.extend(list_population_notes(self.study))
        return tables

    @cached_property
    def refusal(self) -> str | None:
        """Why no point is said to dominate another, if an objective is a score on too few validation animals."""
        uses_validation = any(get_column_split(objective.column) == "val" for objective in self.objectives)
        return explain_missing_winner(self.study) if uses_validation else None

    @property
    def secondary_fronts(self) -> list[Front]:
        """The fronts that compare several rows but have no table."""
        return [
            front
            for front in self.fronts
            if front not in self.tables and len(front.points) + len(front.incomplete_rows) > 1
        ]

    @cached_property
    def dominance_paragraphs(self) -> list[str]:
        return [self.refusal] if self.refusal else list(map(str, run_dominance_tests(self.study, self.objectives)))

    @cached_property
    def notes(self) -> list[str]:
        legend = _format_legend(self.objectives) if self.tables else "No finished trial has all these objectives."
        return [legend, *_list_caveats(self.study, self.objectives)]

    def iter_terminal_blocks(self) -> Iterator[str | Table]:
        yield from self.tables.values()
        yield from self._describe_secondary_fronts()
        yield "\n".join(self.notes)
        yield from self.dominance_paragraphs

    def iter_page_blocks(self, *, plot_secondary_fronts: bool) -> Iterator[Block]:
        yield from self.dominance_paragraphs
        for front, table in self.tables.items():
            yield from (plot_front(self.study, front), table)
        if plot_secondary_fronts:
            yield from (plot_front(self.study, front) for front in self.secondary_fronts[:_MAX_FRONTS] if front.points)
        yield from (paragraph.replace("\n", " ") for paragraph in self._describe_secondary_fronts())
        yield from self.notes

    def build_section(self) -> Section:
        return Section(self.heading, list(self.iter_page_blocks(plot_secondary_fronts=True)))

    def _describe_secondary_fronts(self) -> Iterator[str]:
        if self.refusal:
            return
        for front in self.secondary_fronts[:_MAX_FRONTS]:
            yield f"{front.name.capitalize()}: " + "\n".join(_format_dominance(self.study, front))
        if omitted_fronts := self.secondary_fronts[_MAX_FRONTS:]:
            yield f"{format_count(len(omitted_fronts), 'more seed')}: --all shows their fronts."


def _build_front_table(study: StudyResults, front: Front, *, show_all: bool) -> Table:
    """List the optimal points and then the dominated ones. Truncation never drops the base or a baseline."""
    points, columns = front.points, front.columns
    indices = [
        index
        for rank, index in enumerate(front.sorted_indices)
        if show_all or rank < _MAX_TABLE_ROWS or study.is_reference(points[index].row)
    ]
    cells = [
        [
            format_row_name(study, points[index].row),
            str(len(points[index].seeds)),
            *(format_value(points[index].get_spread(column).mean, column) for column in columns),
            "yes" if front.on_front[index] else "no",
            f"{front.stability[index]:.0%}",
        ]
        for index in indices
    ]
    omitted_count = len(points) - len(indices)
    notes = [f"{omitted_count:,} more points: --all lists them."] if omitted_count else []
    header = ["setting", "n", *map(format_heading, columns), "on front", "stays"]
    return Table(front.name.capitalize(), header, cells, notes)


def _format_dominance(study: StudyResults, front: Front) -> list[str]:
    """Return one sentence for each group of optimal points that dominate the same points."""
    names = [study.get_row_name(point.row) for point in front.points]
    groups: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for index in front.optimal_indices[:_MAX_OPTIMAL_NAMES]:
        dominated = sorted(front.list_dominated(index), key=lambda other: front.points[other].row is not study.base)
        groups[tuple(dominated)].append(names[index] + front.points[index].row.detail_suffix)
    sentences = []
    for dominated_indices, optimal_names in groups.items():
        subject = format_list(optimal_names, _MAX_OPTIMAL_NAMES)
        copula, verb = ("is", "dominates") if len(optimal_names) == 1 else ("are", "dominate")
        if not dominated_indices:
            sentences.append(f"{subject} {copula} on the front, and {verb} nothing.")
        elif len(dominated_indices) == len(names) - len(optimal_names) > _MAX_DOMINATED_NAMES:
            sentences.append(f"{subject} {verb} all {len(dominated_indices):,} others.")
        else:
            dominated_names = [names[index] for index in dominated_indices]
            sentences.append(f"{subject} {verb} {format_list(dominated_names, _MAX_DOMINATED_NAMES)}.")
    if omitted_indices := front.optimal_indices[_MAX_OPTIMAL_NAMES:]:
        sentences.append(f"Also on the front: {format_list(names[index] for index in omitted_indices)}.")
    if labels := [row.label for row in front.incomplete_rows]:
        sentences.append(f"Left out, as an objective is missing: {format_list(labels)}.")
    return sentences


def _format_legend(objectives: Sequence[Objective]) -> str:
    unit = "Scores in percent. " if any(is_fraction(objective.column) for objective in objectives) else ""
    return f"{unit}Stays: how often a point is on the front when the animals, and a mean's seeds, are resampled."


def _list_caveats(study: StudyResults, objectives: Sequence[Objective]) -> list[str]:
    columns = [objective.column for objective in objectives]
    score_columns = [column for column in columns if get_column_split(column)]
    notes = []
    if any(get_column_split(column) == "test" for column in columns):
        notes.append(
            "These fronts are drawn on the test animals, as the paper's are. A setting picked from them is fitted "
            "to the test set, and its test scores overstate it. Choose on validation, the default."
        )
    notes += filter(None, (_describe_saturation(study, objective) for objective in objectives))
    if headings := [format_heading(column) for column in score_columns if not RESAMPLABLE_COLUMN.fullmatch(column)]:
        notes.append(
            f"Animals cannot be resampled for {format_list(headings)}, so a lead there alone is never beyond noise."
        )
    if score_columns != columns and _count_hardware_configurations(study) > 1:
        notes.append("These trials ran on different hardware or thread counts, which changes time and memory.")
    if len(study.rows) == 1:
        notes.append("This study has one setting. --together compares it with the others on the same data.")
    if any(row.is_refit for row in study.rows):
        notes.append("Refits trained on the validation animals, so they are on no front.")
    return [*notes, *list_frozen_notes(study.candidates), *list_missing_trial_notes(study), *list_data_notes(study)]


def _describe_saturation(study: StudyResults, objective: Objective) -> str | None:
    """Return a note if a quarter of the rows, and at least two, reach `_SATURATION_THRESHOLD`."""
    if not (objective.maximize and is_fraction(objective.column)):
        return None
    rows = study.candidates
    saturated_count = sum(row.get_mean(objective.column) >= _SATURATION_THRESHOLD for row in rows)
    if saturated_count < max(2, len(rows) / 4):
        return None
    return (
        f"{format_heading(objective.column)} is saturated: {saturated_count:,} of {len(rows):,} settings score "
        f"{_SATURATION_THRESHOLD:.0%} or more, so it hardly tells them apart."
    )


def _count_hardware_configurations(study: StudyResults) -> int:
    return len({tuple(sorted(trial.record.hardware.items())) for row in study.candidates for trial in row.done})
