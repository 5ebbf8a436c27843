"""The training process's handle on its shipper: start it, hear from it, restart it, end it.

Orders go down its standard input and reports come up its standard output, as JSON lines.
Credentials travel only there and in the environment.
"""

import atexit
import itertools
import json
import logging
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from trackstop.journal.folder import RunFolder
from trackstop.shipper.launch import Launch

_log = logging.getLogger("trackstop")

_MOST_FRUITLESS_STARTS = 3

_ids = itertools.count()
_changed = threading.Condition()
_shippers: dict[Launch, "_Shipper"] = {}


@dataclass(eq=False)
class Shipment:
    """One piece of work for the shipper, and what has been heard of it.

    Attributes:
        folder: The run.
        uri: The store, with its credentials.
        timeout: Seconds without progress after which nobody waits for it.
        task: "follow" a run of this process to its end, "deliver" what another left, or "fetch"
            the best weights of a delivered run back into its folder.
        anonymous: Whether the environment's login is for another store, and is held back.
        quiet: Whether the caller reports `problem` itself.
        over: Whether the shipper has finished with it.
        blocked: Whether it needs the user, so that waiting is of no use.
        problem: What holds it up, if anything.
        siblings: Curves of comparable runs that have arrived and not been taken, by run id.
        progressed: When it last progressed, on the monotonic clock.
        told: What the user has been warned of, until delivery has caught up.
    """

    folder: RunFolder
    uri: str = field(repr=False)
    timeout: float
    task: Literal["follow", "deliver", "fetch"]
    anonymous: bool = False
    quiet: bool = False
    over: bool = False
    blocked: bool = False
    problem: str | None = None
    siblings: dict[str, list[float]] = field(default_factory=dict)
    progressed: float = 0.0
    told: Literal["stalled", "blocked"] | None = None
    id: int = field(default_factory=lambda: next(_ids))

    def send(self) -> "Shipment":
        """Hand it to the shipper for the present folder and credentials, started if need be."""
        launch = Launch.here(anonymous=self.anonymous)
        withdraw(self.folder)
        with _changed:
            if launch not in _shippers:
                for idle in [k for k, shipper in _shippers.items() if not shipper.open]:
                    _shippers.pop(idle).stop()
                _shippers[launch] = _Shipper(launch)
            _shippers[launch].take(self)
        return self

    def hurry(self) -> None:
        """Have the shipper look at the journal now, and try once more if it was blocked."""
        with _changed:
            for shipper in _shippers.values():
                if self.id in shipper.open:
                    self.blocked = False
                    shipper.hurry(self)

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

    def __init__(self, launch: Launch) -> None:
        self.open: dict[int, Shipment] = {}
        self._launch = launch
        self._process: subprocess.Popen[bytes] | None = None
        self._fruitless_starts = 0

    def take(self, shipment: Shipment) -> None:
        self.open[shipment.id] = shipment
        if self._process is None:
            self._start()
        else:
            self._order(shipment)

    def hurry(self, shipment: Shipment) -> None:
        if self._process is None:
            self._start()
        self.tell({"id": shipment.id, "order": "hurry"})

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
        details = {"folder": str(shipment.folder.path), "uri": shipment.uri, "pid": os.getpid()}
        self.tell(
            {"id": shipment.id, "order": shipment.task, "timeout": shipment.timeout} | details
        )

    def _start(self) -> None:
        self._fruitless_starts += 1
        try:
            self._process = self._launch.start()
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
                        if line.startswith(b'{"id": '):  # Else a sitecustomize printed it.
                            self._dispatch(json.loads(line))
                    _changed.notify_all()
        process.wait()
        time.sleep(min(0.05 * 2 ** min(self._fruitless_starts, 10), 10))
        with _changed:
            if self._process is process:
                self._process = None
                if self._fruitless_starts >= _MOST_FRUITLESS_STARTS:
                    problem = f"The shipper process keeps dying (exit code {process.returncode})."
                    for shipment in self.open.values():
                        _hear(shipment, {"failing": problem, "stalled": True})
                if self.open:
                    self._start()

    def _dispatch(self, report: dict[str, Any]) -> None:
        if (shipment := self.open.get(report["id"])) is None:
            return
        if report.get("progress") == "delivered" or "caught_up" in report:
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
    own = shipment.task == "follow"
    if "notice" in report:
        _log.warning("trackstop: %s", report["notice"])
    if problem := report.get("blocked"):
        if shipment.told != "blocked" and not shipment.quiet:
            earlier = f"An earlier run waits for this in {shipment.folder.path}; delete that "
            kept = "The run is kept on disk meanwhile." if own else f"{earlier}to give it up."
            _log.warning("trackstop: %s %s", problem, kept)
        shipment.told, shipment.problem, shipment.blocked = "blocked", problem, True
    elif problem := report.get("failing"):
        if report["stalled"] and shipment.told is None and own:
            shipment.told = "stalled"
            _log.warning(
                "trackstop: delivery has stalled. %s Training goes on; the run is kept on disk.",
                problem,
            )
        shipment.problem, shipment.blocked = problem, False
    elif "caught_up" in report:
        if shipment.told and own:
            _log.warning("trackstop: delivery has recovered, and MLflow is up to date.")
        shipment.told, shipment.problem, shipment.blocked = None, None, False
    elif report.get("progress") == "delivered":
        shipment.blocked = False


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
    # A fork waits for a shipper that is being started, whose pipes it could not close yet.
    os.register_at_fork(
        before=lambda: _changed.acquire(),
        after_in_parent=lambda: _changed.release(),
        after_in_child=_forget_shippers,
    )
