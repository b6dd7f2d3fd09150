"""Tables of plain text, and their writers for the terminal, Markdown, LaTeX and CSV.

No cell is ever interpreted as markup or as a formula. The escaping is done here because tabulate, prettytable,
pytablewriter and pandas leave HTML active in Markdown, and a leading `[` or `*` active in LaTeX.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group
from rich.table import Table as RichTable
from rich.text import Text

from petreid.console import replace_control_characters, to_plain_text

if TYPE_CHECKING:
    from pandas import DataFrame

_MARKDOWN_ESCAPES = str.maketrans({character: f"\\{character}" for character in "\\`*_[]<>|&$~#"})
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, LaTeX would parse [ and * as arguments of the preceding \\. A backtick forms ligatures.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Table:
    """Unescaped cells, with a title and footnotes. A rich console prints it directly."""

    title: str
    header: list[str]
    cells: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: tuple[int, ...] = (0,)
    """The indices of the columns that are left-aligned and may wrap. The others are numeric and right-aligned."""

    @property
    def text_column_mask(self) -> list[bool]:
        return [index in self.text_columns for index in range(len(self.header))]

    def __rich__(self) -> Group:
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading, is_text in zip(self.header, self.text_column_mask, strict=True):
            if is_text:
                table.add_column(to_plain_text(heading), overflow="fold")
            else:
                table.add_column(to_plain_text(heading.replace(" ", "\n", 1)), justify="right", no_wrap=True)
        for row in self.cells:
            table.add_row(*map(to_plain_text, row))
        return Group(to_plain_text(self.title, "bold"), table, *map(to_plain_text, self.notes))


def join_paragraphs(blocks: Iterable[str | Text | Table]) -> Group:
    """Join text and tables for the terminal, with a blank line between them."""
    renderables = [to_plain_text(block) if isinstance(block, str) else block for block in blocks]
    return Group(*[item for renderable in renderables for item in ("", renderable)][1:])


def to_markdown(tables: Iterable[Table]) -> str:
    return "\n".join(map(_format_markdown_table, tables))


def to_latex(tables: Iterable[Table]) -> str:
    """Return one `table` environment per table. They require the booktabs package."""
    return "\n".join(map(_format_latex_table, tables))


def to_csv(frame: DataFrame) -> str:
    """Return `frame` as CSV, with an apostrophe before any string that a spreadsheet would evaluate as a formula."""
    return str(frame.map(_escape_formula).rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n"))


def _format_markdown_table(table: Table) -> str:
    header, *rows = ([_escape_markdown(cell) for cell in row] for row in [table.header, *table.cells])
    alignments = [":--" if is_text else "--:" for is_text in table.text_column_mask]
    body = "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows])
    return "\n\n".join([f"**{_escape_markdown(table.title)}**", body, *map(_escape_markdown, table.notes)]) + "\n"


def _format_latex_table(table: Table) -> str:
    def format_row(row: Sequence[str]) -> str:
        pairs = zip(row, table.text_column_mask, strict=True)
        cells = (_escape_latex(cell) if is_text else _format_latex_number(cell) for cell, is_text in pairs)
        return " & ".join(cells) + r" \\"

    caption = _escape_latex(" ".join([f"{table.title}.", *table.notes]))
    alignments = "".join("l" if is_text else "r" for is_text in table.text_column_mask)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        format_row(table.header),
        r"\midrule",
        *map(format_row, table.cells),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_number(text: str) -> str:
    """Escape `text`, and typeset the hyphen of a negative number as a minus sign."""
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", _escape_latex(text))


def _escape_markdown(text: str) -> str:
    return _to_single_line(text).translate(_MARKDOWN_ESCAPES)


def _escape_latex(text: str) -> str:
    """Escape special characters, and separate consecutive hyphens, which would form a dash."""
    return re.sub(r"-(?=-)", "-{}", _to_single_line(text).translate(_LATEX_ESCAPES))


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES) else value


def _to_single_line(text: str) -> str:
    return replace_control_characters(" ".join(text.split()))
