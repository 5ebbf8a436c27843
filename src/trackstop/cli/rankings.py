"""The result of `compare` as a table, JSON or CSV, in which users' text stays text."""

import csv
import io
import json
from itertools import groupby
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table

from trackstop.reports.compare import COLUMNS
from trackstop.store.queries import Basis, finite

_Row = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@")
_STYLES = {"running": "yellow", "failed": "dim", "error": "dim", "killed": "dim"}


def as_json(runs: pd.DataFrame, top: int | None) -> str:
    """A list of objects, with null for what is missing."""
    return json.dumps(_top_rows(runs, top), indent=2, allow_nan=False)


def as_csv(runs: pd.DataFrame, top: int | None) -> str:
    """CSV in which no cell is a formula to a spreadsheet."""
    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits at ";" or a tab starts no cell inside a text.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_formula, runs.columns))
    writer.writerows(map(_escape_formula, row.values()) for row in _top_rows(runs, top))
    return text.getvalue()


def show(runs: pd.DataFrame, top: int | None = None) -> None:
    """Print one table for each group of comparable runs."""
    top = top or 20
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe or a log gets one line per run.
    groups = _groups(runs)
    if not groups:
        console.print("There are no runs of trackstop to compare yet.")
    elif len(groups) > 1:
        console.print(f"{len(groups)} groups of runs, which cannot be ranked against each other.\n")
    for position, (basis, rows) in enumerate(groups.items()):
        if position:
            console.print()
        title = str(basis)
        if len(rows) > top:
            title += f": the best {top} of {len(rows):,} runs; --top shows more"
        console.print(printable(title), style="bold")
        console.print(_table(rows[:top]))


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _table(rows: list[_Row]) -> Table:
    params = [key for key in rows[0] if key not in COLUMNS and len({r[key] for r in rows}) > 1]
    several_models = len({row["model"] for row in rows} - {None}) > 1
    table = Table(
        Column("#", justify="right", no_wrap=True),
        Column("run", overflow="fold"),
        Column("best", justify="right", no_wrap=True),
        Column("epoch", justify="right", no_wrap=True),
        Column("reason", overflow="fold"),
        Column("version", justify="right", overflow="fold"),
        Column("params", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in rows:
        best = None if row["best_value"] is None else f"{row['best_value']:.5g}"
        version = row["version"]
        if version is not None and several_models:
            version = f"{row['model']}/{version}"
        settings = " ".join(f"{key}={row[key][:40]}" for key in params if row[key] is not None)
        cells = row["rank"], row["name"], best, row["best_epoch"], row["reason"], version, settings
        texts = ("-" if cell is None else printable(str(cell)) for cell in cells)
        table.add_row(*texts, style=_STYLES.get(row["reason"]))
    return table


def _groups(runs: pd.DataFrame) -> dict[Basis, list[_Row]]:
    plain = runs.astype(object).where(runs.notna(), None)
    rows = [dict(zip(runs.columns, row, strict=True)) for row in plain.to_numpy().tolist()]
    grouped = groupby(rows, lambda row: Basis(row["monitor"], row["mode"], row["dataset"]))
    return {basis: list(group) for basis, group in grouped}


def _top_rows(runs: pd.DataFrame, top: int | None) -> list[_Row]:
    return [row for rows in _groups(runs).values() for row in rows[:top]]


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) and finite(cell) is None:
        return f"'{cell}"
    return cell
