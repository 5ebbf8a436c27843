"""The files that go with a run's ending.

They are those that the journal has announced. But a kill or a power cut can come between a file
and its record, and format 1 has no such records, so a whole file on disk counts as well.
"""

from trackstop.checkpoints.files import (
    Checkpoint,
    frozen_announcement,
    frozen_file,
    newest,
    ranked,
    whole_checkpoints,
)
from trackstop.checkpoints.which import place_of
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.journal.checksum import file_record, names_in
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.journal.records import FileReady
from trackstop.store import names


def weights(folder: RunFolder, history: History, best: Best | None) -> dict[str, FileReady]:
    """The weights that are kept, by their places among the artifacts. Frozen ones come first.

    Raises:
        TrackstopError: The folder lacks those of the check `best`.
    """
    whole, kept = whole_checkpoints(folder.path), {}
    if best:
        own = _of_check(whole, best)
        if own is None:
            raise _lacks(folder, "best weights")
        others = [each for each in ranked(whole) if each.best().index != best.index]
        kept = {place_of(rank): each for rank, each in enumerate([own, *others], 1)}
    if last := newest(folder.path, "last"):
        kept[place_of("last")] = last
    frozen = sorted({name for each in kept.values() for name in each.frozen_names()})
    return {f"{names.CHECKPOINTS}/{name}": _frozen(folder, history, name) for name in frozen} | {
        place: history.files.get(each.path.name) or each.announcement()
        for place, each in kept.items()
    }


def package(folder: RunFolder, history: History) -> FileReady:
    """The packaged model.

    Raises:
        TrackstopError: The folder lacks it.
    """
    file = history.files.get(folder.package.name)
    if file is None:
        file = file_record("model", folder.package, names_in(folder.package))
    if not _is_there(folder, file):
        raise _lacks(folder, "model")
    return file


def _of_check(whole: list[Checkpoint], check: Best) -> Checkpoint | None:
    for each in whole:
        if each.kind == "best":
            stored = each.best()
            if (stored.index, stored.value) == (check.index, check.value):
                return each
    return None


def _frozen(folder: RunFolder, history: History, name: str) -> FileReady:
    if not frozen_file(folder.path, name).exists():
        raise _lacks(folder, "frozen weights")
    return history.files.get(name) or frozen_announcement(folder.path, name)


def _is_there(folder: RunFolder, file: FileReady) -> bool:
    return bool(file.names) and all(
        (folder.path / file.path / name).exists() for name in file.names
    )


def _lacks(folder: RunFolder, what: str) -> TrackstopError:
    return TrackstopError(
        f"{folder.path} lacks the run's {what}. If it is a copy, copy the whole folder again."
    )
