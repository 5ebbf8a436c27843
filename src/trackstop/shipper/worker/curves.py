"""Collecting what a run's figure shows, as its records go by."""

import math
from dataclasses import dataclass, field

from trackstop.journal.records import Record
from trackstop.reports.figure import RunCurves

_MOST_SERIES = 12


@dataclass
class Curves:
    """A few numbers for each check; the points of `log` are kept only as means."""

    _rows: dict[int, tuple[float, list[float], int, int, dict[str, float]]] = field(
        default_factory=dict
    )
    _sums: dict[str, list[float]] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        """Take the next record into account."""
        if record["kind"] == "points":
            for key, _, _, value in record["points"]:
                total = self._sums.setdefault(key, [0.0, 0])
                total[0] += value
                total[1] += 1
        elif record["kind"] == "check":
            series = {key: total / n for key, (total, n) in self._sums.items()} | record["metrics"]
            likely = sorted(series, key=lambda key: ("train" not in key, "loss" not in key))
            others = {key: series[key] for key in likely[:_MOST_SERIES]}
            marks = record["rates"][:1], record["patience_counter"], record["epoch"]
            self._rows[record["index"]] = (record["value"], *marks, others)
            self._sums = {}

    def of(self, start: Record, end: Record) -> RunCurves | None:
        """The figure's data; None if there was no check."""
        if not self._rows:
            return None
        indices = sorted(self._rows)
        values, rates, counters, epochs, others = zip(*map(self._rows.get, indices), strict=True)
        keys = dict.fromkeys(key for row in others for key in row if key != start["monitor"])
        best = end["best"]["index"] if end["best"] else None
        return RunCurves(
            title=start["name"] or start["experiment"] or start["monitor"],
            monitor=start["monitor"],
            values=list(values),
            training={k: [row.get(k, math.nan) for row in others] for k in [*keys][:_MOST_SERIES]},
            rates=[rate for first in rates for rate in first],
            counters=list(counters),
            epochs=list(epochs),
            best_index=indices.index(best) if best in self._rows else None,
            reason=end["reason"],
        )
