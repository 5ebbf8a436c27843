"""The shipper process: a thread for each live run, and one for the old runs of each store.

It lives as long as its standard input is open. After that it drains what it can and exits.
"""

import gc
import os
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress

from trackstop.journal.encoding import to_line
from trackstop.shipper import messages
from trackstop.shipper.worker.job import POLL_SECONDS, Job
from trackstop.shipper.worker.line import Line

_SETTINGS = {
    # The retries are ours: MLflow's would hold a request for minutes, and repeat unsafe ones.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "OPENBLAS_NUM_THREADS": "1",
}


class _ReportPipe:
    """The process's standard output, kept for reports alone: MLflow prints links."""

    def __init__(self) -> None:
        self.orphaned = False
        self._lock = threading.Lock()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        self._pipe.write(b"\n")  # Ends whatever a sitecustomize has printed.

    def send(self, report: messages.Report) -> None:
        with self._lock, suppress(OSError):  # The trainer has died.
            if not self.orphaned:
                self._pipe.write(to_line(report))
                self._pipe.flush()


def main() -> None:
    """Serve the orders on standard input."""
    os.environ.update(_SETTINGS)
    gc.disable()  # Until MLflow is loaded: collecting would take a third of that time.
    reports = _ReportPipe()
    jobs: dict[int, Job] = {}
    old_runs: defaultdict[str, Line] = defaultdict(Line)
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):  # The trainer died as it wrote.
            break
        order = messages.read_order(line)
        match order:
            case messages.Begin():
                jobs = {key: job for key, job in jobs.items() if not job.is_over}
                # The old runs of a store take turns, so that they do not crowd out live ones.
                queue = old_runs[order.uri] if order.task == "deliver" else Line()
                jobs[order.id] = Job(order, reports.send, queue.wake)
                queue.add(jobs[order.id])
            case messages.Hurry() if order.id in jobs:
                jobs[order.id].hurry()
            case messages.Drop() if order.id in jobs:
                jobs[order.id].drop()
    reports.orphaned = True
    _drain(list(jobs.values()))
    os._exit(0)  # A thread may be stuck in a request.


def _drain(jobs: list[Job]) -> None:
    since = time.monotonic()
    for job in jobs:
        job.orphan()
    while jobs := [job for job in jobs if not (job.is_over or job.blocked)]:
        latest = max(since, *(job.heartbeat.last for job in jobs))
        if time.monotonic() > latest + max(2 * POLL_SECONDS, *(job.order.timeout for job in jobs)):
            return
        time.sleep(0.05)
