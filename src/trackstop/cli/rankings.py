"""The result of `compare` as a table, JSON or CSV, in which users' text stays text."""

import csv
import io
import json
from itertools import groupby
from typing import Any

import pandas as pd
from rich.table import Column, Table

from trackstop.cli.text import cell, plain_console, plain_table, printable
from trackstop.reports.params import without_twins
from trackstop.reports.tables import Comparison
from trackstop.store.queries import Basis, finite

_Row = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@")
_STYLES = {"running": "yellow", "failed": "dim", "error": "dim", "killed": "dim"}
_TITLES_OF_RUNS = {
    "rank": "#",
    "name": "run",
    "best_value": "best",
    "best_epoch": "epoch",
    "best_step": "step",
    "reason": "reason",
    "version": "version",
    "fingerprint": "fingerprint",
}
_TITLES_OF_CONFIGURATIONS = {"rank": "#", "best_value": "mean", "std": "std", "n": "n"}
_TEXTS = ("name", "reason", "version", "fingerprint")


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


def show(comparison: Comparison, top: int | None = None) -> None:
    """Print one table for each group of comparable runs, and then the notes."""
    top = top or 20
    console = plain_console()
    groups = _groups(comparison.table)
    if not groups:
        console.print("There are no runs of trackstop to compare yet.")
    elif len(groups) > 1:
        console.print(f"{len(groups)} groups of runs, which cannot be ranked against each other.\n")
    for position, (basis, rows) in enumerate(groups.items()):
        if position:
            console.print()
        title, what = str(basis), "runs" if comparison.of_runs else "configurations"
        if len(rows) > top:
            title += f": the best {top} of {len(rows):,} {what}; --top shows more"
        console.print(printable(title), style="bold")
        console.print(_table(comparison, rows[:top]))
    if comparison.notes:
        console.print("\n".join(["", *map(printable, comparison.notes)]))


def rows_of(table: pd.DataFrame) -> list[_Row]:
    """A table's rows as plain values, with None for what is missing."""
    plain = table.astype(object).where(table.notna(), None)
    return [dict(zip(table.columns, row, strict=True)) for row in plain.to_numpy().tolist()]


def _table(comparison: Comparison, rows: list[_Row]) -> Table:
    own = _TITLES_OF_RUNS if comparison.of_runs else _TITLES_OF_CONFIGURATIONS
    present = rows[0].keys() - {*comparison.params.values(), *comparison.metrics}
    titles = {key: title for key, title in own.items() if key in present}
    titles |= {key: printable(key) for key in comparison.metrics}
    table = plain_table(*map(_column, titles, titles.values()), Column("params", overflow="fold"))
    params = [{key: row[column] for key, column in comparison.params.items()} for row in rows]
    differing = [key for key in comparison.params if len({each[key] for each in params}) > 1]
    shown = without_twins(differing, params)
    several_models = comparison.of_runs and len({row["model"] for row in rows} - {None}) > 1
    for row, settings in zip(rows, params, strict=True):
        cells = {key: row[key] for key in titles}
        if several_models and row["version"] is not None:
            cells["version"] = f"{row['model']}/{row['version']}"
        if "fingerprint" in present and row["fingerprint"]:
            cells["fingerprint"] = row["fingerprint"][:8]
        text = " ".join(f"{key}={settings[key][:40]}" for key in shown if settings[key] is not None)
        style = _STYLES.get(row["reason"]) if comparison.of_runs else None
        table.add_row(*map(cell, [*cells.values(), text]), style=style)
    return table


def _column(key: str, title: str) -> Column:
    if key in _TEXTS:
        return Column(title, justify="right" if key == "version" else "left", overflow="fold")
    return Column(title, justify="right", no_wrap=True)


def _groups(runs: pd.DataFrame) -> dict[Basis, list[_Row]]:
    grouped = groupby(rows_of(runs), lambda row: Basis(row["monitor"], row["mode"], row["dataset"]))
    return {basis: list(group) for basis, group in grouped}


def _top_rows(runs: pd.DataFrame, top: int | None) -> list[_Row]:
    return [row for rows in _groups(runs).values() for row in rows[:top]]


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula and finite(str(value)) is None else value
