"""Terminal output. Markup and control characters are not interpreted, so a name such as ``[red]`` prints literally."""

import re

from rich.console import Console
from rich.text import Text

console = Console(markup=False, emoji=False, highlight=False)
"""For tables and progress bars. Use `print_message` for text."""
error_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_message(*lines: object) -> None:
    """Print `lines` to stdout without wrapping them, so that paths can be copied."""
    console.print(to_plain_text("\n".join(map(str, lines))), soft_wrap=True)


def print_to_stderr(line: str) -> None:
    """Print a diagnostic, which is not part of a command's result."""
    error_console.print(to_plain_text(line), soft_wrap=True)


def to_plain_text(text: str, style: str = "") -> Text:
    return Text(replace_control_characters(text), style)


def replace_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)
