"""Telling real progress from a hang, so that exit waits for the one and not for the other."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

_TICK_SECONDS = 0.2
_LOCAL_WORK_SECONDS = 120
_LONGEST_REQUEST_SECONDS = 120
# A request that hangs hides the server's recovery for so long, and keeps `sync` from the run.
_LONGEST_RETRY_SECONDS = 30
# Having read an upload, a server may need this long to store it before it answers.
_STORED_BYTES_PER_SECOND = 10e6
# A request's time-out starts when the system has buffered the upload, long before it has arrived.
_SLOWEST_BYTES_PER_SECOND = 50e3
# More than this process reads in a tick when it only polls.
_MOVING_BYTES = 8192
_MOST_BROKEN_TRANSFERS = 3
_UNSENT_BYTES = 128 * 1024

_request_limits: list[tuple["Heartbeat", float]] = []
_request_limits_lock = threading.Lock()


class Heartbeat:
    """The progress of one job. Work that keeps failing stops counting.

    Attributes:
        last: When it last progressed, on the monotonic clock.
        failures: The failed rounds since it last delivered something.
        request_seconds: How long a request may take. It rises while the server needs longer.
    """

    def __init__(
        self, timeout: float, on_work: Callable[[], None], on_delivery: Callable[[], None]
    ) -> None:
        self.last = time.monotonic()
        self.failures = 0
        self._on_work, self._on_delivery = on_work, on_delivery
        self._broken_transfers = 0
        self._usual_seconds = min(max(2.0, timeout / 2), _LONGEST_REQUEST_SECONDS)
        self.request_seconds, self._slowest_answer = self._usual_seconds, 0.0

    def answered(self, seconds: float) -> None:
        """A request has been answered after so long. Unless it is being repeated, that counts."""
        self._slowest_answer = max(self._slowest_answer, seconds)
        if not self.failures:
            self._working()

    def delivered(self) -> None:
        """Something has arrived that need not be sent again."""
        self.failures = self._broken_transfers = 0
        self.last = time.monotonic()
        self._on_delivery()
        needed = min(self.request_seconds, 4 * self._slowest_answer)
        self.request_seconds, self._slowest_answer = max(self._usual_seconds, needed), 0.0
        _publish_request_limit()

    def beat(self) -> None:
        """Work goes on."""
        if self.failures < 2:
            self._working()

    def failed(self, seconds: float) -> None:
        """A round has failed after so long. If it timed out, the next may take longer."""
        self.failures += 1
        if seconds >= self.request_seconds:
            longest = max(_LONGEST_RETRY_SECONDS, 2 * self._usual_seconds)
            self.request_seconds = min(2 * self.request_seconds, longest)

    @contextmanager
    def requests(self, extra: float = 0) -> Iterator[None]:
        """Limit the time of each request, so that one that hangs is tried again before exit."""
        _request_limits.append((self, extra))
        try:
            _publish_request_limit()
            yield
        finally:
            _request_limits.remove((self, extra))
            _publish_request_limit()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Count work that needs no server, such as imports, as progress."""
        until = time.monotonic() + _LOCAL_WORK_SECONDS

        def tick() -> None:
            if time.monotonic() < until:
                self.beat()

        with _ticking(tick):
            yield

    @contextmanager
    def transferring(self, size: int) -> Iterator[None]:
        """Count a transfer of `size` bytes as progress for as long as bytes move."""
        transfer = _Transfer(size)
        # After a failure, filling the buffers towards a server that is still down proves nothing.
        unproven_ticks = 3 if self.failures else 0

        def tick() -> None:
            going = transfer.is_going() and transfer.ticks > unproven_ticks
            if going and self._broken_transfers < _MOST_BROKEN_TRANSFERS:
                self._working()

        buffered = min(size / _SLOWEST_BYTES_PER_SECOND, _LONGEST_REQUEST_SECONDS)
        try:
            with self.requests(buffered + transfer.storing), _ticking(tick):
                yield
        except Exception:
            if transfer.ticks > unproven_ticks:
                self._broken_transfers += 1
            raise

    def _working(self) -> None:
        if (now := time.monotonic()) - self.last > _TICK_SECONDS / 2:
            self.last = now
            self._on_work()


class _Transfer:
    """A transfer inside MLflow's client, which can be seen only through the system's counters.

    Attributes:
        storing: The seconds that the server may take once it has everything.
        ticks: How often it has been found going.
    """

    def __init__(self, size: int) -> None:
        self.storing = size / _STORED_BYTES_PER_SECOND
        self.ticks = 0
        self._moved = _bytes_moved()
        self._all_read = self._moved + size
        self._stored_by = 0.0

    def is_going(self) -> bool:
        moved, now = _bytes_moved(), time.monotonic()
        # Without counters (macOS), a transfer counts until its socket times out.
        going = not moved or moved - self._moved > _MOVING_BYTES
        self._moved = moved
        if going and moved >= self._all_read:
            self._stored_by = now + self.storing
        going = going or now < self._stored_by
        if going:
            self.ticks += 1
        return going


@contextmanager
def _ticking(tick: Callable[[], None]) -> Iterator[None]:
    over = threading.Event()

    def watch() -> None:
        while not over.wait(_TICK_SECONDS):
            tick()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _publish_request_limit() -> None:
    """MLflow reads the limit from the environment, which all jobs share: the longest holds."""
    with _request_limits_lock:
        limits = [heartbeat.request_seconds + extra for heartbeat, extra in _request_limits.copy()]
        seconds = max(limits, default=_LONGEST_REQUEST_SECONDS)
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(math.ceil(seconds))


def _bytes_moved() -> int:
    """What this process has read and written; 0 where the system does not say."""
    try:
        counters = psutil.Process().io_counters()
    except (AttributeError, psutil.Error):
        return 0
    read: int = getattr(counters, "read_chars", counters.read_bytes)
    return read + getattr(counters, "write_chars", counters.write_bytes)


def keep_send_buffers_short() -> None:
    """Have the system take an upload only as fast as it can send it.

    It would otherwise buffer megabytes, and on a slow link an upload that is draining would look
    like one that hangs, so that exit gave up on it.
    """
    from urllib3.connection import HTTPConnection

    if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # Linux and macOS
        option = (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        if option not in HTTPConnection.default_socket_options:
            HTTPConnection.default_socket_options.append(option)
