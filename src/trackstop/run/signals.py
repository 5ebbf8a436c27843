"""Ctrl-C and SIGTERM: they end a run, but not in the middle of one of its records or copies."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_Handler = Callable[[int, FrameType | None], object] | int | None


class Terminated(SystemExit):
    """SIGTERM has arrived. The process exits with the status that a shell would report."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Signals:
    """The handlers of one run. Those that were installed before them still run.

    Attributes:
        terminating: Whether SIGTERM has arrived.
    """

    def __init__(self, *, by_agreement: bool) -> None:
        """With `by_agreement`, SIGTERM only sets `terminating`, for all ranks to act on."""
        self.terminating = False
        self._by_agreement = by_agreement
        self._pid = os.getpid()
        self._previous: dict[int, _Handler] = {}
        self._deferring = False
        self._pending: list[int] = []

    def install(self) -> None:
        """Take over the signals, where Python allows it and they are not ignored."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)

    def ignore_dead_workers(self) -> None:
        """Silence torch's handler, which raises wherever the process is when a worker is killed.

        A scheduler sends SIGTERM to the DataLoader's workers too.
        """
        number = getattr(signal, "SIGCHLD", None)
        if number and number not in self._previous and self._previous:
            with suppress(ValueError):  # Not in the main thread.
                if callable(signal.getsignal(number)):
                    self._previous[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        """Give the signals back, unless someone has taken them over since."""
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, previous)
        self._pid = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Put off the first signal until the block is over. A second one acts at once."""
        outer, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = outer
            if self._pending and not outer:
                self._handle(self._pending.pop(), None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number not in (signal.SIGINT, signal.SIGTERM):
            return
        previous = self._previous[number]
        ours = os.getpid() == self._pid  # Not in a forked worker, nor once the run is over.
        if ours and self._deferring and not self._pending:
            self._pending.append(number)
            return
        self._pending.clear()
        if ours and number == signal.SIGTERM:
            self.terminating = True
        if callable(previous):
            previous(number, frame)
        elif not ours:
            signal.signal(number, previous)
            signal.raise_signal(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if ours and number == signal.SIGTERM and not self._by_agreement:
            self.ignore_dead_workers()
            raise Terminated
