"""The training process's handle on its shipper: start it, hear from it, restart it, end it.

Orders go down its standard input and reports come up its standard output, as JSON lines.
Credentials travel only there and in the environment.
"""

import atexit
import itertools
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trackstop.journal.folder import RunFolder

_log = logging.getLogger("trackstop")

# With -P, a user's `random.py` in the working directory cannot shadow a library.
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from trackstop.tracking.delivery.shipper import main; main()"
)
_COMMAND = [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2])]
_PER_RUN = re.compile(r"_?MLFLOW_(TRACKING_URI|EXPERIMENT_(NAME|ID)|RUN_ID|ACTIVE_MODEL_ID)")
_CONNECTION = re.compile(r"(?i)(MLFLOW|AWS|AZURE|GOOGLE|DATABRICKS|PG|SSL).*|.*_(PROXY|CA_BUNDLE)")
_MOST_FRUITLESS_STARTS = 3

_ids = itertools.count()
_changed = threading.Condition()
_shippers: dict[object, "_Shipper"] = {}


@dataclass(eq=False)
class Shipment:
    """One piece of work for the shipper, and what has been heard of it.

    Attributes:
        folder: The run.
        uri: The store, with its credentials.
        timeout: Seconds without progress after which nobody waits for it.
        task: "follow" a run of this process to its end, "deliver" what another left, or "fetch"
            the best weights of a delivered run back into its folder.
        over: Whether the shipper has finished with it.
        blocked: Whether it needs the user, so that waiting is of no use.
        problem: What holds it up, if anything.
        siblings: Curves of comparable runs that have arrived and not been taken, by run id.
    """

    folder: RunFolder
    uri: str = field(repr=False)
    timeout: float
    task: Literal["follow", "deliver", "fetch"]
    over: bool = False
    blocked: bool = False
    problem: str | None = None
    siblings: dict[str, list[float]] = field(default_factory=dict)
    progressed: float = 0.0
    id: int = field(default_factory=lambda: next(_ids))

    def send(self) -> "Shipment":
        """Hand it to the shipper for the present folder and credentials, started if need be."""
        environment = {k: v for k, v in os.environ.items() if not _PER_RUN.fullmatch(k)}
        # One store's token must never go to another, and MLflow roots artifacts in the folder.
        settings = {k: v for k, v in environment.items() if _CONNECTION.fullmatch(k)}
        key = (os.getcwd(), os.stat(".").st_ino, frozenset(settings.items()))
        withdraw(self.folder)
        with _changed:
            if key not in _shippers:
                for idle in [k for k, shipper in _shippers.items() if not shipper.open]:
                    _shippers.pop(idle).stop()
                _shippers[key] = _Shipper(environment)
            _shippers[key].take(self)
        return self

    def hurry(self) -> None:
        """Have the shipper look at the journal now."""
        with _changed:
            for shipper in _shippers.values():
                if self.id in shipper.open:
                    shipper.tell({"id": self.id, "order": "hurry"})

    def take_siblings(self) -> dict[str, list[float]]:
        """The curves that have arrived since the last call."""
        with _changed:
            arrived, self.siblings = self.siblings, {}
        return arrived


def withdraw(folder: RunFolder) -> None:
    """Have this process's shippers let go of a run."""
    with _changed:
        for shipper in _shippers.values():
            for shipment in [s for s in shipper.open.values() if s.folder == folder]:
                shipper.tell({"id": shipment.id, "order": "drop"})
                shipper.open.pop(shipment.id).over = True
        _changed.notify_all()


def is_underway(folder: RunFolder) -> bool:
    """Whether a shipper of this process already works on a run."""
    with _changed:
        return any(s.folder == folder for p in _shippers.values() for s in p.open.values())


def wait(shipments: Sequence[Shipment], since: float) -> None:
    """Return once each is over or blocked, or after their timeout with no progress on any.

    The time without progress is counted from `since` at the earliest, on the monotonic clock.
    """
    with _changed:
        while waiting := [s for s in shipments if not (s.over or s.blocked)]:
            latest = max(since, *(s.progressed for s in shipments))
            left = latest + max(s.timeout for s in waiting) - time.monotonic()
            if left <= 0:
                return
            _changed.wait(min(left, 1))  # Windows delivers Ctrl-C only between waits.


