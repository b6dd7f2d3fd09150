"""Figures of curves: training per seed, and CMC, ROC and open-set search on the test split, averaged over seeds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import plotly.graph_objects as go

from petreid.analysis.bootstrap import Float64Array
from petreid.analysis.figures.style import (
    GRAY,
    create_figure,
    escape_text,
    format_axis_title,
    format_legend_label,
    get_panel_axes,
    select_plotted_rows,
    update_axes,
)
from petreid.analysis.loading import StudyResults
from petreid.store.trial_directory import Arrays

_MAX_TRIALS_PER_ROW = 5
_CMC_RANKS = np.arange(1.0, 21.0)

type _Curve = tuple[Float64Array, Float64Array]


def plot_training_curves(study: StudyResults) -> go.Figure | None:
    """Plot the validation mAP and the loss of each trial, with a marker at the epoch whose model was kept."""
    figure = create_figure(study, "Training: a line for each seed, marked at the epoch kept", panel_count=2)
    unfreeze_positions = set()
    for row, style in select_plotted_rows(study).items():
        trials = [trial for trial in row.done if trial.record.epochs][:_MAX_TRIALS_PER_ROW]
        for trial_index, trial in enumerate(trials):
            epochs = trial.record.epochs
            scores = [None if epoch.val_map is None else 100 * epoch.val_map for epoch in epochs]
            losses = [epoch.losses.get("total") for epoch in epochs]
            best_indices = [index for index, epoch in enumerate(epochs) if epoch.epoch == trial.record.best_epoch]
            for panel, values in enumerate((scores, losses)):
                attributes = {
                    "legendgroup": row.label,
                    "name": format_legend_label(study.get_row_name(row)),
                    "hovertext": escape_text(f"seed {trial.seed}"),
                    **get_panel_axes(panel),
                }
                figure.add_scatter(
                    x=[epoch.epoch for epoch in epochs],
                    y=values,
                    mode="lines",
                    line=style.line | {"width": 1.3},
                    showlegend=False,
                    **attributes,
                )
                figure.add_scatter(
                    x=[epochs[index].epoch for index in best_indices],
                    y=[values[index] for index in best_indices],
                    mode="lines+markers",
                    line=style.line,
                    marker=style.marker,
                    showlegend=trial_index == panel == 0,
                    **attributes,
                )
            frozen_epochs = [epoch.epoch for epoch in epochs if epoch.frozen]
            if 0 < len(frozen_epochs) < len(epochs):
                unfreeze_positions.add(max(frozen_epochs) + 0.5)
    if not figure.data:
        return None
    for panel, title in enumerate((format_axis_title("val_map"), "training loss")):
        update_axes(figure, panel, {"title": "epoch"}, {"title": title})
        for x in sorted(unfreeze_positions):
            _add_unfreeze_line(figure, panel, x)
    return figure.update_layout(margin_t=95, showlegend=True)


def plot_cmc_curves(study: StudyResults) -> go.Figure | None:
    x_axis = {"title": "rank", "tickvals": [1, 5, 10, 15, 20]}
    return _plot_mean_curves(study, "CMC on test", _compute_cmc_curve, x_axis, "queries matched by this rank (%)")


def plot_roc_curves(study: StudyResults) -> go.Figure | None:
    x_axis = {"type": "log", "dtick": 1, "tickformat": "~g", "title": "false accept rate"}
    return _plot_mean_curves(study, "ROC on test, over all pairs", _get_roc_curve, x_axis, "true accept rate (%)")


def plot_open_set_curves(study: StudyResults) -> go.Figure | None:
    x_axis = {"type": "log", "dtick": "D2", "tickformat": "~g", "title": "false alarms per search"}
    return _plot_mean_curves(study, "Open-set search on test", _get_open_set_curve, x_axis, "animals found (%)")


def _add_unfreeze_line(figure: go.Figure, panel: int, x: float) -> None:
    references = {"xref": get_panel_axes(panel)["xaxis"], "yref": "paper"}
    figure.add_shape(type="line", x0=x, x1=x, y0=0, y1=1, line={"color": GRAY, "width": 1}, **references)
    figure.add_annotation(text="unfreeze", x=x, y=1, yanchor="bottom", showarrow=False, **references)


def _compute_cmc_curve(scores: Arrays) -> _Curve | None:
    if "test_first" not in scores:
        return None
    first_match_ranks = np.sort(scores["test_first"][scores["test_first"] > 0])
    return _CMC_RANKS, np.searchsorted(first_match_ranks, _CMC_RANKS, side="right") / max(1, len(first_match_ranks))


def _get_roc_curve(scores: Arrays) -> _Curve | None:
    return (scores["test_roc_far"], scores["test_roc_tar"]) if "test_roc_far" in scores else None


def _get_open_set_curve(scores: Arrays) -> _Curve | None:
    return (scores["test_open_far"], scores["test_open_found"]) if "test_open_far" in scores else None


def _plot_mean_curves(
    study: StudyResults, title: str, get_curve: Callable[[Arrays], _Curve | None], x_axis: dict[str, Any], y_title: str
) -> go.Figure | None:
    """Plot each row's mean curve, after interpolating its trials' curves to the x values of the first."""
    figure = create_figure(study, title, height=400)
    for row, style in select_plotted_rows(study).items():
        if curves := [curve for trial in row.done if (curve := get_curve(trial.scores))]:
            x = curves[0][0]
            figure.add_scatter(
                x=x.tolist(),
                y=(100 * np.mean([np.interp(x, *curve) for curve in curves], axis=0)).round(3).tolist(),
                name=format_legend_label(study.get_row_name(row)),
                mode="lines+markers",
                line=style.line,
                marker=style.marker | {"size": 7, "maxdisplayed": 10 if len(x) > len(_CMC_RANKS) else 0},
            )
    update_axes(figure, 0, x_axis, {"title": y_title})
    return figure.update_layout(showlegend=True) if figure.data else None
