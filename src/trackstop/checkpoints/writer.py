"""Writing snapshots of the best weights and of the resume state in the background."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trackstop.checkpoints import statefile
from trackstop.checkpoints.files import Checkpoint, Details, Kind
from trackstop.checkpoints.snapshot import Snapshot
from trackstop.errors import TrackstopError
from trackstop.system.priority import give_way

_log = logging.getLogger("trackstop")

_NICENESS = 10  # A tenth of a core when none is idle.


@dataclass(eq=False)
class _Write:
    """One file to write. A state is written only if `best`, which it belongs with, has been."""

    checkpoint: Checkpoint
    snapshot: Snapshot
    about: Mapping[str, object]
    parts: int
    best: "_Write | None"
    details: Details | None
    done: bool = False


class CheckpointWriter:
    """Keeps the latest best in memory, and writes this rank's files from a thread.

    A snapshot that still waits when a newer one arrives is skipped, so the loop never waits for
    the disk. With `lockstep`, where a checkpoint is whole only if every rank writes its part, none
    is skipped, and the loop waits if the disk is two checkpoints behind.

    Attributes:
        error: Why the latest best is not on disk, if it is not.
    """

    def __init__(
        self, after_write: Callable[[], None], *, part: int = 0, lockstep: bool = False
    ) -> None:
        self.error: Exception | None = None
        self._after_write, self._part, self._lockstep = after_write, part, lockstep
        self._snapshots: dict[Kind, list[Snapshot]] = {"best": [], "state": []}
        self._best: _Write | None = None
        self._waiting: list[_Write] = []
        self._writing: list[_Write] = []
        self._changed = threading.Condition()
        self._closed = self._warned = False
        self._thread = threading.Thread(target=self._work, name="trackstop-writer", daemon=True)
        self._thread.start()

    @property
    def best(self) -> Snapshot | None:
        """The latest best, if one has been taken in this process."""
        return self._best.snapshot if self._best else None

    def reserve(self, weights: Mapping[str, Any]) -> None:
        """Get the first best's buffers ready in the background, unless that best comes sooner."""
        snapshot, snapshots = Snapshot(), self._snapshots["best"]

        def is_wanted() -> bool:
            return not snapshots and not self._closed

        def reserve() -> None:
            give_way(_NICENESS)
            # Lazy weights have no size yet. What is really wrong, `submit` reports.
            with suppress(RuntimeError, ValueError, TrackstopError):
                snapshot.reserve(weights, is_wanted)
                with self._changed:
                    if is_wanted():
                        snapshots.append(snapshot)

        threading.Thread(target=reserve, name="trackstop-reserve").start()

    def submit(
        self,
        checkpoint: Checkpoint,
        state: object,
        about: Mapping[str, object],
        parts: int = 1,
        details: Details | None = None,
    ) -> None:
        """Copy `state` now, and write it soon as this rank's one of `parts` files."""
        snapshot = self._make_room(checkpoint.kind)
        snapshot.take(state)
        write = _Write(checkpoint, snapshot, about, parts, self._best, details)
        with self._changed:
            if checkpoint.kind == "best":
                self._best = write
            self._queue_best()
            if checkpoint.kind == "state":
                self._waiting.append(write)
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until everything has been written, or has failed to be."""
        with self._changed:
            self._queue_best()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting and not self._writing)

    def close(self) -> None:
        """End the thread, and free the buffers."""
        with self._changed:
            self._closed, self._snapshots, self._best = True, {}, None
            self._changed.notify_all()
            abandoned = bool(self._writing)  # By a further Ctrl-C.
        if not abandoned:  # Freeing tensors while the interpreter exits would abort the process.
            self._thread.join()

    def _make_room(self, kind: Kind) -> Snapshot:
        """Drop the waiting writes that a new one of `kind` supersedes, and return free buffers."""
        with self._changed:
            if self._lockstep:
                self._changed.wait_for(lambda: not self._waiting_of(kind))
            if kind == "best":
                self._best = None
            states = self._waiting_of("state") if kind == "best" else []
            needed = [*states, *(state.best for state in states), self._best]
            self._waiting = [write for write in self._waiting if write in needed]
            busy = [write.snapshot for write in self._waiting + self._writing]
            for snapshot in self._snapshots[kind]:
                if snapshot not in busy:
                    return snapshot
            self._snapshots[kind].append(snapshot := Snapshot())
            return snapshot

    def _waiting_of(self, kind: Kind) -> list[_Write]:
        return [write for write in self._waiting if write.checkpoint.kind == kind]

    def _queue_best(self) -> None:
        """Queue the latest best if it is new, or if writing it has failed."""
        best = self._best
        if best and not best.done and best not in self._waiting + self._writing:
            self._waiting.append(best)

    def _work(self) -> None:
        give_way(_NICENESS)
        while True:
            with self._changed:
                self._writing = []
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                self._writing, self._waiting = self._waiting, []
                self._changed.notify_all()
            for write in self._writing:
                if write.best is None or write.best.done:
                    self._write(write)

    def _write(self, write: _Write) -> None:
        file, failure = write.checkpoint.file(self._part, write.parts), None
        try:
            statefile.write(
                file, write.snapshot.tree, write.snapshot.tensors(), write.about, write.details
            )
            write.done = True
            self._after_write()
        except Exception as error:  # Whatever it is, this thread must live for `flush` to return.
            failure = error.with_traceback(None)
            if write.parts == 1 and not write.done:
                write.checkpoint.remove()
            self._warn_once(file, error)
        if write.checkpoint.kind == "best":
            self.error = None if write.done else failure

    def _warn_once(self, file: object, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "trackstop: cannot write %s (%s). The last good file stays, the best weights "
                "are in memory and training goes on. Free some space: it is tried again.",
                file,
                error,
            )
