"""Curves from a table of metrics, as Keras, Lightning, a tracker or a spreadsheet saves it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise

from trackstop.errors import TrackstopError
from trackstop.reports.replay.numerals import is_number, number, read_numbers
from trackstop.reports.replay.recording import Curve
from trackstop.reports.replay.table import COUNTERS, Table, likely_titles, normalized, read_table

_NO_CHECK = {"", "na", "n/a", "#n/a", "none", "null", "-", "\u2013", "\u2014"}
_RUN_LABELS = ("run_id", "run", "run_name", "trial", "fold", "seed")
# "run - metric", "run: metric", "run/metric" and "metric (run)".
_RUN_THEN_METRIC = re.compile(r" - |: ?|/")
_METRIC_THEN_RUN = re.compile(r"(.+?) ?[(\[].+[)\]]")
_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "eval", "test")


@dataclass
class CsvReader:
    """Reads one file. Whatever it leaves out or infers, it says in `notes`.

    Attributes:
        name: The file.
        monitor: The column, in any letter case.
        decimal: The decimal mark, for a column that can be read with either.
        run_columns: A pattern for the titles of columns that each hold one run.
    """

    name: str
    monitor: str
    decimal: str | None = None
    run_columns: str | None = None
    notes: list[str] = field(default_factory=list)

    def read(self, text: str) -> list[Curve]:
        """The curves of the runs in `text`."""
        table = read_table(text, lambda title: self._is_monitor(title) or self._is_run(title))
        if table is None:
            raise TrackstopError(
                f"no column is {self.monitor!r}. Set --monitor to one of "
                f"{likely_titles(text)!r:.600}. If each column is a run, pass --run-columns '*'."
            )
        if table.above_header:
            self.notes.append(f"Left out, above the header: {_lines(table.above_header)}.")
        titles = [self.monitor]
        if not any(map(self._is_monitor, table.titles)):
            titles = list(filter(self._is_run, table.titles))
            self.notes.append(f"Each of these columns is read as a run: {titles!r:.600}.")
        checks = {title: self._checks(table, title) for title in titles}
        if not any(checks.values()):
            raise TrackstopError(f"the column {titles[0]!r} is empty. Set --monitor to another.")
        if unused := [title for title, cells in checks.items() if not cells]:
            self.notes.append(f"Left out, since empty: {unused!r:.600}.")
        if empty := sorted(set(table.rows).difference(*checks.values())):
            self.notes.append(f"Not checks, for want of a {self.monitor!r}: {_lines(empty)}.")
        curves = []
        for title, cells in checks.items():
            values = dict(zip(cells, self._numbers(table, cells), strict=True))
            for lines in self._runs(table, list(cells)):
                name = f"{self.name}, {title} from line {lines[0]}"
                curves.append(Curve(name, [values[line] for line in lines]))
        return [Curve(self.name, curves[0].values)] if len(curves) == 1 else curves

    def _is_monitor(self, title: str) -> bool:
        return self.run_columns is None and normalized(title) == normalized(self.monitor)

    def _is_run(self, title: str) -> bool:
        """Whether the column holds one run's values of the monitor."""
        if self.run_columns is not None:
            is_other = normalized(title) in ("", *COUNTERS) or is_number(title)
            return not is_other and fnmatchcase(title, self.run_columns)
        if match := _METRIC_THEN_RUN.fullmatch(title):
            return self._is_monitor(match[1])
        return any(
            self._is_monitor(title[gap.end() :]) and normalized(title[: gap.start()]) not in _SPLITS
            for gap in _RUN_THEN_METRIC.finditer(title)
        )

    def _checks(self, table: Table, title: str) -> dict[int, str]:
        column = table.column(title, table.rows)
        cells = {line: cell for line, cell in column.items() if cell.casefold() not in _NO_CHECK}
        for line in cells:
            row = table.rows[line]
            if any(row.cells[len(row.header) :]):
                raise TrackstopError(
                    f"line {line} has more cells than the header, so its columns are unclear. "
                    f"Put quotes around values that hold a {table.delimiter!r}, or, if the "
                    "columns change there, a new header above it."
                )
        return cells

    def _numbers(self, table: Table, cells: Mapping[int, str]) -> list[float]:
        return read_numbers(cells, self.decimal, table.usual_mark(cells))

    def _runs(self, table: Table, lines: list[int]) -> list[list[int]]:
        """The lines of each run, in the order of its checks."""
        columns = {name: table.column(name, lines) for name in _RUN_LABELS}
        labels = {name: cells for name, cells in columns.items() if _labels_runs(cells)}
        groups: dict[tuple[str, ...], list[int]] = {}
        for line in lines:
            groups.setdefault(tuple(cells[line] for cells in labels.values()), []).append(line)
        if labels:
            self.notes.append(f"It is read as {len(groups)} runs, by {' and '.join(labels)}.")
        return [run for group in groups.values() for run in self._in_order(table, group)]

    def _in_order(self, table: Table, lines: list[int]) -> list[list[int]]:
        """By step or epoch, if a column counts these: a sheet may be sorted, a log appended to."""
        counters = {name: cells for name in COUNTERS if (cells := _counter(table, name, lines))}
        moving = {name: cells for name, cells in counters.items() if len(set(cells.values())) > 1}
        if not moving or any(map(_ascends, moving.values())):
            return [lines]
        name, cells = next(iter(moving.items()))
        counts = dict(zip(lines, self._numbers(table, cells), strict=True))
        if len(set(counts.values())) == len(lines):
            return [sorted(lines, key=lambda line: counts[line])]
        return self._split_at_restarts(name, counts)

    def _split_at_restarts(self, name: str, counts: Mapping[int, float]) -> list[list[int]]:
        """A count that starts again is a new run. One that goes back less far is a resume."""
        back = [line for before, line in pairwise(counts) if counts[line] < counts[before]]
        if len(back) > max(1, len(counts) // 4) and len({counts[line] for line in back}) > 1:
            raise TrackstopError(
                f"{name} goes back at {_lines(back)}, so the rows of several runs seem to be "
                "mixed. Add a column 'run' that tells them apart."
            )
        runs: list[list[int]] = [[]]
        for line, count in counts.items():
            if line in back and count <= counts[runs[-1][0]]:
                self.notes.append(f"Line {line} starts another run, since {name} starts again.")
                runs.append([])
            elif line in back:
                repeated = [each for each in runs[-1] if counts[each] >= count]
                self.notes.append(
                    f"Line {line} goes back to {name} {count:g}, as after a resume. "
                    f"Left out, since done again: {_lines(repeated)}."
                )
                del runs[-1][-len(repeated) :]
            runs[-1].append(line)
        return runs


def _labels_runs(cells: Mapping[int, str]) -> bool:
    """Not if it has gaps, or differs in each row as a seed for each epoch does."""
    return all(cells.values()) and 1 < len(set(cells.values())) < len(cells)


def _counter(table: Table, name: str, lines: Sequence[int]) -> dict[int, str]:
    """Its cells; {} unless it counts all of these lines, as it may not after a change of header."""
    cells = table.column(name, lines)
    headers = {tuple(table.rows[line].header) for line in lines}
    is_everywhere = all(name in map(normalized, header) for header in headers)
    if not is_everywhere or not any(map(is_number, cells.values())):
        return {}
    for line, cell in cells.items():
        if not is_number(cell):
            raise TrackstopError(
                f"line {line} has {cell!r:.60} as its {name}, so it may be no check. "
                "Number that row, or remove it."
            )
    return cells


def _ascends(cells: Mapping[int, str]) -> bool:
    readings = ([number(cell, mark) for cell in cells.values()] for mark in ".,")
    return any(
        all(a is not None and b is not None and a <= b for a, b in pairwise(counts))
        for counts in readings
    )


def _lines(lines: Sequence[int]) -> str:
    if len(lines) == 1:
        return f"line {lines[0]}"
    if len(lines) <= 5:
        return f"lines {', '.join(map(str, lines))}"
    return f"{len(lines):,} lines from {lines[0]} to {lines[-1]}"
