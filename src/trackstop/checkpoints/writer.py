"""Writing snapshots of weights and of the resume state in the background."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trackstop.checkpoints import gpu, statefile
from trackstop.checkpoints.files import Checkpoint, Details, Kind
from trackstop.checkpoints.frozen import FrozenPart, FrozenWeights
from trackstop.checkpoints.snapshot import Snapshot
from trackstop.errors import TrackstopError
from trackstop.system.priority import give_way

_log = logging.getLogger("trackstop")

_NICENESS = 10  # A tenth of a core when none is idle.


@dataclass(eq=False)
class Write:
    """One file to write.

    Attributes:
        parts: How many files the checkpoint has, of which this rank writes one.
        frozen: The model's weights that are not in the snapshot.
        snapshot: The rest; None once it has been written without a copy.
        best: The latest best before it. A state is written only if that has been.
    """

    checkpoint: Checkpoint
    about: Mapping[str, object] = field(default_factory=dict)
    parts: int = 1
    details: Details | None = None
    frozen: FrozenPart = field(default_factory=FrozenPart)
    snapshot: Snapshot | None = field(default=None, init=False)
    best: "Write | None" = field(default=None, init=False)
    done: bool = field(default=False, init=False)


class CheckpointWriter:
    """Keeps the latest best in memory, and writes this rank's files from a thread.

    A snapshot that still waits when a newer one of its kind arrives is skipped, so the loop never
    waits for the disk. For the kinds that are `never_skipped`, it waits if the disk is two
    checkpoints behind. It also waits if there is no memory for another snapshot.

    Attributes:
        best: The latest best, if one has been taken in this process.
        error: Why that is not on disk, if it is not.
    """

    def __init__(
        self,
        after_write: Callable[[], None],
        frozen: FrozenWeights,
        *,
        part: int = 0,
        never_skipped: Collection[Kind] = (),
    ) -> None:
        self.best: Write | None = None
        self.error: Exception | None = None
        self._after_write, self._frozen = after_write, frozen
        self._part, self._never_skipped = part, never_skipped
        self._snapshots: defaultdict[Kind, list[Snapshot]] = defaultdict(list)
        self._waiting: list[Write] = []
        self._writing: list[Write] = []
        self._changed = threading.Condition()
        self._closed = self._warned = False
        self._thread = threading.Thread(target=self._work, name="trackstop-writer", daemon=True)
        self._thread.start()

    def reserve(self, weights: Mapping[str, Any]) -> None:
        """Get the first best's buffers ready in the background, unless that best comes sooner."""
        snapshot, snapshots = Snapshot(), self._snapshots["best"]

        def is_wanted() -> bool:
            return not snapshots and not self._closed

        def reserve() -> None:
            give_way(_NICENESS)
            # Lazy weights have no size yet. What is really wrong, `submit` reports.
            with suppress(RuntimeError, ValueError, MemoryError):
                snapshot.reserve(weights, is_wanted)
                with self._changed:
                    if is_wanted():
                        snapshots.append(snapshot)

        threading.Thread(target=reserve, name="trackstop-reserve").start()

    def submit(self, write: Write, state: object) -> None:
        """Copy `state` now, and write it soon.

        Raises:
            TrackstopError: There is room for best weights neither in memory nor on disk.
        """
        kind = write.checkpoint.kind
        self._drop_superseded(kind)
        if (snapshot := self._copy(kind, state)) is None:
            self.flush()
            snapshot = self._copy(kind, state)
        write.snapshot = snapshot or Snapshot.without_copy(state)
        with self._changed:
            if kind == "best":
                self.best = write
            self._queue_best()
            if kind != "best":
                write.best = self.best
                self._waiting.append(write)
            self._changed.notify_all()
        if snapshot is None:
            self._await_live(write)

    def flush(self) -> None:
        """Wait until everything has been written, or has failed to be."""
        with self._changed:
            self._queue_best()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting and not self._writing)

    def write_best_again(self) -> None:
        """Its file has been deleted."""
        with self._changed:
            if self.best:
                self.best.done = False
                self._queue_best()
                self._changed.notify_all()

    def close(self) -> None:
        """End the thread, and free the buffers."""
        with self._changed:
            self._closed, self.best = True, None
            self._snapshots.clear()
            self._changed.notify_all()
            abandoned = bool(self._writing)  # By a further Ctrl-C.
        if not abandoned:  # Freeing tensors while the interpreter exits would abort the process.
            self._thread.join()
            gpu.release_pinned()

    def _drop_superseded(self, kind: Kind) -> None:
        """Drop the waiting writes that a new one of `kind` makes needless."""
        with self._changed:
            if kind in self._never_skipped:
                self._changed.wait_for(lambda: not self._waiting_of(kind))
            if kind == "best":
                self.best = None
            states = [] if kind == "state" else self._waiting_of("state")
            needed = [*states, *(state.best for state in states), self.best]
            self._waiting = [
                write
                for write in self._waiting
                if write in needed or write.checkpoint.kind in self._never_skipped
            ]

    def _copy(self, kind: Kind, state: object) -> Snapshot | None:
        """Copy `state` into buffers that no write needs; None if there is no room for them."""
        with self._changed:
            # One that is done is only being announced, which reads its file.
            busy = [each.snapshot for each in self._waiting + self._writing if not each.done]
            snapshots = self._snapshots
            snapshot = next((each for each in snapshots[kind] if each not in busy), None)
            if snapshot is None:
                snapshots[kind].append(snapshot := Snapshot())
        try:
            snapshot.take(state)
        except MemoryError:
            with self._changed:
                snapshots[kind].remove(snapshot)
            return None
        return snapshot

    def _await_live(self, write: Write) -> None:
        """Training must not go on while its own tensors are being written."""
        try:
            self.flush()
        finally:
            write.snapshot = None
        if write is self.best and not write.done:
            raise TrackstopError(
                "The best weights cannot be kept: there is no memory for a copy, and they could "
                f"not be written ({self.error}). Free some of either, or pass directory= with a "
                "folder on another disk."
            )

    def _waiting_of(self, kind: Kind) -> list[Write]:
        return [write for write in self._waiting if write.checkpoint.kind == kind]

    def _queue_best(self) -> None:
        """Queue the latest best if it is new, or if writing it has failed."""
        best = self.best
        if best and best.snapshot and not best.done and best not in self._waiting + self._writing:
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
                if write.checkpoint.kind != "state" or write.best is None or write.best.done:
                    self._write(write)

    def _write(self, write: Write) -> None:
        file, failure = write.checkpoint.file(self._part, write.parts), None
        try:
            self._frozen.confirm(write.frozen)
            self._frozen.rewrite_missing(write.frozen)
            tree, tensors = _content(write)
            statefile.write(file, tree, tensors, write.about, write.details, write.frozen.links)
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


def _content(write: Write) -> tuple[object, statefile.Tensors]:
    """The snapshot's tree and tensors, with any frozen weights that turned out to have changed."""
    if (snapshot := write.snapshot) is None:
        raise TrackstopError("The wait for it was interrupted")
    if not write.frozen.changed:
        return snapshot.tree, snapshot.tensors()
    state = snapshot.state()
    weights = state["model"] if write.checkpoint.kind == "state" else state
    weights.update(write.frozen.changed)
    tensors: statefile.Tensors = {}
    return statefile.pack(state, tensors), tensors
