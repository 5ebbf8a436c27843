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

    Attributes:
        steps: The next step of each key.
    """

    def __init__(self, writer: Writer, recorded: Mapping[str, int]) -> None:
        """`recorded` has each key's greatest step before a resume; up to it, points repeat."""
        self.steps: dict[str, int] = {}
        self._writer = writer
        self._recorded = dict(recorded)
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
            rows, steps, recorded = self._rows, self.steps, self._recorded
            points: list[tuple[str, int, int, float]] = []
            for _ in range(len(rows)):
                seconds, given, metrics = rows[0]
                if not wait and not _ready(metrics):
                    break
                stamp = int(seconds * 1000)
                for key, value in metrics.items():
                    step = steps.get(key, 0) if given is None else given
                    steps[key] = step + 1
                    if step > recorded.get(key, -1):
                        points.append((key, step, stamp, float(value)))
                rows.popleft()
            for first in range(0, len(points), _POINTS_PER_RECORD):
                self._writer.append("points", points=points[first : first + _POINTS_PER_RECORD])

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
