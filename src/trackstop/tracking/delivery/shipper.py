"""The shipper process: one thread for each run that it is told to deliver.

It lives as long as its standard input is open. After that it drains what it can and exits.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock

from trackstop.journal.folder import RunFolder
from trackstop.tracking.delivery.progress import Pulse
from trackstop.tracking.failures import diagnose

if TYPE_CHECKING:
    from trackstop.tracking.delivery.follow import Delivery

_POLL_SECONDS = 1.0
_SIBLING_SECONDS = 3.0
_BLOCKED_SECONDS = 15.0
_SETTINGS = {
    # The retries are ours: MLflow's would hold a request for minutes, and repeat unsafe ones.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "OPENBLAS_NUM_THREADS": "1",
}

_backlog = threading.Lock()  # Old runs take turns, so that they do not crowd out live ones.


class Job(threading.Thread):
    """Carries out one order, trying again until it is done or dropped."""

    def __init__(self, order: dict[str, Any], send: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(daemon=True)
        self.timeout: float = order["timeout"]
        self.pulse = Pulse(self.timeout, lambda kind: self._report(progress=kind))
        self.wake = threading.Event()
        self.dropped = self.blocked = False
        self._id, self._task, self._uri = order["id"], order["order"], order["uri"]
        self._folder = RunFolder(Path(order["folder"]))
        self._send = send
        self._delivery: Delivery | None = None
        self._siblings_due = 0.0

    def run(self) -> None:
        """Hold the run's shipper lock, and go round until nothing is left."""
        try:
            lock = self._await_lock()
            while not self.dropped and (pause := self._round()) is not None:
                self.wake.wait(pause)
                self.wake.clear()
            if lock:
                lock.release()
        except OSError as error:
            self._report(blocked=f"The run's folder cannot be used ({error}).")
        self._report(over=True)

    def _await_lock(self) -> BaseFileLock | None:
        seen = None
        while not self.dropped:
            if lock := self._folder.lock("shipper", 0.2):
                return lock
            with suppress(FileNotFoundError):  # Another shipper's progress is ours too.
                before, seen = seen, self._folder.receipt.stat().st_mtime_ns
                if before != seen:
                    self.pulse.beat()
        return None

    def _round(self) -> float | None:
        """Do what can be done now; return the seconds until the next round, or None if done."""
        with _backlog if self._task == "deliver" else nullcontext():
            began = time.monotonic()
            try:
                done = self._work()
            except Exception as error:
                return self._failed(error, time.monotonic() - max(began, self.pulse.last))
        self.pulse.failures, self.blocked = 0, False
        self._report(caught_up=True)
        return None if done else _POLL_SECONDS

    def _work(self) -> bool:
        if self._task != "fetch" and not self._folder.is_pending():
            return True
        self.pulse.limit_requests()
        if self._delivery is None:
            with self.pulse.computing():
                from trackstop.tracking.delivery.follow import Delivery
            notify = lambda text: self._report(notice=text)  # noqa: E731
            self._delivery = Delivery(self._folder, self._uri, self.pulse, notify)
        if self._task == "fetch":
            self._delivery.fetch()
            return True
        ended = self._delivery.advance(own=self._task == "follow", dropped=lambda: self.dropped)
        if ended or self._task == "deliver":
            return True
        if time.monotonic() >= self._siblings_due:
            self._siblings_due = time.monotonic() + _SIBLING_SECONDS
            with suppress(Exception):  # Without siblings nothing is pruned, and nothing is lost.
                if curves := self._delivery.siblings():
                    self._report(siblings=curves)
        self._delivery.prepare()
        return False

    def _failed(self, error: Exception, seconds: float) -> float:
        self.pulse.failed(seconds)
        self.blocked, problem = diagnose(error, self._uri)
        if self.blocked:
            self._report(blocked=problem)
            return _BLOCKED_SECONDS
        if self.pulse.failures > 1 or seconds > 1:  # One quick failure is not worth a warning.
            self._report(stalled=problem)
        return min(0.05 * 2.0 ** min(self.pulse.failures, 10), max(0.5, self.timeout / 5), 10)

    def _report(self, **news: Any) -> None:
        self._send({"id": self._id, **news})


def main() -> None:
    """Serve the orders on standard input."""
    os.environ.update(_SETTINGS)
    reports = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # MLflow prints links.
    sending, orphaned = threading.Lock(), threading.Event()

    def send(report: dict[str, Any]) -> None:
        with sending, suppress(OSError):
            if not orphaned.is_set():
                reports.write(json.dumps(report).encode() + b"\n")
                reports.flush()

    jobs: dict[int, Job] = {}
    for line in sys.stdin.buffer:
        order = json.loads(line)
        if "folder" in order:
            jobs = {key: job for key, job in jobs.items() if job.is_alive()}
            jobs[order["id"]] = job = Job(order, send)
            job.start()
        elif order["id"] in jobs:
            jobs[order["id"]].dropped |= order["order"] == "drop"
            jobs[order["id"]].wake.set()
    orphaned.set()
    _drain(list(jobs.values()))
    os._exit(0)  # A thread may be stuck in a request.


def _drain(jobs: list[Job]) -> None:
    since = time.monotonic()
    for job in jobs:
        job.wake.set()
    while jobs := [job for job in jobs if job.is_alive() and not job.blocked]:
        latest = max(since, *(job.pulse.last for job in jobs))
        if time.monotonic() > latest + max(2 * _POLL_SECONDS, *(job.timeout for job in jobs)):
            return
        time.sleep(0.05)
