"""The files that go with a run's ending.

They are those that the journal has announced. But a kill or a power cut can come between a file
and its record, and format 1 has no such records, so a whole file on disk counts as well.
"""

from typing import Literal

from trackstop.checkpoints.files import newest
from trackstop.errors import TrackstopError
from trackstop.journal.checksum import checksum, files_in
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.journal.records import FileReady


def find(folder: RunFolder, history: History, role: Literal["best", "model"]) -> FileReady:
    """The best weights or the package that the end record speaks of.

    Raises:
        TrackstopError: The folder lacks it.
    """
    file = history.newest_file(role)
    if file is None and role == "best":
        file = newest_weights(folder, history)
    elif file is None and folder.package.is_dir():
        file = FileReady("model", folder.package.name, checksum(folder.package))
    if file is None or not any(each.exists() for each in files_in(folder.path / file.path)):
        raise TrackstopError(
            f"{folder.path} lacks the run's {'best weights' if role == 'best' else 'model'}. "
            "If it is a copy, copy the whole folder again."
        )
    return file


def newest_weights(folder: RunFolder, history: History) -> FileReady | None:
    """The newest best weights that are whole on disk, announced or not."""
    checkpoint = newest(folder.path, "best")
    if checkpoint is None:
        return None
    return history.files.get(checkpoint.path.name) or checkpoint.announcement()
