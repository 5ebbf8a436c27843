"""Collecting what a run's figure shows, as its records go by."""

import math
from collections import defaultdict
from dataclasses import dataclass

from trackstop.controllers.combined import position_on_axis
from trackstop.journal import records
from trackstop.reports.figure import RunCurves
from trackstop.reports.rate_cuts import Recorded, find_cuts

_MOST_SERIES = 12


@dataclass(frozen=True, slots=True)
class _Row:
    """What the figure needs of one check. `others` are the likeliest further metrics to show."""

    value: float
    rate_changes: tuple[records.RateChange, ...]
    patience_counter: int
    epoch: int
    step: int | None
    others: dict[str, float]


class Curves:
    """A few numbers for each check; the points of `log` are kept only as means between checks."""

    def __init__(self) -> None:
        self._rows: dict[int, _Row] = {}
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def add(self, record: records.Record) -> None:
        """Take the next record into account."""
        if isinstance(record, records.Points):
            for key, _, _, value in record.points:
                if not key.startswith("system/"):
                    self._sums[key] += value
                    self._counts[key] += 1
        elif isinstance(record, records.Check):
            means = {key: total / self._counts[key] for key, total in self._sums.items()}
            series = means | record.metrics
            likeliest = sorted(series, key=lambda key: ("train" not in key, "loss" not in key))
            self._rows[record.index] = _Row(
                record.value,
                tuple(record.rate_changes or ()),
                int(record.patience_counter),
                record.epoch,
                record.step,
                {key: series[key] for key in likeliest[:_MOST_SERIES]},
            )
            self._sums.clear()
            self._counts.clear()

    def for_figure(self, start: records.Start, end: records.End) -> RunCurves | None:
        """The figure's data; None if there was no check."""
        if not self._rows:
            return None
        indices = sorted(self._rows)
        rows = [self._rows[index] for index in indices]
        keys = dict.fromkeys(key for row in rows for key in row.others if key != start.monitor)
        shown = list(keys)[:_MOST_SERIES]
        best = end.best.index if end.best else None
        changes = [
            Recorded(check, row.epoch, change)
            for check, row in enumerate(rows)
            for change in row.rate_changes
        ]
        counts_steps = any(row.step is not None for row in rows)
        steps = [position_on_axis(index, self._rows[index].step) for index in indices]
        return RunCurves(
            title=start.name or start.experiment or start.monitor,
            monitor=start.monitor,
            values=[row.value for row in rows],
            training={key: [row.others.get(key, math.nan) for row in rows] for key in shown},
            cuts=find_cuts(changes, rows[0].epoch),
            counters=[row.patience_counter for row in rows],
            epochs=[row.epoch for row in rows],
            best_index=indices.index(best) if best in self._rows else None,
            reason=end.reason,
            steps=steps if counts_steps else None,
        )
