"""Printing: tables for people, JSON for scripts. All text passes through `text_of`.

rich is imported where it is used, so that workers and scripts start without it.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

from queue_runtime.cli.commands import wants_json
from queue_runtime.cli.terminal import clean, json_of, text_of

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

T = TypeVar("T")

_COLOURS = {
    **dict.fromkeys(["completed", "ok", "active"], "green"),
    **dict.fromkeys(["retryable", "warning", "paused"], "yellow"),
    **dict.fromkeys(["discarded", "problem"], "red"),
    **dict.fromkeys(["cancelled", "inactive"], "dim"),
    "running": "cyan",
}
_PROSE = ("args", "error", "detail", "kinds")
_NARROWEST = 16


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, width=100_000 if piped else None)


def say(data: object, sentence: str) -> None:
    click.echo(json_of(data) if wants_json() else clean(sentence))


def note(sentence: str) -> None:
    """For the person, even while a script reads the output."""
    click.echo(clean(sentence), err=True)


def show_list(items: Sequence[T], row: Callable[[T], Mapping[str, object]], empty: str) -> None:
    if wants_json() or not items:
        say(items, empty)
    else:
        print_table(table(map(row, items)))


def print_table(grid: "Table") -> None:
    """One that is too wide overflows the terminal, where rich would drop a column."""
    screen = console()
    screen.width = max(screen.width, sum((column.min_width or 0) + 2 for column in grid.columns))
    with screen.capture() as captured:
        screen.print(grid)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def table(rows: Iterable[Mapping[str, object]]) -> "Table":
    """Only prose is wrapped."""
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="bold")
    for row in rows:
        if not grid.columns:
            for heading, value in row.items():
                grid.add_column(
                    heading.upper(),
                    justify="right" if type(value) is int else "left",
                    overflow="fold",
                    no_wrap=heading not in _PROSE,
                    min_width=len(heading),
                )
        cells = [
            Text(text_of(value), _COLOURS.get(str(value), "") if heading == "state" else "")
            for heading, value in row.items()
        ]
        for column, cell in zip(grid.columns, cells, strict=True):
            needed = cell.cell_len if column.no_wrap else min(cell.cell_len, _NARROWEST)
            column.min_width = max(column.min_width or 0, needed)
        grid.add_row(*cells)
    return grid


def shorten(value: object, length: int = 60) -> str:
    text = text_of(value)
    return text if len(text) <= length else f"{text[: length - 3]}..."
