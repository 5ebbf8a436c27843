"""The buffer between `log` and the journal."""

import threading
from collections import deque
from collections.abc import Mapping
from time import time
from typing import Any

from trackstop.journal.records import Writer

_FLUSH_SECONDS = 0.25
_POINTS_PER_RECORD = 1000
_MOST_WAITING = 4000


class Points:
    """Numbers each key's points and writes them in batches, from a thread of its own.

    A value is a float, or an object with `ready()` and `__float__` that is still on its way
    from a device.
    """

    def __init__(self, writer: Writer, recorded: Mapping[str, int]) -> None:
        """`recorded` counts each key's points before a resume; up to that count, points repeat."""
        self._writer = writer
        self._recorded = dict(recorded)
        self._series: dict[str, list[int]] = {}  # Each key's next step, and its count of points.
        self._rows: deque[tuple[float, int | None, dict[str, Any]]] = deque()
        self._waiting = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="trackstop-points", daemon=True)
        self._thread.start()

    def add(self, step: int | None, metrics: dict[str, Any]) -> None:
        """Take one call's metrics. This is the hot path."""
        self._rows.append((time(), step, metrics))
        self._waiting += len(metrics)
        if self._waiting > _MOST_WAITING:  # A loop that outruns the thread does its work.
            self.flush(wait=False)

    def flush(self, *, wait: bool = True) -> None:
        """Write the buffer; without `wait`, only up to the first value that is not ready."""
        with self._lock:
            self._waiting = 0
            rows, series, recorded = self._rows, self._series, self._recorded
            points: list[tuple[str, int, int, float]] = []
            for _ in range(len(rows)):
                seconds, given, metrics = rows[0]
                if not wait and not _ready(metrics):
                    break
                stamp = int(seconds * 1000)
                for key, value in metrics.items():
                    at = series.get(key) or series.setdefault(key, [0, 0])
                    step = at[0] if given is None else given
                    at[0] = step + 1
                    at[1] += 1
                    if not recorded or at[1] > recorded.get(key, 0):
                        points.append((key, step, stamp, float(value)))
                rows.popleft()
            for first in range(0, len(points), _POINTS_PER_RECORD):
                self._writer.append("points", points=points[first : first + _POINTS_PER_RECORD])

    def state_dict(self) -> dict[str, list[int]]:
        """Where each key stands, once the buffer is written."""
        self.flush()
        return {key: list(at) for key, at in self._series.items()}

    def load_state_dict(self, state: Mapping[str, list[int]]) -> None:
        """Go on from there."""
        self.flush()
        self._series.update({key: list(at) for key, at in state.items()})

    def close(self) -> None:
        """Stop the thread and write the rest."""
        self._closed.set()
        self._thread.join()
        self.flush()

    def _tick(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self.flush(wait=False)


def _ready(metrics: dict[str, Any]) -> bool:
    for value in metrics.values():  # noqa: SIM110 - all() takes three times as long.
        if type(value) is not float and not value.ready():
            return False
    return True
