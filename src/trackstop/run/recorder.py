"""Rank 0's record of a run: its folder, its journal and the shipment that delivers it."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from trackstop.checkpoints import files as saves
from trackstop.errors import TrackstopError
from trackstop.events import Checked, Result
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.journal.points import Points
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Writer
from trackstop.run.params import differences, is_limit
from trackstop.run.store_options import Destination
from trackstop.shipper.client import Shipment, wait, withdraw
from trackstop.shipper.sync import send_leftovers, sync_command
from trackstop.store.uris import redact

_log = logging.getLogger("trackstop")

# A shipper takes the trainer's lock for a moment to see whether the trainer is alive.
_LOCK_SECONDS = 2
_ADDRESS = ("tracking_uri", "experiment_id", "run_id", "adopted")


class Logbook:
    """Opens a new run, or the one that a resume key or a `bookmark` names.

    Attributes:
        finished: Whether the key's run had already finished, so that nothing is recorded.
        points: The buffer of `log`; None if nothing is recorded.
    """

    def __init__(
        self, to: Destination, training: Mapping[str, Any], bookmark: Mapping[str, Any] | None
    ) -> None:
        self._to, self._uri = to, to.uri()
        start = {**to.start_record(self._uri), **training}
        self.folder = RunFolder(to.folder(start, bookmark["folder"] if bookmark else None))
        try:
            self.folder.create()
            lock = self.folder.lock("trainer", _LOCK_SECONDS)
        except OSError as error:
            raise TrackstopError(
                f"The run's files cannot be written to {self.folder.path} ({error.strerror}). "
                "Pass directory= with a folder that has room and can be written to."
            ) from None
        if lock is None:
            raise TrackstopError(
                f"Another process or block is training this run (resume={to.resume!r}, in "
                f"{self.folder.path}). Wait for it, end it, or give this one another resume key."
            )
        self._lock = lock
        self._shipments: list[Shipment] = []
        self._writer: Writer | None = None
        self.points: Points | None = None
        try:
            withdraw(self.folder)
            self._history = self._recall(bookmark)
            self.finished = bool(self._history.start) and not (self._history.resumable or bookmark)
            self._begin(start, bookmark)
        except BaseException:
            self.close()
            raise

    def ship(self) -> None:
        """Start delivering this run, and whatever earlier ones left for the same store."""
        if not self._to.offline:
            if not self.finished:
                self._ship_own()
            self._shipments += send_leftovers(self.folder.path.parent, self._uri, self._to.timeout)

    @property
    def ending(self) -> dict[str, Any] | None:
        """The end record, once there is one."""
        return self._history.end

    def bookmark(self) -> dict[str, Any]:
        """What finds this run again, also on a machine that lacks its folder."""
        receipt = Receipt.load(self.folder.receipt)
        address = {field: getattr(receipt, field) for field in _ADDRESS}
        return {"folder": self.folder.path.name, "token": self._history.start["token"], **address}

    def new_siblings(self) -> dict[str, list[float]]:
        """The curves of comparable runs that have arrived since the last call."""
        return self._shipments[0].take_siblings() if self._shipments else {}

    def epochs(self, limit: int) -> None:
        """Record the epoch limit, and any change of it."""
        if limit != self._history.epochs:
            self._append("epochs", limit=limit, before=self._history.epochs)

    def check(self, checked: Checked, is_best: bool, regularization: Mapping[str, float]) -> None:
        """Record a check, unless a resume has only repeated it."""
        if self.points:
            self.points.flush()
        if self._history.checks.get(str(checked.index)) != repr(checked.value):
            self._append("check", **vars(checked), is_best=is_best, regularization=regularization)

    def summary(self, metrics: Mapping[str, float]) -> None:
        """Record final figures, unless a resume has only repeated them."""
        known = self._history.summary
        if new := {key: value for key, value in metrics.items() if known.get(key) != value}:
            self._append("summary", metrics=new)

    def last_points(self) -> None:
        """Write the last points of `log`, and have them sent while the model is packaged."""
        points, self.points = self.points, None
        if points:
            points.close()
            for shipment in self._shipments[:1]:
                shipment.hurry()

    def end(self, reason: str, message: str, **more: Any) -> None:
        """Record the ending."""
        self.last_points()
        if self._history.end is None:
            self._append("end", **self.folder.ending(reason, message, **more))
        if self._writer and (error := self._writer.error):
            raise TrackstopError(
                f"The run's last records could not be written to {self.folder.journal} "
                f"({error.strerror}), so MLflow will show it as killed. Free some space, or "
                "pass directory= with a folder on another disk."
            )
        # Only now, because delivery deletes the weights that the block reads.
        if self.finished and not self._to.offline and self.folder.is_pending():
            self._ship_own()
        for shipment in self._shipments:
            shipment.hurry()

    def await_delivery(self, since: float) -> None:
        """Wait for as long as delivery progresses."""
        # Time that this process spent packaging is no silence of the server's.
        stalled = any(own.told == "stalled" for own in self._shipments[:1])
        wait(self._shipments, since if stalled else time.monotonic())

    def result(self) -> Result:
        """The outcome as it stands, with a warning if MLflow does not have all of it."""
        # In this order, because the shipper may finish at any moment.
        pending, receipt = self.folder.is_pending(), Receipt.load(self.folder.receipt)
        end, delivered = self.ending, (receipt.history or {}).get("end") or {}
        assert end is not None
        best = end["best"] or {"value": None, "epoch": None, "metrics": {}}
        synced = not pending and delivered.get("token") == end["token"]
        outcome = receipt.outcome if synced else {"note": end.get("note")}
        if not synced and (save := saves.newest(self.folder.path, "best")):
            outcome["checkpoint"] = next(map(str, save.files()), None)
        if not (synced or self._to.offline or (self._writer and self._writer.error)):
            problem = self._shipments[0].problem if self._shipments else None
            _log.warning(
                "trackstop: MLflow does not have all of this run yet. %s Nothing is lost; to "
                "finish the job, run: %s",
                problem or "Delivery was not making progress, or was interrupted.",
                sync_command(self.folder.path.parent),
            )
        version = outcome.get("version")
        return Result(
            reason=end["reason"],
            message=end["message"],
            best_value=best["value"],
            best_epoch=best["epoch"],
            best_metrics=best["metrics"],
            run_id=receipt.run_id,
            model_uri=f"models:/{end['model']['name']}/{version}" if version else None,
            synced=synced,
            tracking_uri=receipt.tracking_uri or self._history.start["tracking_uri"],
            **outcome,
        )

    def close(self) -> None:
        """Let go of the run."""
        self.last_points()
        if self._writer:
            self._writer.close()
        elif not self.folder.journal.exists():
            self.folder.clear()  # Of weights that were fetched.
        self._lock.release()

    def _ship_own(self) -> None:
        own = Shipment(self.folder, self._uri, self._to.timeout, "follow")
        self._shipments.insert(0, own.send())

    def _recall(self, bookmark: Mapping[str, Any] | None) -> History:
        """What is known of this run, with its best weights brought back if they were delivered."""
        if self.folder.journal.exists():
            Writer(self.folder.journal).close()  # Closes a torn last line before it is read.
        history = self.folder.history()
        if history.start and not history.resumable:
            # A shipper that still works on it is about to clear the folder.
            if lock := self.folder.lock("shipper", self._to.timeout + _LOCK_SECONDS):
                if self.folder.journal.exists() and self.folder.delivered_history():
                    self.folder.clear()
                lock.release()
            history = self.folder.history()
            if history.end and history.end["best"] and not self.folder.journal.exists():
                self._fetch()
        elif bookmark and not history.start:
            address = {field: bookmark[field] for field in _ADDRESS}
            Receipt(**address, attempts={"run": 1}).save(self.folder.receipt)
            try:
                self._fetch()
            except TrackstopError as error:
                _log.warning("trackstop: %s The best is chosen from the checks to come.", error)
        return history

    def _fetch(self) -> None:
        receipt = Receipt.load(self.folder.receipt)
        uri = (
            self._uri if receipt.tracking_uri in (None, redact(self._uri)) else receipt.tracking_uri
        )
        shipment = Shipment(self.folder, uri, max(self._to.timeout, 15), "fetch", quiet=True)
        if receipt.run_id and not self._to.offline:
            wait([shipment.send()], time.monotonic())
            withdraw(self.folder)
        if saves.newest(self.folder.path, "best") is None:
            raise TrackstopError(
                f"The best weights of this run ({receipt.run_id}) could not be fetched from "
                f"{redact(uri)}. {shipment.problem or ''} Try again when they can be; to train "
                "afresh, use another resume key."
            )

    def _begin(self, start: dict[str, Any], bookmark: Mapping[str, Any] | None) -> None:
        history = self._history
        changed = self._accepted_changes(start, bool(bookmark)) if history.start else {}
        if self.finished:
            return
        resumed = bool(history.start or bookmark)
        fresh = not self.folder.start()
        if fresh and history.start:  # Its first journal has been delivered and deleted.
            receipt = Receipt.load(self.folder.receipt)
            receipt.offset, receipt.history, start = 0, None, history.start
            receipt.save(self.folder.receipt)
        elif bookmark:
            start["token"] = bookmark["token"]
        self._writer = Writer(self.folder.journal)
        if fresh:
            self._append("start", **{key: value for key, value in start.items() if key != "kind"})
        if resumed:
            self._append("resume", changed=changed, resumes=history.resumes + 1)
        self.points = Points(self._writer, history.points)

    def _accepted_changes(self, start: Mapping[str, Any], restored: bool) -> dict[str, Any]:
        before = {**self._history.params, "dataset=": str(self._history.start["dataset"])}
        changed = differences(before, {**start["params"], "dataset=": str(start["dataset"])})
        if restored:  # The optimizer comes out of a checkpoint, with its rates as they had become.
            changed = {key: pair for key, pair in changed.items() if "optimizer." not in key}
        if refused := [f"  {k}: {a} -> {b}" for k, (a, b) in changed.items() if not is_limit(k)]:
            raise TrackstopError(
                "This run cannot be resumed, because its settings have changed:\n"
                + "\n".join(line[:200] for line in refused)
                + "\nPut them back, or start a new run under another resume key. Only stop rules, "
                "patience and epoch limits may change."
            )
        return changed

    def _append(self, kind: str, **fields: Any) -> None:
        if self._writer:
            self._history.add(self._writer.append(kind, **fields))
