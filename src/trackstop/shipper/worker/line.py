"""Jobs that share a thread."""

import threading
import time
import traceback

from trackstop.shipper.worker.job import Job


class Line:
    """Gives each job its rounds. The first go in order, so the oldest run gets the lowest version.

    Attributes:
        wake: Is set when a job has become due.
    """

    def __init__(self) -> None:
        self.wake = threading.Event()
        self._jobs: list[Job] = []
        self._lock = threading.Lock()

    def add(self, job: Job) -> None:
        """Put a job at the end. The thread lives as long as there are any."""
        with self._lock:
            if not self._jobs:
                threading.Thread(target=self._serve, daemon=True).start()
            self._jobs.append(job)
        self.wake.set()

    def _serve(self) -> None:
        while True:
            self.wake.clear()
            with self._lock:
                self._jobs = [job for job in self._jobs if not job.is_over]
                if not self._jobs:
                    return
                job = min(self._jobs, key=lambda job: job.due)
            if (pause := job.due - time.monotonic()) > 0:
                self.wake.wait(pause)
                continue
            try:
                job.go_round()
            except Exception:  # It is over, and must not take the others with it.
                traceback.print_exc()
