"""Terminal output in which users' text is never interpreted."""

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

REDIRECTED_WIDTH = 200  # columns when the output is not a terminal, so that nothing is wrapped


def escape_control_characters(text: object) -> str:
    """A name from a file must not be able to send escape sequences to the terminal."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in str(text)
    )


def print_line(text: str = "", style: str = "") -> None:
    Console().print(Text(escape_control_characters(text), style), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with ">" is that of a right-aligned column."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(
            header.lstrip(">"), justify="right" if header[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_format_cell(value)) for value in row))
    console = Console()
    (console if console.is_terminal else Console(width=REDIRECTED_WIDTH)).print("", table, "")


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return "n/a" if math.isnan(value) else f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else escape_control_characters(value)
