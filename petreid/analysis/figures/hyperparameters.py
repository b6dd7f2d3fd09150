"""Figures of hyperparameters: the DVE grid, and the history and parameter importances of a search."""

import math
from collections import defaultdict
from itertools import accumulate

import plotly.graph_objects as go

from petreid.analysis.aggregation import Row, find_shared_seeds
from petreid.analysis.figures.style import (
    COLORS,
    DIVERGING_COLORSCALE,
    GRAY,
    add_annotated_heatmap,
    create_figure,
    escape_text,
    format_axis_title,
    get_panel_axes,
    update_axes,
)
from petreid.analysis.labels import format_setting_value
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import format_heading, format_signed, is_maximized, to_display_value
from petreid.analysis.trials import Trial
from petreid.formatting import format_list

_GRID_KEYS = ("dve.block", "dve.weight")
_MAX_GRID_WEIGHTS = 12
"""More distinct weights than this indicate a search, which samples each once and does not form a grid."""
_BAR_PATTERNS = ("", "/", ".", "x")


def plot_dve_heatmap(study: StudyResults, metric: str = "map") -> go.Figure | None:
    """Plot each cell's difference from the base, at the seeds that all cells share, so all are equally noisy."""
    base, grid = study.base, _find_dve_grid(study)
    blocks, weights = (sorted({cell[axis] for cell in grid}) for axis in range(2))
    if base is None or len(grid) < 2 or len(weights) > _MAX_GRID_WEIGHTS:
        return None
    seeds = find_shared_seeds([base, *grid.values()])
    if not seeds:
        return None

    def compute_cell(row: Row | None, column: str) -> float:
        return 100 * (row.get_spread(column, seeds).mean - base.get_spread(column, seeds).mean) if row else math.nan

    title = f"DVE against the base, in points, at seed{'s' * (len(seeds) > 1)} {format_list(seeds)}"
    figure = create_figure(study, title, panel_count=2, spacing=0.08, height=230 + 50 * len(blocks))
    for panel, column in enumerate((f"val_{metric}", f"test_{metric}")):
        differences = [[compute_cell(grid.get((block, weight)), column) for weight in weights] for block in blocks]
        add_annotated_heatmap(
            figure,
            panel,
            format_heading(column),
            x=list(map(format_setting_value, weights)),
            y=blocks,
            z=differences,
            text=[list(map(format_signed, values)) for values in differences],
        )
        update_axes(figure, panel, {"title": "λ (dve.weight)"}, {"title": "dve.block"})
    limit = max([1.0, *(abs(z) for trace in figure.data for values in trace.z for z in values if not math.isnan(z))])
    return figure.update_layout(coloraxis={"colorscale": DIVERGING_COLORSCALE, "cmin": -limit, "cmax": limit})


def plot_search_history(study: StudyResults) -> go.Figure | None:
    """Plot the score of each trial in the order of the search. A pruned trial shows its best epoch."""
    if not (study.record.search or any(trial.status == "pruned" for trial in study.trials)):
        return None
    trials = dict(enumerate((trial for trial in study.trials if trial.seed is not None), start=1))
    # A search over several losses has one key per objective and loss, such as "val_map triplet".
    columns = list(dict.fromkeys(key.split()[0] for key in study.record.search)) or ["val_map"]
    labels = {
        trial: escape_text(study.get_row_name(row) + row.detail_suffix) for row in study.rows for trial in row.trials
    }
    figure = create_figure(study, "The search, trial by trial", panel_count=len(columns), height=400)
    for panel, column in enumerate(columns):
        scores = {status: _collect_search_scores(trials, status, column) for status in ("pruned", "done")}
        for status, marker in (("pruned", {"color": GRAY, "symbol": "x"}), ("done", {"color": COLORS[2]})):
            figure.add_scatter(
                x=list(scores[status]),
                y=list(scores[status].values()),
                hovertext=[labels[trials[number]] for number in scores[status]],
                mode="markers",
                marker=marker | {"size": 8},
                name=status,
                showlegend=panel == 0,
                **get_panel_axes(panel),
            )
        figure.add_scatter(
            x=list(scores["done"]),
            y=list(accumulate(scores["done"].values(), max if is_maximized(column) else min)),
            mode="lines",
            line={"color": COLORS[0], "shape": "hv", "width": 1.5},
            name="best so far",
            showlegend=panel == 0,
            **get_panel_axes(panel),
        )
        update_axes(figure, panel, {"title": "trial"}, {"title": format_axis_title(column)})
    return figure


def plot_search_importance(study: StudyResults) -> go.Figure | None:
    """Plot the importance of each searched setting for each objective, sorted by the first objective."""
    importances = {column: fractions for column, fractions in study.record.search.items() if fractions}
    if not importances:
        return None
    first_fractions = next(iter(importances.values()))
    searched_keys = {key for fractions in importances.values() for key in fractions}
    keys = sorted(searched_keys, key=lambda key: (first_fractions.get(key, 0), key))
    figure = create_figure(study, "Which settings mattered", height=170 + len(keys) * (10 + 20 * len(importances)))
    for index, (column, fractions) in enumerate(importances.items()):
        figure.add_bar(
            x=[100 * fractions.get(key, 0) for key in keys],
            y=list(map(escape_text, keys)),
            orientation="h",
            name=escape_text(f"for {format_heading(column)}"),
            marker={
                "color": COLORS[-1 - index % len(COLORS)],
                "pattern_shape": _BAR_PATTERNS[index % len(_BAR_PATTERNS)],
            },
            texttemplate="%{x:.0f}%",
            textposition="outside",
            cliponaxis=False,
        )
    update_axes(figure, 0, {"title": "relative importance (%)"}, {"type": "category", "showgrid": False})
    return figure.update_layout(showlegend=True)


def _find_dve_grid(study: StudyResults) -> dict[tuple[float, float], Row]:
    """Return the largest set of DVE rows that differ only in block and weight, by (block, weight)."""
    grids: defaultdict[str, dict[tuple[float, float], Row]] = defaultdict(dict)
    for row in study.candidates:
        if study.base and row.is_dve_variant(study.base) and "dve.block" in row.settings:
            other_settings = repr(sorted(item for item in row.settings.items() if item[0] not in _GRID_KEYS))
            grids[other_settings][row.settings["dve.block"], row.settings["dve.weight"]] = row
    return max(grids.values(), key=len, default={})


def _collect_search_scores(trials: dict[int, Trial], status: str, column: str) -> dict[int, float]:
    """Return the display value of `column` for each trial with `status` that has one, by trial number."""
    return {
        number: to_display_value(score, column)
        for number, trial in trials.items()
        if trial.status == status and (score := _get_best_score(trial, column)) is not None
    }


def _get_best_score(trial: Trial, column: str) -> float | None:
    if trial.done or column not in ("val_map", "val_rank1"):
        return trial.get_value(column)
    return max((score for epoch in trial.record.epochs if (score := getattr(epoch, column)) is not None), default=None)
