"""The shipper processes of this process: giving them shipments, restarting them, ending them."""

import atexit
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

from trackstop.controllers.siblings import SiblingCurve
from trackstop.journal.encoding import to_line
from trackstop.journal.folder import RunFolder
from trackstop.shipper import messages
from trackstop.shipper.launch import Launch
from trackstop.shipper.log import ShipperLog
from trackstop.shipper.shipment import Shipment

_MOST_FRUITLESS_STARTS = 3
_LAST_WORDS_BYTES = 20_000

_changed = threading.Condition()  # Guards the processes and their shipments.
_processes: dict[Launch, "_ShipperProcess"] = {}


def send(shipment: Shipment) -> Shipment:
    """Hand a shipment to the shipper for the present folder and credentials, started if need be."""
    launch = Launch.here(anonymous=shipment.anonymous)
    withdraw(shipment.folder)
    with _changed:
        if launch not in _processes:
            for idle in [key for key, process in _processes.items() if not process.shipments]:
                _processes.pop(idle).kill()
            _processes[launch] = _ShipperProcess(launch)
        _processes[launch].take(shipment)
    return shipment


def hurry(shipment: Shipment) -> None:
    """Have the shipper look at the journal now, and try once more if it was blocked."""
    with _changed:
        for process in _processes.values():
            if shipment.id in process.shipments:
                shipment.blocked = False
                process.hurry(shipment)


def take_siblings(shipment: Shipment) -> dict[str, SiblingCurve]:
    """The curves that have arrived since the last call."""
    with _changed:
        arrived, shipment.siblings = shipment.siblings, {}
    return arrived


def underway() -> list[Shipment]:
    """The shipments that this process's shippers are working on."""
    with _changed:
        return [each for process in _processes.values() for each in process.shipments.values()]


def withdraw(folder: RunFolder) -> None:
    """Have this process's shippers let go of a run."""
    with _changed:
        for process in _processes.values():
            for shipment in [each for each in process.shipments.values() if each.folder == folder]:
                process.drop(shipment)
        _changed.notify_all()


def wait(
    shipments: Sequence[Shipment], since: float, enough: Callable[[], bool] = lambda: False
) -> None:
    """Return once each is over or blocked, or after their timeout with no progress on any.

    The time without progress is counted from `since` at the earliest, on the monotonic clock.
    It also returns once that is `enough`.
    """
    with _changed:
        while waiting := [each for each in shipments if not (each.over or each.blocked)]:
            latest = max(since, *(each.progressed for each in shipments))
            left = latest + max(each.timeout for each in waiting) - time.monotonic()
            if left <= 0 or enough():
                return
            _changed.wait(min(left, 1))  # Windows delivers Ctrl-C only between waits.


class _ShipperProcess:
    """A shipper, started again whenever it dies with shipments open."""

    def __init__(self, launch: Launch) -> None:
        self.shipments: dict[int, Shipment] = {}
        self._launch = launch
        self._process: subprocess.Popen[bytes] | None = None
        self._fruitless_starts = 0

    def take(self, shipment: Shipment) -> None:
        self.shipments[shipment.id] = shipment
        if self._process is None:
            self._start()
        else:
            self._tell(shipment.order())

    def hurry(self, shipment: Shipment) -> None:
        if self._process is None:
            self._start()
        self._tell(messages.Hurry(shipment.id))

    def drop(self, shipment: Shipment) -> None:
        self._tell(messages.Drop(shipment.id))
        del self.shipments[shipment.id]
        shipment.over = True

    def kill(self) -> None:
        process, self._process = self._process, None
        self.shipments.clear()
        if process:
            process.kill()
            process.wait()

    def let_go(self) -> None:
        """Close the order pipe. Once every copy is closed, the shipper drains and exits."""
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()

    def _tell(self, order: messages.Order) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):  # It has died; `_listen` starts another.
                self._process.stdin.write(to_line(order))

    def _start(self) -> None:
        self._fruitless_starts += 1
        try:
            stderr = _anonymous_file()
            self._process = self._launch.start(stderr)
        except OSError as error:
            problem = f"The shipper process could not start ({error})."
            for shipment in self.shipments.values():
                shipment.receive(messages.Blocked(shipment.id, problem))
            return
        threading.Thread(
            target=self._listen, args=[self._process, stderr], name="trackstop-shipper", daemon=True
        ).start()
        for shipment in self.shipments.values():
            self._tell(shipment.order())

    def _listen(self, process: "subprocess.Popen[bytes]", stderr: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        # Unbuffered, because a forked child could not close a buffer that this thread has locked.
        with process.stdin, process.stdout:
            rest = b""
            while chunk := process.stdout.read(1 << 16):
                *lines, rest = (rest + chunk).split(b"\n")
                with _changed:
                    for report in filter(None, map(messages.read_report, lines)):
                        self._pass_on(report)
                    _changed.notify_all()
        process.wait()
        with stderr:
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
            last_words = stderr.read().decode(errors="replace")
        time.sleep(min(0.05 * 2 ** min(self._fruitless_starts, 10), 10))
        with _changed:
            if self._process is process:
                self._process = None
                self._report_death(process.returncode, last_words)
                if self.shipments:
                    self._start()

    def _pass_on(self, report: messages.Report) -> None:
        if (shipment := self.shipments.get(report.id)) is None:
            return
        if isinstance(report, messages.Delivered | messages.CaughtUp):
            self._fruitless_starts = 0
        # A shipper that keeps dying must not hold up the exit by starting up for ever.
        trusted = self._fruitless_starts <= _MOST_FRUITLESS_STARTS
        if trusted and isinstance(report, messages.Delivered | messages.Working):
            shipment.progressed = time.monotonic()
        shipment.receive(report)
        if shipment.over:
            del self.shipments[shipment.id]

    def _report_death(self, exit_code: int, last_words: str) -> None:
        for shipment in self.shipments.values():
            log = ShipperLog(shipment.folder.log, shipment.uri)
            with suppress(OSError):  # The dead shipper's lock is free, unless the folder is gone.
                if lock := shipment.folder.lock("shipper"):
                    log.error(f"The shipper process died with exit code {exit_code}.\n{last_words}")
                    lock.release()
            if self._fruitless_starts >= _MOST_FRUITLESS_STARTS:
                problem = f"The shipper process keeps dying (exit code {exit_code})."
                shipment.receive(messages.Failing(shipment.id, log.pointing_here(problem), True))


def _anonymous_file() -> IO[bytes]:
    """A file for the shipper's standard error, which unlike a pipe outlives this process."""
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError:  # A read-only container may have no folder for it.
        return open(os.devnull, "w+b", buffering=0)


@atexit.register
def _end_shippers() -> None:
    with _changed:
        while _processes:
            _, process = _processes.popitem()
            followed = (each for each in process.shipments.values() if each.task == "follow")
            if any(shipment.folder.is_training() for shipment in followed):
                process.let_go()  # A block was never left: the shipper closes that run.
            else:
                process.kill()


def _forget_shippers() -> None:
    """In a forked child: a DataLoader worker must not keep its parent's shipper alive."""
    global _changed
    _changed = threading.Condition()
    while _processes:
        _, process = _processes.popitem()
        process.let_go()


if hasattr(os, "register_at_fork"):
    # A fork waits for a shipper that is being started, whose pipes it could not close yet.
    os.register_at_fork(
        before=lambda: _changed.acquire(),
        after_in_parent=lambda: _changed.release(),
        after_in_child=_forget_shippers,
    )
