"""Figures of the corruption and background audits, from the data frame of `frames.audits`."""

import pandas as pd
import plotly.graph_objects as go

from petreid.analysis.aggregation import Row
from petreid.analysis.figures.style import (
    GRAY,
    MAX_PLOTTED_ROWS,
    SEQUENTIAL_COLORSCALE,
    add_annotated_heatmap,
    assign_styles,
    create_figure,
    escape_text,
    format_axis_title,
    format_legend_label,
    get_panel_axes,
    update_axes,
)
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import format_heading, format_value
from petreid.store.audit_results import REFERENCE

AUDIT_COLUMNS = ["test_map", "test_rank1"]


def plot_corruptions(study: StudyResults, audits: pd.DataFrame) -> go.Figure | None:
    """Plot the change in score under each corruption of the queries, with the largest drop at the top."""
    means = dict(list(compute_audit_means(study, audits, "corruptions").items())[:MAX_PLOTTED_ROWS])
    if not means:
        return None
    changes = {row: 100 * (scores - scores.loc[REFERENCE]).drop(REFERENCE) for row, scores in means.items()}
    conditions = pd.concat(changes.values()).groupby(level=0)["test_map"].mean().sort_values().index
    height = 170 + len(conditions) * (22 + 6 * len(means))
    title = "Corrupted queries: change from the original"
    figure = create_figure(study, title, panel_count=2, spacing=0.05, height=height)
    styles = assign_styles(study)
    for panel, column in enumerate(AUDIT_COLUMNS):
        for row, change in changes.items():
            figure.add_scatter(
                x=change[column].reindex(conditions).round(2).tolist(),
                y=list(map(escape_text, conditions)),
                mode="markers",
                marker=styles[row].marker,
                orientation="h",
                cliponaxis=False,
                offsetgroup=row.label,
                name=format_legend_label(study.get_row_name(row)),
                legendgroup=row.label,
                showlegend=panel == 0,
                **get_panel_axes(panel),
            )
        x_title = f"{format_heading(column)} (points)"
        x_axis = {"title": x_title, "zeroline": True, "zerolinecolor": GRAY, "rangemode": "tozero"}
        y_axis = {"type": "category", "autorange": "reversed", "showticklabels": panel == 0, "tickson": "boundaries"}
        update_axes(figure, panel, x_axis, y_axis)
    return figure.update_layout(scattermode="group", scattergap=0.3, showlegend=True)


def plot_background_matrix(study: StudyResults, audits: pd.DataFrame) -> go.Figure | None:
    """Plot the test mAP of each model under each background condition."""
    means = compute_audit_means(study, audits, "background")
    if not means:
        return None
    matrix = pd.DataFrame([scores["test_map"] for scores in means.values()])
    title = "Background: the score with parts of each test photo hidden"
    figure = create_figure(study, title, height=200 + 50 * len(means))
    add_annotated_heatmap(
        figure,
        panel=0,
        title=format_axis_title("test_map"),
        x=list(map(escape_text, matrix.columns)),
        y=[format_legend_label(_format_name_with_crop(study, row)) for row in means],
        z=(100 * matrix).to_numpy().tolist(),
        text=[[format_value(score, "test_map") for score in scores] for scores in matrix.to_numpy()],
    )
    update_axes(figure, 0, {"title": "tested on"}, {"title": "model", "autorange": "reversed"})
    return figure.update_layout(coloraxis_colorscale=SEQUENTIAL_COLORSCALE)


def compute_audit_means(study: StudyResults, audits: pd.DataFrame, audit: str) -> dict[Row, pd.DataFrame]:
    """Return, for each audited row, the mean scores of its audited trials, indexed by condition."""
    results = audits[audits["audit"] == audit]
    audited_ids = set(results["trial"])
    means = {}
    for row in assign_styles(study):
        if trial_ids := audited_ids.intersection(trial.record.trial for trial in row.done):
            row_results = results[results["trial"].isin(trial_ids)]
            means[row] = row_results.groupby("condition", sort=False)[AUDIT_COLUMNS].mean().astype(float)
    return means


def _format_name_with_crop(study: StudyResults, row: Row) -> str:
    name, crop = study.get_row_name(row), f"crop={row.settings.get('crop', 'none')}"
    return name if crop in name else f"{name}, {crop}"
