"""The buffer between `log` and the journal."""

import threading
from collections import deque
from collections.abc import Mapping
from time import time
from typing import Protocol

from trackstop.journal.file import JournalWriter
from trackstop.journal.records import Point, Points
from trackstop.journal.repeats import RecordedSeries

_FLUSH_SECONDS = 0.25
_POINTS_PER_RECORD = 1000
_MOST_WAITING = 4000

SeriesState = dict[str, list[int]]
"""For each key of `log`, its next step and its count of points."""


class PendingValue(Protocol):
    """A number that is still on its way from a device."""

    def ready(self) -> bool:
        """Whether `float` would return without waiting."""

    def __float__(self) -> float: ...


Values = Mapping[str, float | PendingValue]


class PointBuffer:
    """Numbers each key's points and writes them in batches, from a thread of its own."""

    def __init__(self, writer: JournalWriter, recorded: Mapping[str, RecordedSeries]) -> None:
        """`recorded` has the points from before a resume, which are not written again."""
        self._writer, self._recorded = writer, recorded
        self._series: SeriesState = {}
        self._calls: deque[tuple[float, int | None, Values]] = deque()
        self._waiting = 0
        self._lock, self._is_flushing = writer.lock, False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="trackstop-points", daemon=True)
        self._thread.start()

    def add(self, step: int | None, values: Values) -> None:
        """Take the values of one call of `log`. This is the hot path."""
        self._calls.append((time(), step, values))
        self._waiting += len(values)
        if self._waiting > _MOST_WAITING:  # A loop that outruns the thread does its work.
            self.flush(wait=False)

    def flush(self, *, wait: bool = True) -> None:
        """Write the buffer; without `wait`, only up to the first value that is not ready."""
        with self._lock:
            if self._is_flushing:  # This is a signal handler, in the midst of a flush.
                return
            try:
                self._is_flushing, self._waiting = True, 0
                points = self._take_points(wait)
                for first in range(0, len(points), _POINTS_PER_RECORD):
                    self._writer.append(Points(points[first : first + _POINTS_PER_RECORD]))
            finally:
                self._is_flushing = False

    def state_dict(self) -> SeriesState:
        """Where each key stands, once the buffer is written."""
        self.flush()
        with self._lock:  # Another thread may be logging a new key.
            return {key: list(counters) for key, counters in self._series.items()}

    def load_state_dict(self, state: SeriesState) -> None:
        """Go on from there."""
        self.flush()
        with self._lock:
            self._series.update({key: list(counters) for key, counters in state.items()})
            for key in self._recorded.keys() & state.keys():
                self._recorded[key].rewind()

    def close(self) -> None:
        """Stop the thread and write the rest."""
        self._closed.set()
        self._thread.join()
        self.flush()

    def _take_points(self, wait: bool) -> list[Point]:
        calls, series, recorded = self._calls, self._series, self._recorded
        points: list[Point] = []
        for _ in range(len(calls)):
            seconds, given_step, values = calls[0]
            if not wait and not _are_ready(values):
                break
            milliseconds = int(seconds * 1000)
            for key, value in values.items():
                counters = series.get(key) or series.setdefault(key, [0, 0])
                step = counters[0] if given_step is None else given_step
                if not (recorded and key in recorded and recorded[key].has(counters[1], step)):
                    points.append((key, step, milliseconds, float(value)))
                counters[0] = step + 1
                counters[1] += 1
            calls.popleft()
        return points

    def _tick(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self.flush(wait=False)


def _are_ready(values: Values) -> bool:
    for value in values.values():
        if not isinstance(value, float) and not value.ready():
            return False
    return True
