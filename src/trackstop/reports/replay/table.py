"""Tables of metrics as programs and spreadsheets save them, under one header or several."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from trackstop.errors import TrackstopError
from trackstop.reports.replay.numerals import is_number

COUNTERS = ("step", "global_step", "epoch")
"""The columns that put rows in order, the most exact first."""

_DELIMITERS = ";\t|,"  # The comma is last, so that a lone column may hold decimal commas.


@dataclass(frozen=True)
class Row:
    """One line, with the header that stands above it."""

    header: Sequence[str]
    cells: Sequence[str]

    def get(self, name: str) -> str:
        """The cell under `name`, or else under another spelling of it; "" without either."""
        places = [i for i, title in enumerate(self.header) if title == name]
        places = places or [
            i for i, title in enumerate(self.header) if normalized(title) == normalized(name)
        ]
        found = {self.cells[i] if i < len(self.cells) else "" for i in places}
        if len(found) > 1:
            raise TrackstopError(f"{len(places)} columns are called {name!r}. Rename all but one.")
        return found.pop() if found else ""


@dataclass(frozen=True)
class Table:
    """The rows of a file by line number.

    Attributes:
        above_header: The lines with a number that no header stands above.
    """

    delimiter: str
    titles: Sequence[str]
    rows: Mapping[int, Row]
    above_header: Sequence[int]

    def column(self, name: str, lines: Iterable[int]) -> dict[int, str]:
        """The cells of these lines."""
        return {line: self.rows[line].get(name) for line in lines}

    def usual_mark(self, cells: Mapping[int, str]) -> str | None:
        """A point, unless commas or semicolons hint at a locale where it groups thousands."""
        semicolons = self.delimiter == ";" and len(self.titles) > 1
        return None if semicolons or "," in "".join(cells.values()) else "."


def read_table(text: str, is_wanted: Callable[[str], bool]) -> Table | None:
    """Split `text` by the delimiter that gives the widest header with a wanted title, if any."""
    parsed = {delimiter: _rows(text, delimiter) for delimiter in _DELIMITERS}
    candidates = [
        (delimiter, row)
        for delimiter, rows in parsed.items()
        for line, row in rows.items()
        if any(map(is_wanted, row)) and not _is_unsplit(row, parsed, line)
    ]
    if not candidates:
        return None
    delimiter, widest = max(candidates, key=lambda candidate: len(candidate[1]))
    header: Sequence[str] = ()
    titles: list[str] = []
    rows, above_header = {}, []
    for line, cells in parsed[delimiter].items():
        has_numbers = any(map(is_number, cells))
        # Above the table, a row that only names the metric is a title.
        is_new_header = _has_counter(cells) or (bool(header) and any(map(is_wanted, cells)))
        is_first_of_several = not _has_counter(widest) and sum(map(bool, cells)) > 1
        is_header = is_new_header or (is_first_of_several and any(map(is_wanted, cells)))
        if cells == widest or (is_header and not has_numbers):
            header = cells
            titles += [title for title in cells if title not in titles]
        elif header:
            rows[line] = Row(header, cells)
        elif has_numbers:
            above_header.append(line)
    return Table(delimiter, titles, rows, above_header)


def likely_titles(text: str) -> list[str]:
    """The longest row of words, for a message."""
    rows = (row for delimiter in _DELIMITERS for row in _rows(text, delimiter).values())
    words = ([cell for cell in row if cell and not is_number(cell)] for row in rows)
    return max(words, key=len, default=[])


def normalized(title: str) -> str:
    """The same for `Val Loss`, `val/loss` and `val_loss`."""
    return re.sub(r"[\s_/-]+", "_", title.casefold()).lstrip("#_\ufeff")


def _is_unsplit(row: list[str], parsed: Mapping[str, Mapping[int, list[str]]], line: int) -> bool:
    """Whether it is one cell only because the line has another delimiter."""
    return len(row) == 1 and any(len(rows.get(line, ())) > 1 for rows in parsed.values())


def _has_counter(cells: Sequence[str]) -> bool:
    return any(normalized(cell) in COUNTERS for cell in cells)


def _rows(text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row) and not _is_comment(row)}


def _is_comment(row: Sequence[str]) -> bool:
    return row[0].startswith("# ") and not any(row[1:])
