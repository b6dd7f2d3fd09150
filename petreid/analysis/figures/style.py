"""The style and subplot layout of all figures. A color is always paired with a marker symbol or a dash pattern."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from petreid.analysis.aggregation import Row
from petreid.analysis.loading import StudyResults
from petreid.analysis.metrics import format_heading, is_fraction
from petreid.analysis.selection import rank_rows

COLORS = ("#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#E69F00")
"""The Okabe-Ito palette, without its yellow."""
GRAY = "#8a8f98"
DIVERGING_COLORSCALE = [[0, "#e08214"], [0.5, "#f7f7f7"], [1, "#4393c3"]]
SEQUENTIAL_COLORSCALE = [[0, "#f7fbff"], [1, "#6baed6"]]
MAX_PLOTTED_ROWS = len(COLORS)

_SYMBOLS = ("square", "circle", "diamond", "triangle-up", "triangle-down", "star", "cross", "x")
_DASHES = ("solid", "8px,3px", "2px,3px", "10px,3px,2px,3px", "16px,4px")
_TEXT_COLOR = "#1f2328"
_LEGEND_LINE_LENGTH = 34
_AXIS = {
    "gridcolor": "#e8eaed",
    "zeroline": False,
    "showline": True,
    "linecolor": GRAY,
    "automargin": True,
    "ticklabelstandoff": 4,
    "title": {"standoff": 10, "font": {"size": 13}},
}
_TEMPLATE = {
    "layout": {
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": _TEXT_COLOR},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "margin": {"l": 60, "r": 20, "t": 80, "b": 50},
        "title": {"x": 0.005, "xanchor": "left", "y": 1, "yanchor": "top", "pad": {"t": 22}, "font": {"size": 15}},
        "legend": {"itemwidth": 45, "tracegroupgap": 0},
        "hoverlabel": {"namelength": -1},
    }
}


@dataclass(frozen=True)
class TraceStyle:
    """The marker and line of one row, which are the same in every figure of its study."""

    index: int

    @property
    def color(self) -> str:
        return COLORS[self.index % len(COLORS)]

    @property
    def marker(self) -> dict[str, Any]:
        return {"color": self.color, "symbol": _SYMBOLS[self.index % len(_SYMBOLS)], "size": 9}

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.color, "dash": _DASHES[self.index % len(_DASHES)], "width": 2}


def assign_styles(study: StudyResults) -> dict[Row, TraceStyle]:
    """Style every row, by priority: the base, the best trained row, the baselines, then by descending seed count."""
    ranked_rows = rank_rows(study.rows)
    best_trained = [row for row in ranked_rows if not row.untrained and row is not study.base][:1]
    by_seed_count = sorted(ranked_rows, key=lambda row: -len(row.runs))
    rows = dict.fromkeys([*filter(None, [study.base]), *best_trained, *study.baselines, *by_seed_count, *study.rows])
    return {row: TraceStyle(index) for index, row in enumerate(rows)}


def select_plotted_rows(study: StudyResults) -> dict[Row, TraceStyle]:
    """Return the `MAX_PLOTTED_ROWS` finished rows with the highest priority, and their styles."""
    return dict([(row, style) for row, style in assign_styles(study).items() if row.runs][:MAX_PLOTTED_ROWS])


def create_figure(
    study: StudyResults, title: str, *, panel_count: int = 1, spacing: float = 0.1, height: int = 440
) -> go.Figure:
    """Create an empty row of panels. The subtitle names the study and its data, so an exported file identifies both."""
    subtitle = {"text": escape_text(study.title), "font": {"size": 12}}
    layout_title = {"text": f"<b>{escape_text(title)}</b>", "subtitle": subtitle}
    figure = go.Figure(layout={"template": _TEMPLATE, "title": layout_title, "height": height})
    width = (1 - spacing * (panel_count - 1)) / panel_count
    for panel in range(panel_count):
        left, axes = panel * (width + spacing), get_panel_axes(panel)
        figure.layout[f"xaxis{panel + 1}"] = {"domain": [left, min(1, left + width)], "anchor": axes["yaxis"]}
        figure.layout[f"yaxis{panel + 1}"] = {"anchor": axes["xaxis"]}
    return figure


def get_panel_axes(panel: int) -> dict[str, str]:
    """Return the trace attributes that assign a trace to the panel with this zero-based index."""
    suffix = panel + 1 if panel else ""
    return {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}


def update_axes(figure: go.Figure, panel: int, x_axis: dict[str, Any], y_axis: dict[str, Any]) -> None:
    figure.update_layout({f"xaxis{panel + 1}": x_axis, f"yaxis{panel + 1}": y_axis})


def add_panel_title(figure: go.Figure, panel: int, title: str) -> None:
    xref = f"{get_panel_axes(panel)['xaxis']} domain"
    figure.add_annotation(text=title, showarrow=False, xref=xref, x=0.5, yref="paper", y=1, yanchor="bottom")
    figure.update_layout(margin_t=95)


def add_annotated_heatmap(figure: go.Figure, panel: int, title: str, **attributes: Any) -> None:
    """Fill a panel with a heat map whose cells show `attributes["text"]`."""
    figure.add_heatmap(
        **attributes,
        **get_panel_axes(panel),
        texttemplate="%{text}",
        textfont={"color": _TEXT_COLOR},
        xgap=2,
        ygap=2,
        coloraxis="coloraxis",
        hovertemplate="%{y}, %{x}: %{text}<extra></extra>",
    )
    category_axis = {"type": "category", "showgrid": False, "showline": False}
    update_axes(figure, panel, category_axis, category_axis)
    add_panel_title(figure, panel, title)
    figure.update_layout(coloraxis_colorbar={"thickness": 14, "outlinewidth": 0})


def format_axis_title(column: str) -> str:
    return escape_text(format_heading(column)) + (" (%)" if is_fraction(column) else "")


def format_legend_label(text: str) -> str:
    return "<br>".join(map(escape_text, textwrap.wrap(text, _LEGEND_LINE_LENGTH)))


def escape_text(text: str) -> str:
    """Escape `text` for Plotly, which interprets a subset of HTML in every string."""
    return html.escape(text, quote=False)
