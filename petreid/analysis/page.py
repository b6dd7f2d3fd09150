"""The document model of a self-contained HTML page. The template `report.html` dispatches on these class names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from petreid.rendering.html import write_html
from petreid.rendering.tables import Table

type Block = str | Table | go.Figure | PhotoRow | CodeBlock | Collapsible


@dataclass(frozen=True)
class Photo:
    caption: str
    data_url: str | None
    """None if the file can no longer be read."""
    role: Literal["query", "match", "mismatch"]


@dataclass(frozen=True)
class PhotoRow:
    caption: str
    photos: list[Photo]


@dataclass(frozen=True)
class CodeBlock:
    text: str


@dataclass(frozen=True)
class Collapsible:
    """Blocks that are hidden until the reader clicks `summary`."""

    summary: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block] = ()
    subsections: Sequence["Section"] = ()


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Write a page that opens offline. All text is escaped, and its content security policy blocks the network."""
    write_html(path, "report.html", title=title, sections=sections, plotly_js=get_plotlyjs())
