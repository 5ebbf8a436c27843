"""The files that go with a run's ending.

They are those that the journal has announced. But a kill or a power cut can come between a file
and its record, and format 1 has no such records, so a whole file on disk counts as well.
"""

from trackstop.checkpoints.files import list_checkpoints
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.journal.checksum import file_record, names_in
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.journal.records import FileReady


def weights(folder: RunFolder, history: History, best: Best) -> FileReady:
    """The weights of the check `best`.

    Raises:
        TrackstopError: The folder lacks them.
    """

    def is_that_check(other: Best | None) -> bool:
        return other is not None and (other.index, other.value) == (best.index, best.value)

    for file in reversed(history.files.values()):
        if is_that_check(file.best) and _is_there(folder, file):
            return file
    for checkpoint in list_checkpoints(folder.path):
        if checkpoint.kind == "best" and checkpoint.files() and is_that_check(checkpoint.best()):
            return checkpoint.announcement()
    raise _lacks(folder, "best weights")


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


def _is_there(folder: RunFolder, file: FileReady) -> bool:
    return bool(file.names) and all(
        (folder.path / file.path / name).exists() for name in file.names
    )


def _lacks(folder: RunFolder, what: str) -> TrackstopError:
    return TrackstopError(
        f"{folder.path} lacks the run's {what}. If it is a copy, copy the whole folder again."
    )
