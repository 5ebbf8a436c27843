"""Telling real progress from a hang, so that exit waits for the one and not for the other."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

_TICK_SECONDS = 0.2
_LOCAL_WORK_SECONDS = 120
_LONGEST_REQUEST_SECONDS = 120
# Having read an upload, a server may need this long to store it before it answers.
_STORED_BYTES_PER_SECOND = 10e6
# More than this process reads in a tick when it only polls.
_MOVING_BYTES = 8192


class Pulse:
    """The progress of one job.

    Attributes:
        last: When it last progressed, on the monotonic clock.
        failures: The failed rounds since it last delivered something.
    """

    def __init__(self, timeout: float, report: Callable[[str], None]) -> None:
        self.last = time.monotonic()
        self.failures = 0
        self._report = report
        self._request_seconds = min(max(2.0, timeout / 2), _LONGEST_REQUEST_SECONDS)

    def delivered(self) -> None:
        """Something has arrived that need not be sent again."""
        self.failures = 0
        self.beat("delivered")

    def beat(self, kind: str = "working") -> None:
        """Work goes on. It does not count while the same work keeps failing."""
        if self.failures < 2:
            self.last = time.monotonic()
            self._report(kind)

    def failed(self, seconds: float) -> None:
        """A round has failed after so long. If it timed out, the next may take longer."""
        self.failures += 1
        if seconds >= self._request_seconds:
            self._request_seconds = min(2 * self._request_seconds, _LONGEST_REQUEST_SECONDS)

    def limit_requests(self, extra: float = 0) -> None:
        """Set MLflow's request time-out, which it reads only from the environment."""
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(math.ceil(self._request_seconds + extra))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Count work that needs no server, such as imports, as progress."""
        with self._watching(_LOCAL_WORK_SECONDS):
            yield

    @contextmanager
    def moving(self, size: int) -> Iterator[None]:
        """Count a transfer of `size` bytes as progress for as long as bytes move."""
        grace = size / _STORED_BYTES_PER_SECOND
        # Without counters (macOS), a transfer counts until its socket times out.
        with self._watching(grace if _bytes_moved() else math.inf):
            self.limit_requests(grace)
            try:
                yield
            finally:
                self.limit_requests()

    @contextmanager
    def _watching(self, grace: float) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            until, before = time.monotonic() + grace, _bytes_moved()
            while not over.wait(_TICK_SECONDS):
                if (now := _bytes_moved()) - before > _MOVING_BYTES:
                    until = time.monotonic() + max(grace, _TICK_SECONDS)
                before = now
                if time.monotonic() < until:
                    self.beat()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()


def _bytes_moved() -> int:
    process = psutil.Process()
    if not hasattr(process, "io_counters"):
        return 0
    counters = process.io_counters()
    read: int = getattr(counters, "read_chars", counters.read_bytes)
    return read + getattr(counters, "write_chars", counters.write_bytes)
