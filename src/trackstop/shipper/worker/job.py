"""One order to the shipper: a thread that goes round until its run is delivered."""

import gc
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock

from trackstop.journal.folder import RunFolder
from trackstop.shipper.worker.heartbeat import Pulse
from trackstop.store import failures

if TYPE_CHECKING:
    from trackstop.shipper.worker.delivery import Delivery

POLL_SECONDS = 1.0
_LOCK_SECONDS = 0.1
_SIBLING_SECONDS = 3.0
_BLOCKED_SECONDS = 15.0
_LONGEST_UNTOLD_SECONDS = 60

# The old runs of a store take turns, so that they do not crowd out live ones.
_turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
# Their first turns go in order, so that the oldest gets the lowest version.
_last_in_line: dict[str, threading.Event] = {}


class Job(threading.Thread):
    """Carries out one order, trying again until it is done or dropped.

    Attributes:
        wake: Set to cut a pause short.
        dropped: Set to have it stop.
        hurried: Set once no training goes on beside it.
        orphaned: Set once the trainer has closed the order pipe.
        blocked: Whether only the user can help it on.
    """

    def __init__(self, order: dict[str, Any], send: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(daemon=True)
        self.timeout: float = order["timeout"]
        self.pulse = Pulse(self.timeout, self._progressed)
        self.wake = threading.Event()
        self.dropped = self.orphaned = self.blocked = False
        self.hurried = order["order"] != "follow"
        self._id, self._task, self._uri = order["id"], order["order"], order["uri"]
        self._folder, self._trainer = RunFolder(Path(order["folder"])), order["pid"]
        self._send = send
        self._delivery: Delivery | None = None
        self._lock: BaseFileLock | None = None
        self._siblings_due = self._failing_since = self._untold_seconds = 0.0
        self._receipt_time = self._orphaned_rounds = 0
        self._stalled = False
        self._tried, self._ahead = threading.Event(), None
        if self._task == "deliver":
            self._ahead, _last_in_line[self._uri] = _last_in_line.get(self._uri), self._tried

    def run(self) -> None:
        """Go round until nothing is left."""
        if self._ahead:
            self._ahead.wait()
        try:
            while not self.dropped and (pause := self._round()) is not None:
                self._tried.set()
                self.wake.wait(pause)
                self.wake.clear()
        finally:
            self._release()
            self._tried.set()
            self._report(over=True)

    def _round(self) -> float | None:
        """Do what can be done now; return the seconds until the next round, or None if done."""
        with _turns[self._uri] if self._task == "deliver" else nullcontext():
            began = time.monotonic()
            try:
                if not self._hold():
                    live = self._task == "deliver" and self._folder.is_training()
                    return None if live else _LOCK_SECONDS
                with self.pulse.requests():
                    done = self._work()
            except Exception as error:
                self._release()  # `trackstop sync` may have a better password, or another store.
                return self._failed(error, began)
        if self._stalled:  # A server that comes and goes must not fill the screen with warnings.
            self._untold_seconds = min(2 * self._untold_seconds + 1, _LONGEST_UNTOLD_SECONDS)
        self.pulse.failures, self.blocked, self._stalled = 0, False, False
        self._report(caught_up=True)
        return None if done else POLL_SECONDS

    def _hold(self) -> bool:
        """Take the run's shipper lock; return False while another shipper has it."""
        if self._lock is None:
            self._lock = self._folder.lock("shipper")
            if self._lock and self._delivery and self._delivery.is_overtaken():
                self._delivery = None
        if self._lock is None:
            with suppress(FileNotFoundError):  # Its progress is ours too.
                touched = self._folder.receipt.stat().st_mtime_ns
                if touched != self._receipt_time:
                    self._receipt_time = touched
                    self.pulse.beat()
        return self._lock is not None

    def _release(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def _work(self) -> bool:
        folder = self._folder
        if self._task == "follow" and folder.journal.exists() and not folder.start():
            return not folder.is_training()  # A full disk holds the first record back.
        if self._task != "fetch" and not folder.is_pending():
            return True
        if self._delivery is None:
            self._delivery = self._connect()
        if self._task == "fetch":
            self._delivery.fetch()
            return True
        self._orphaned_rounds += self.orphaned and os.getppid() != self._trainer
        ended = self._delivery.advance(self._go_on, self._unhurried)
        # A run that goes on although its trainer is dead has been resumed, and has a new shipper.
        if ended or self._task == "deliver" or self._orphaned_rounds > 1:
            return True
        self._delivery.prepare()
        return False

    def _unhurried(self) -> bool:
        return not (self.hurried or self.orphaned)

    def _go_on(self) -> bool:
        """Between requests: a backlog of points must not keep siblings from a live run."""
        if self._unhurried() and self._delivery and time.monotonic() >= self._siblings_due:
            with suppress(Exception):  # Without siblings nothing is pruned, and nothing is lost.
                if curves := self._delivery.siblings():
                    self._report(siblings=curves)
            self._siblings_due = time.monotonic() + _SIBLING_SECONDS
        return not self.dropped

    def _connect(self) -> "Delivery":
        try:
            with self.pulse.computing():
                from trackstop.shipper.worker.delivery import Delivery
            return Delivery(self._folder, self._uri, self.pulse, self._notify)
        finally:
            if not gc.isenabled():  # What has been loaded stays, so no collection need visit it.
                gc.freeze()
                gc.enable()

    def _failed(self, error: Exception, began: float) -> float:
        """Report a failure, and return the seconds until the next try."""
        now, first = time.monotonic(), not self.pulse.failures
        if first:
            self._failing_since = max(began, self.pulse.last)
        self.pulse.failed(now - max(began, self.pulse.last))
        if failures.is_gone(error):
            self._delivery = None  # Opening the run again finds out what has become of it.
            if first:
                return 0
        self.blocked, problem = failures.diagnose(error, self._uri)
        if self.blocked:
            self._report(blocked=problem)
            return _BLOCKED_SECONDS
        lasted = now - self._failing_since
        # One quick failure is not worth a warning.
        self._stalled |= (not first or lasted > 1) and lasted >= self._untold_seconds
        self._report(failing=problem, stalled=self._stalled)
        return min(0.05 * 2.0 ** min(self.pulse.failures, 10), max(0.5, self.timeout / 5), 10)

    def _progressed(self, kind: str) -> None:
        self._report(progress=kind)
        if self._lock:
            with suppress(OSError):  # For a shipper that waits for the lock.
                os.utime(self._folder.receipt)

    def _notify(self, text: str) -> None:
        self._report(notice=text)

    def _report(self, **news: Any) -> None:
        self._send({"id": self._id, **news})
