"""The scatter plot of a Pareto front."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from petreid.analysis.figures.style import (
    GRAY,
    add_panel_title,
    assign_styles,
    create_figure,
    escape_text,
    format_axis_title,
    format_legend_label,
    get_panel_axes,
    update_axes,
)
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import format_heading, format_spread, to_display_value
from petreid.analysis.pareto import Front, Objective, Point

_MAX_LABELED_POINTS = 8
_MAX_POINTS_WITH_HOVER_SCORES = 500
_ZOOM_THRESHOLD = 0.3
"""If the trained points span less than this fraction of the y axis, a second panel zooms in on them."""
_ZOOM_PADDING = 0.12


class _PointGroup(NamedTuple):
    """The points of one legend entry."""

    name: str
    indices: list[int]
    marker: dict[str, Any]


def plot_front(study: StudyResults, front: Front) -> go.Figure:
    """Plot the last objective against each of the others. Optimal points are filled, and error bars are ± std."""
    *x_objectives, y_objective = front.objectives
    zoom_ranges = _compute_zoom_ranges(front)
    panel_objectives = x_objectives * 2 if zoom_ranges else x_objectives
    title = f"Pareto front: {front.name}"
    figure = create_figure(study, title, panel_count=max(1, len(panel_objectives)), spacing=0.08)
    groups = _group_points(study, front)
    for panel, x_objective in enumerate(panel_objectives or [None]):
        if len(x_objectives) == 1:
            figure.add_trace(_build_boundary_trace(front).update(get_panel_axes(panel)))
        for name, indices, marker in groups:
            points, label = [front.points[index] for index in indices], format_legend_label(name)
            show_scores = len(points) < _MAX_POINTS_WITH_HOVER_SCORES
            figure.add_scatter(
                **(_get_coordinates("x", points, x_objective) if x_objective else {"x": [label] * len(points)}),
                **_get_coordinates("y", points, y_objective),
                **get_panel_axes(panel),
                mode="markers",
                marker=marker,
                name=label,
                legendgroup=name,
                showlegend=panel == 0,
                legendrank=front.sorted_indices.index(indices[0]) if len(indices) == 1 else len(front.points),
                hovertext=np.array([_format_hover_text(study, front, point, show_scores) for point in points]),
                hoverinfo="text",
            )
        x_axis = {"title": _format_objective_title(x_objective)} if x_objective else {"type": "category"}
        update_axes(figure, panel, x_axis, {})
    update_axes(figure, 0, {}, {"title": _format_objective_title(y_objective)})
    if zoom_ranges:
        update_axes(figure, 1, *({"range": limits} for limits in zoom_ranges))
        add_panel_title(figure, 0, "all points")
        add_panel_title(figure, 1, "close-up of the trained points")
    legend_title = "Filled: on the front. Open: dominated"
    if any(len(point.seeds) > 1 for point in front.points):
        legend_title += "<br>Bars: ± std over seeds"
    legend_font = {"size": 12, "color": "#57606a"}
    return figure.update_layout(legend_title={"text": legend_title, "font": legend_font}, showlegend=True)


def _compute_zoom_ranges(front: Front) -> list[tuple[float, float]]:
    """Return the x and y ranges of the trained points if a distant baseline compresses them, or else []."""
    trained_points = [point for point in front.points if not point.row.untrained]
    if len(front.objectives) != 2 or len(trained_points) < 2:
        return []
    trained_ranges = [_compute_range(trained_points, objective) for objective in front.objectives]
    trained_min, trained_max = trained_ranges[1]
    overall_min, overall_max = _compute_range(front.points, front.objectives[1])
    if not 0 < trained_max - trained_min < _ZOOM_THRESHOLD * (overall_max - overall_min):
        return []
    return [(low - (padding := _ZOOM_PADDING * (high - low) or 0.5), high + padding) for low, high in trained_ranges]


def _compute_range(points: Sequence[Point], objective: Objective) -> tuple[float, float]:
    """Return the min and max display value of `points`, including their error bars."""
    spreads = [point.get_spread(objective.column) for point in points]
    bounds = [spread.mean + sign * (spread.std if spread.n > 1 else 0) for spread in spreads for sign in (-1, 1)]
    return to_display_value(min(bounds), objective.column), to_display_value(max(bounds), objective.column)


def _group_points(study: StudyResults, front: Front) -> list[_PointGroup]:
    """Return the groups in drawing order: the unlabeled points, and then the base, the baselines and the front."""
    styles = assign_styles(study)
    rows = [point.row for point in front.points]
    references = [index for index in front.sorted_indices if study.is_reference(rows[index])]
    others = front.sorted_indices if len(rows) <= _MAX_LABELED_POINTS else front.optimal_indices[:_MAX_LABELED_POINTS]
    labeled = list(dict.fromkeys([*references, *others]))
    unlabeled = [index for index in front.sorted_indices if index not in labeled]
    groups = []
    for on_front, name in ((False, "other dominated settings"), (True, "others on the front")):
        if indices := [index for index in unlabeled if front.on_front[index] == on_front]:
            symbol = "circle" if on_front else "circle-open"
            groups.append(_PointGroup(name, indices, {"color": GRAY, "size": 7, "symbol": symbol}))
    for index in sorted(labeled, key=lambda index: bool(front.on_front[index])):
        marker = styles[rows[index]].marker | {"size": 12}
        if not front.on_front[index]:
            marker |= {"symbol": f"{marker['symbol']}-open", "line": {"width": 2}}
        groups.append(_PointGroup(study.get_row_name(rows[index]), [index], marker))
    return groups


def _get_coordinates(axis: str, points: Sequence[Point], objective: Objective) -> dict[str, Any]:
    """Return the trace attributes of `axis` ("x" or "y"): the values and, with several seeds, the error bars."""
    spreads = [point.get_spread(objective.column) for point in points]
    attributes: dict[str, Any] = {axis: [to_display_value(spread.mean, objective.column) for spread in spreads]}
    if any(spread.n > 1 for spread in spreads):
        errors = [0 if math.isnan(spread.std) else to_display_value(spread.std, objective.column) for spread in spreads]
        attributes[f"error_{axis}"] = {"array": errors, "thickness": 1, "width": 3}
    return attributes


def _build_boundary_trace(front: Front) -> go.Scatter:
    """Return the step line that bounds the dominated region."""
    points = [front.points[index] for index in front.optimal_indices]
    x, y = (
        [to_display_value(point.get_spread(objective.column).mean, objective.column) for point in points]
        for objective in front.objectives
    )
    line = {"color": GRAY, "width": 1, "dash": "dot", "shape": "vh"}
    return go.Scatter(x=x, y=y, mode="lines", line=line, showlegend=False, hoverinfo="skip")


def _format_objective_title(objective: Objective) -> str:
    return format_axis_title(objective.column) + ("" if objective.maximize else ", lower is better")


def _format_hover_text(study: StudyResults, front: Front, point: Point, show_scores: bool) -> str:
    lines = [study.get_row_name(point.row), *point.row.detail.split()]
    if show_scores:
        for column in front.columns:
            lines.append(f"{format_heading(column)}: {format_spread(point.get_spread(column), column)}")
    return "<br>".join(map(escape_text, lines))
