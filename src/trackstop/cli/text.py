"""Printing to a terminal or a log, so that users' text stays text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Column, Table


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plain_console() -> "Console":
    """A console that reads no markup, and gives a pipe or a log one line for each row."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def plain_table(*columns: "Column") -> "Table":
    """An empty table with a rule under its header."""
    from rich import box
    from rich.table import Table

    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def cell(value: object, number_format: str = ".5g") -> str:
    """The text of a table's cell."""
    if value is None:
        return "-"
    return format(value, number_format) if isinstance(value, float) else printable(str(value))
