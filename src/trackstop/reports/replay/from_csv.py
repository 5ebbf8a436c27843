"""Curves from tables of metrics, as Keras, Lightning or a spreadsheet saves them."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from trackstop.controllers.comparison import Mode, resolve_mode
from trackstop.errors import TrackstopError
from trackstop.reports.replay.numerals import number, read_numbers
from trackstop.reports.replay.recording import Curve, Recording

_DELIMITERS = ";\t|,"  # The comma is last, so that a lone column may hold decimal commas.
_NO_CHECK = {"", "na", "n/a", "#n/a", "none", "null", "-", "\u2013", "\u2014"}
_COUNTERS = ("step", "global_step", "epoch")


@dataclass(frozen=True)
class _Table:
    delimiter: str
    header: list[str]
    rows: Mapping[int, list[str]]  # By line number.

    def column(self, name: str) -> dict[int, str]:
        """The cells under `name`, or else under another spelling of it; {} without either."""
        places = [i for i, title in enumerate(self.header) if title == name]
        places = places or [
            i for i, title in enumerate(self.header) if _normalized(title) == _normalized(name)
        ]
        columns = [
            {line: row[i] if i < len(row) else "" for line, row in self.rows.items()}
            for i in places
        ]
        if any(column != columns[0] for column in columns):
            raise TrackstopError(f"{len(places)} columns are called {name!r}. Rename all but one.")
        return columns[0] if columns else {}

    def usual_mark(self, cells: Mapping[int, str]) -> str | None:
        """A point, unless commas or semicolons hint at a locale where it groups thousands."""
        semicolons = self.delimiter == ";" and len(self.header) > 1
        return None if semicolons or "," in "".join(cells.values()) else "."


def read_csv(
    files: Sequence[Path],
    *,
    monitor: str | None = None,
    mode: Mode | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Recording:
    """Read one curve from each file. Rows in which the monitor is empty are not checks.

    Args:
        files: The tables.
        monitor: The column, in any letter case. Default: "val_loss".
        mode: Its direction.
        decimal: The decimal mark, for a column that can be read with either.
        encoding: The files' encoding.
    """
    monitor = monitor or "val_loss"
    curves = []
    for file in files:
        try:
            values = _values(_table(file.read_text(encoding), monitor), monitor, decimal)
        except (UnicodeError, LookupError) as error:
            fix = "Save it as CSV in UTF-8, or name its encoding with --encoding."
            raise TrackstopError(f"{file} cannot be read as text ({error}). {fix}") from None
        except (TrackstopError, csv.Error) as error:
            raise TrackstopError(f"{file}: {error}") from None
        curves.append(Curve(str(file), values))
    return Recording(monitor, resolve_mode(monitor, mode), curves)


def _normalized(title: str) -> str:
    return re.sub(r"[\s_/-]+", "_", title.casefold()).lstrip("#_\ufeff")


def _table(text: str, monitor: str) -> _Table:
    """The header is the widest row that names the monitor, under any delimiter."""
    parsed = {delimiter: _rows(text, delimiter) for delimiter in _DELIMITERS}
    headers = [
        (delimiter, line)
        for delimiter, rows in parsed.items()
        for line, row in rows.items()
        if _normalized(monitor) in map(_normalized, row)
    ]
    if not headers:
        every = (row for rows in parsed.values() for row in rows.values())
        titles = ([cell for cell in row if cell and not _is_number(cell)] for row in every)
        known = max(titles, key=len, default=[])
        raise TrackstopError(f"no column is {monitor!r}. Set --monitor to one of {known!r:.600}.")
    delimiter, start = max(headers, key=lambda at: len(parsed[at[0]][at[1]]))
    header = parsed[delimiter][start]
    rows = {line: row for line, row in parsed[delimiter].items() if line > start and row != header}
    return _Table(delimiter, header, rows)


def _rows(text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row) and not _is_comment(row)}


def _is_comment(row: Sequence[str]) -> bool:
    return row[0].startswith("# ") and not any(row[1:])


def _is_number(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in ".,")


def _values(table: _Table, monitor: str, decimal: str | None) -> list[float]:
    column = table.column(monitor)
    cells = {line: cell for line, cell in column.items() if cell.casefold() not in _NO_CHECK}
    if not cells:
        raise TrackstopError(f"the column {monitor!r} is empty. Set --monitor to another.")
    for line in cells:
        if any(table.rows[line][len(table.header) :]):
            raise TrackstopError(
                f"line {line} has more cells than the header, so its columns are unclear. "
                f"Put quotes around values that hold a {table.delimiter!r}."
            )
    cells = {line: cells[line] for line in _in_order(table, list(cells), decimal)}
    return read_numbers(cells, decimal, table.usual_mark(cells))


def _in_order(table: _Table, lines: list[int], decimal: str | None) -> list[int]:
    """The lines by step or epoch, if a column counts these: a sheet may have been sorted."""
    for name in _COUNTERS:
        column = table.column(name)
        cells = {line: column.get(line, "") for line in lines}
        if not any(map(_is_number, cells.values())):
            continue
        for line, cell in cells.items():
            if not _is_number(cell):
                raise TrackstopError(
                    f"line {line} has {cell!r:.60} as its {name}, so it may be no check. "
                    "Number that row, or remove it."
                )
        if any(_ascends([number(cell, mark) for cell in cells.values()]) for mark in ".,"):
            break
        numbers = read_numbers(cells, decimal, table.usual_mark(cells))
        counts = dict(zip(lines, numbers, strict=True))
        if len(set(counts.values())) == len(lines):
            return sorted(lines, key=lambda line: counts[line])
        for before, line in pairwise(lines):
            if counts[line] < counts[before]:
                raise TrackstopError(
                    f"line {line}: {name} goes back from {cells[before]} to {cells[line]}, so "
                    "the file seems to hold several runs. Give each run a file of its own."
                )
    return lines


def _ascends(counts: Sequence[float | None]) -> bool:
    return all(a is not None and b is not None and a <= b for a, b in pairwise(counts))
