"""Writing snapshots of the best weights and of the resume state in the background."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trackstop.checkpoints import files as saves
from trackstop.checkpoints import statefile
from trackstop.checkpoints.files import Kind, Save
from trackstop.checkpoints.snapshot import Snapshot
from trackstop.system.priority import give_way

_log = logging.getLogger("trackstop")

_NICENESS = 10  # A tenth of a core when none is idle.


@dataclass(eq=False)
class _Job:
    save: Save
    snapshot: Snapshot
    about: Mapping[str, Any]
    parts: int
    best: "_Job | None" = None  # The weights that a state belongs with.
    written: bool = False


class Keeper:
    """Keeps the latest best in memory, and the latest of each kind whole on disk.

    A snapshot that still waits when a newer one arrives is skipped, so the loop never waits for
    the disk. With `lockstep`, where a save is whole only if every rank writes its part, none is
    skipped, and the loop waits if the disk is two saves behind.

    Attributes:
        error: Why the latest best is not on disk, if it is not.
    """

    def __init__(self, folder: Path, *, serial: int, part: int = 0, lockstep: bool = False) -> None:
        self.error: Exception | None = None
        self._folder, self._serial, self._part, self._lockstep = folder, serial, part, lockstep
        self._pools: dict[Kind, list[Snapshot]] = {"best": [], "state": []}
        self._best: _Job | None = None
        self._waiting: list[_Job] = []
        self._writing: list[_Job] = []
        self._changed = threading.Condition()
        self._closed = self._warned = False
        self._thread = threading.Thread(target=self._work, name="trackstop-keeper", daemon=True)
        self._thread.start()

    @property
    def best(self) -> Snapshot | None:
        """The latest best, if one has been taken in this process."""
        return self._best.snapshot if self._best else None

    def prepare(self, weights: Any) -> None:
        """Get the first best's buffers ready in the background, unless that best comes sooner."""

        def reserve() -> None:
            give_way(_NICENESS)
            with suppress(Exception):  # Such as lazy weights; `keep` reports what is really wrong.
                snapshot.reserve(weights, lambda: not (pool or self._closed))
                with self._changed:
                    pool.extend([] if pool else [snapshot])

        snapshot, pool = Snapshot(), self._pools["best"]
        threading.Thread(target=reserve, name="trackstop-reserve").start()

    def keep(self, kind: Kind, state: Any, about: Mapping[str, Any], parts: int = 1) -> None:
        """Copy `state` now, and write it soon as this rank's one of `parts` files."""
        with self._changed:
            if self._lockstep:
                self._changed.wait_for(lambda: all(j.save.kind != kind for j in self._waiting))
            self._skip_superseded(kind)
            busy = [job.snapshot for job in self._waiting + self._writing]
            pool = self._pools[kind]
            if (snapshot := next((s for s in pool if s not in busy), None)) is None:
                pool.append(snapshot := Snapshot())
            if kind == "best":
                self._best = None
        snapshot.take(state)
        self.skip()
        job = _Job(Save.at(self._folder, kind, self._serial), snapshot, about, parts, self._best)
        with self._changed:
            if kind == "best":
                self._best = job
            self._retry_best()
            if kind == "state":
                self._waiting.append(job)
            self._changed.notify_all()

    def skip(self) -> None:
        """Count a save to which this rank adds no file."""
        self._serial += 1

    def flush(self) -> None:
        """Wait until everything has been written, or has failed to be."""
        with self._changed:
            self._retry_best()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting and not self._writing)

    def close(self) -> None:
        """End the thread, and free the buffers."""
        with self._changed:
            self._closed, self._pools, self._best = True, {}, None
            self._changed.notify_all()
            abandoned = bool(self._writing)  # By a further Ctrl-C.
        if not abandoned:  # Freeing tensors while the interpreter exits would abort the process.
            self._thread.join()

    def _skip_superseded(self, arriving: Kind) -> None:
        states = [j for j in self._waiting if j.save.kind == "state" and arriving != "state"]
        needed = [*states, *(job.best for job in states), *[self._best] * (arriving != "best")]
        self._waiting = [job for job in self._waiting if job in needed]

    def _retry_best(self) -> None:
        best = self._best
        if best and not best.written and best not in self._waiting + self._writing:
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
            for job in self._writing:
                if job.best is None or job.best.written:
                    self._write(job)

    def _write(self, job: _Job) -> None:
        file, failure = job.save.file(self._part, job.parts), None
        try:
            statefile.write(file, job.snapshot.tree, job.snapshot.tensors(), job.about)
            job.written = True
            saves.discard_superseded(self._folder)
        except Exception as error:
            failure = error.with_traceback(None)
            if job.parts == 1 and not job.written:
                job.save.remove()
            if not self._warned:
                self._warned = True
                _log.warning(
                    "trackstop: cannot write %s (%s). The last good file stays, the best weights "
                    "are in memory and training goes on. Free some space: it is tried again.",
                    file,
                    error,
                )
        if job.save.kind == "best":
            self.error = None if job.written else failure
