"""The shipper process: one thread for each run that it is told to deliver.

It lives as long as its standard input is open. After that it drains what it can and exits.
"""

import gc
import json
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from trackstop.shipper.worker.job import POLL_SECONDS, Job

_SETTINGS = {
    # The retries are ours: MLflow's would hold a request for minutes, and repeat unsafe ones.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "OPENBLAS_NUM_THREADS": "1",
}


def main() -> None:
    """Serve the orders on standard input."""
    os.environ.update(_SETTINGS)
    gc.disable()  # Until MLflow is loaded: collecting would take a third of that time.
    reports = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # MLflow prints links.
    reports.write(b"\n")  # Ends whatever a sitecustomize has printed.
    sending, orphaned = threading.Lock(), threading.Event()

    def send(report: dict[str, Any]) -> None:
        with sending, suppress(OSError):
            if not orphaned.is_set():
                reports.write(json.dumps(report).encode() + b"\n")
                reports.flush()

    jobs: dict[int, Job] = {}
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):  # The trainer died as it wrote.
            break
        order = json.loads(line)
        if "folder" in order:
            jobs = {key: job for key, job in jobs.items() if job.is_alive()}
            jobs[order["id"]] = job = Job(order, send)
            job.start()
        elif order["id"] in jobs:
            jobs[order["id"]].dropped |= order["order"] == "drop"
            jobs[order["id"]].hurried = True
            jobs[order["id"]].wake.set()
    orphaned.set()
    _drain(list(jobs.values()))
    os._exit(0)  # A thread may be stuck in a request.


def _drain(jobs: list[Job]) -> None:
    since = time.monotonic()
    for job in jobs:
        job.orphaned, job.blocked = True, False  # It may have been put right since the last try.
        job.wake.set()
    while jobs := [job for job in jobs if job.is_alive() and not job.blocked]:
        latest = max(since, *(job.pulse.last for job in jobs))
        if time.monotonic() > latest + max(2 * POLL_SECONDS, *(job.timeout for job in jobs)):
            return
        time.sleep(0.05)