class _Shipper:
    """A shipper process, started again whenever it dies with work open. Guarded by `_changed`."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.open: dict[int, Shipment] = {}
        self._environment = environment
        self._cwd = os.getcwd()
        self._process: subprocess.Popen[bytes] | None = None
        self._fruitless_starts = 0

    def take(self, shipment: Shipment) -> None:
        self.open[shipment.id] = shipment
        if self._process is None:
            self._start()
        else:
            self._order(shipment)

    def tell(self, order: dict[str, Any]) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):  # It has died; the listener starts another.
                self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def stop(self) -> None:
        process, self._process = self._process, None
        self.open.clear()
        if process:
            process.kill()
            process.wait()

    def let_go(self) -> None:
        """Close the order pipe. Once every copy is closed, the shipper drains and exits."""
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()

    def _order(self, shipment: Shipment) -> None:
        details = {"folder": str(shipment.folder.path), "uri": shipment.uri}
        self.tell(
            {"id": shipment.id, "order": shipment.task, "timeout": shipment.timeout} | details
        )

    def _start(self) -> None:
        self._fruitless_starts += 1
        try:
            # In its own session, Ctrl-C and torchrun's group kill leave it to finish the job.
            self._process = subprocess.Popen(
                _COMMAND,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._cwd,
                env=self._environment,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            for shipment in self.open.values():
                _hear(shipment, {"blocked": f"The shipper process could not start ({error})."})
            return
        threading.Thread(
            target=self._listen, args=[self._process], name="trackstop-shipper", daemon=True
        ).start()
        for shipment in self.open.values():
            self._order(shipment)

    def _listen(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        # Unbuffered, because a forked child could not close a buffer that this thread has locked.
        with process.stdin, process.stdout:
            rest = b""
            while chunk := process.stdout.read(1 << 16):
                *lines, rest = (rest + chunk).split(b"\n")
                with _changed:
                    for line in lines:
                        self._dispatch(json.loads(line))
                    _changed.notify_all()
        process.wait()
        time.sleep(min(0.05 * 2 ** min(self._fruitless_starts, 10), 10))
        with _changed:
            if self._process is process:
                self._process = None
                if self.open:
                    self._start()

    def _dispatch(self, report: dict[str, Any]) -> None:
        if (shipment := self.open.get(report["id"])) is None:
            return
        if report.get("progress") == "delivered":
            self._fruitless_starts = 0
        # A shipper that keeps dying must not hold up the exit by starting up for ever.
        if "progress" in report and self._fruitless_starts <= _MOST_FRUITLESS_STARTS:
            shipment.progressed = time.monotonic()
        _hear(shipment, report)
        if shipment.over:
            del self.open[shipment.id]


def _hear(shipment: Shipment, report: dict[str, Any]) -> None:
    shipment.over = report.get("over", False)
    shipment.siblings.update(report.get("siblings", {}))
    if "notice" in report:
        _log.warning("trackstop: %s", report["notice"])
    if problem := report.get("blocked"):
        if not shipment.blocked:
            _log.warning("trackstop: %s The run is kept on disk meanwhile.", problem)
        shipment.problem, shipment.blocked = problem, True
    elif problem := report.get("stalled"):
        if shipment.problem is None and shipment.task == "follow":
            _log.warning(
                "trackstop: delivery has stalled. %s Training goes on; the run is kept on disk.",
                problem,
            )
        shipment.problem, shipment.blocked = problem, False
    elif report.get("caught_up") and shipment.problem:
        if shipment.task == "follow":
            _log.warning("trackstop: delivery has recovered, and MLflow is up to date.")
        shipment.problem, shipment.blocked = None, False


@atexit.register
def _end_shippers() -> None:
    with _changed:
        while _shippers:
            _, shipper = _shippers.popitem()
            followed = (s.folder for s in shipper.open.values() if s.task == "follow")
            if any(folder.is_training() for folder in followed):
                shipper.let_go()  # A block was never left: the shipper closes that run.
            else:
                shipper.stop()


def _forget_shippers() -> None:
    """In a forked child: a DataLoader worker must not keep its parent's shipper alive."""
    global _changed
    _changed = threading.Condition()
    while _shippers:
        _shippers.popitem()[1].let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_shippers)
