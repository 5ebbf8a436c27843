"""Which checkpoints are kept, and telling the journal what there is."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from trackstop.checkpoints.files import Checkpoint, list_checkpoints
from trackstop.journal.records import FileReady, FileRemoved


class FileJournal(Protocol):
    """As much of a run's journal as concerns its files."""

    @property
    def files(self) -> Mapping[str, FileReady]:
        """What has been announced and not removed, by path."""

    def append(self, record: FileReady | FileRemoved, /) -> None:
        """Write a record."""


def superseded(found: Sequence[Checkpoint], whole: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that nothing needs any longer, given all and the whole ones, newest first.

    Kept are the newest whole one of each kind, whatever is newer and so still being written, and
    the best weights that belong with each state that is kept.
    """

    def is_replaced(old: Checkpoint) -> bool:
        return any(new.kind == old.kind and new.serial > old.serial for new in whole)

    def best_of(state: Checkpoint) -> Checkpoint | None:
        bests = (each for each in whole if each.kind == "best" and each.serial < state.serial)
        return next(bests, None)

    needed = [best_of(each) for each in found if each.kind == "state" and not is_replaced(each)]
    return [each for each in found if is_replaced(each) and each not in needed]


class Retention:
    """Announces and deletes a run's checkpoints. Rank 0 does that for the files of all ranks."""

    def __init__(self, folder: Path, journal: FileJournal) -> None:
        self._folder, self._journal = folder, journal
        self._lock = threading.Lock()
        self._frozen = False

    def update(self) -> None:
        """Announce the checkpoints that have become whole, and delete those that they supersede.

        It goes by what is on disk, so it also finds what a killed process had not yet announced.
        """
        found = list_checkpoints(self._folder)
        whole = [each for each in found if each.files()]
        unneeded = superseded(found, whole)
        kept = {each.path.name: each for each in reversed(whole) if each not in unneeded}
        announced = dict(self._journal.files)
        records: list[FileReady | FileRemoved] = [
            each.announcement() for name, each in kept.items() if name not in announced
        ]
        records += [
            FileRemoved(name)
            for name, file in announced.items()
            if file.role in ("best", "state") and name not in kept
        ]
        with self._lock:
            if not self._frozen:
                for record in records:
                    self._journal.append(record)
                for checkpoint in unneeded:
                    checkpoint.remove()

    def discard(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Delete checkpoints although nothing has superseded them."""
        for checkpoint in checkpoints:
            checkpoint.remove()
        self.update()

    def freeze(self) -> None:
        """Change nothing from now on: the run's ending refers to the files as they are."""
        with self._lock:
            self._frozen = True
