"""Which checkpoints are kept, and telling the journal what there is."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, get_args

from trackstop.checkpoints.files import (
    Checkpoint,
    Kind,
    frozen_announcement,
    list_checkpoints,
    ranked,
)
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
    the best weights: as they stand now, and as they stood at each state that is kept.
    """

    def is_replaced(old: Checkpoint) -> bool:
        if old.kind in ("best", "top"):
            return old in whole or any(new.serial > old.serial for new in whole)
        return any(new.kind == old.kind and new.serial > old.serial for new in whole)

    states = [each for each in found if each.kind == "state" and not is_replaced(each)]
    needed = [each for moment in (None, *states) for each in ranked(whole, moment)]
    return [each for each in found if is_replaced(each) and each not in needed]


class Retention:
    """Announces and deletes a run's checkpoints. Rank 0 does that for the files of all ranks."""

    def __init__(self, folder: Path, journal: FileJournal) -> None:
        self._folder, self._journal = folder, journal
        self._lock = threading.Lock()
        self._is_closed = False

    def update(self) -> None:
        """Announce the checkpoints that have become whole, and delete those that they supersede.

        It goes by what is on disk, so it also finds what a killed process had not yet announced.
        """
        found = list_checkpoints(self._folder)
        whole = [each for each in found if each.files()]
        unneeded = superseded(found, whole)
        kept = {each.path.name: each for each in reversed(whole) if each not in unneeded}
        announced = dict(self._journal.files)
        new = [each for name, each in kept.items() if name not in announced]
        frozen = {name for each in new for name in each.frozen_names()} - announced.keys()
        records: list[FileReady | FileRemoved] = []
        records += [frozen_announcement(self._folder, name) for name in sorted(frozen)]
        records += [each.announcement() for each in new]
        records += [
            FileRemoved(name)
            for name, file in announced.items()
            if file.role in get_args(Kind) and name not in kept
        ]
        with self._lock:
            if not self._is_closed:
                for record in records:
                    self._journal.append(record)
                for checkpoint in unneeded:
                    checkpoint.remove()

    def discard(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Delete checkpoints although nothing has superseded them."""
        for checkpoint in checkpoints:
            checkpoint.remove()
        self.update()

    def close(self) -> None:
        """Change nothing from now on: the run's ending refers to the files as they are."""
        with self._lock:
            self._is_closed = True
