"""Writes to the terminal. Recorded text is shown as text: never as markup or escape codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentguard._support.redaction import printable

AsJson = Annotated[bool, typer.Option("--json", help="Write JSON instead.")]

_LONGEST_CELL = 1000
_MOST_ROWS_TO_WRAP = 200


class CommandError(Exception):
    """The command cannot do what was asked. The message is one line."""


def write_json(data: Any) -> None:
    sys.stdout.write(json.dumps(data, indent=2) + "\n")


def say(line: str, *, aside: bool = False) -> None:
    """Write a line; an aside goes to standard error, where it stays out of a pipe."""
    (sys.stderr if aside else sys.stdout).write(_safe(line) + "\n")


def write_table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], styles: Sequence[str] = ()
) -> None:
    """Write a table. A heading that starts with ">" is of a column of figures."""
    cells = [
        [f"{cell:,}" if type(cell) is int else _safe(cell or "") for cell in row] for row in rows
    ]
    console = Console(highlight=False)
    if not console.is_terminal or len(cells) > _MOST_ROWS_TO_WRAP:
        _write_unwrapped(headings, cells)
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        is_figure = heading.startswith(">")
        justify: Any = "right" if is_figure else "left"
        table.add_column(heading.lstrip(">"), justify=justify, no_wrap=is_figure, overflow="fold")
    for index, row in enumerate(cells):
        table.add_row(*map(Text, row), style=styles[index] if styles else None)
    console.print(table)


def _write_unwrapped(headings: Sequence[str], cells: list[list[str]]) -> None:
    """One line for each row, as `grep` needs, and a hundred times as fast as a wrapped table."""
    rows = [[heading.lstrip(">") for heading in headings], *cells]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = [
            " " * (width - cell_len(cell)) + cell
            if heading.startswith(">")
            else cell + " " * (width - cell_len(cell))
            for heading, width, cell in zip(headings, widths, row, strict=True)
        ]
        sys.stdout.write("  ".join(padded).rstrip() + "\n")


def _safe(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text, _LONGEST_CELL).encode(encoding, "backslashreplace").decode(encoding)
