"""The local copies of artifacts: writing and announcing them, and deleting the uploaded."""

import errno
import logging
import os
import posixpath
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from trackstop.journal import records
from trackstop.journal.checksum import checksum
from trackstop.journal.folder import RunFolder
from trackstop.journal.receipt import Receipt
from trackstop.run.recorder import Recorder

_log = logging.getLogger("trackstop")

# Below this, copies stay until the run is over, so that `sync` can send it to another store whole.
_BYTES_BEFORE_CLEARING = 100 << 20

Writers = Mapping[str, Callable[[Path], object]]
"""For each file's path among the artifacts, what writes its content to a local file."""


class Staging:
    """Puts the files of each call into a folder of their own, whose name is a rising number."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._bytes_since_clearing = 0

    def stage(self, recorder: Recorder, files: Writers, rows: range | None = None) -> bool:
        """Write the files and announce them. Return False if the disk has no room for them.

        For a piece of a table, `rows` are the numbers of its rows.
        """
        if self._bytes_since_clearing > _BYTES_BEFORE_CLEARING:
            self._clear_uploaded()
        draft = self._folder.artifacts / f".{records.new_token()}"
        # Making a folder takes longer than writing a small file, so the copy has as few as can be.
        place = "" if rows is not None else posixpath.commonpath([*map(posixpath.dirname, files)])
        named = {path.removeprefix(f"{place}/"): write for path, write in files.items()}
        try:
            size = sum(_write(draft / name, write) for name, write in named.items())
            digest = checksum(draft, list(named))
        except BaseException as error:
            shutil.rmtree(draft, ignore_errors=True)
            if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise
            _log.warning(
                "trackstop: %r is not logged, because %s has no room for a copy. Training goes "
                "on: free some space.",
                next(iter(files)),
                self._folder.path,
            )
            return False
        with self._lock:
            # By the clock, since a count could come again after a journal has lost its end.
            number = max(time.time_ns() // 1000, recorder.history.last_artifact + 1)
            path = f"{self._folder.artifacts.name}/{number}"
            os.rename(draft, os.path.join(self._folder.path, path))
            first_row = None if rows is None else rows.start
            artifact = records.Artifact(number, first_row, len(rows or ()), place)
            recorder.append(
                records.FileReady("artifact", path, list(named), digest, artifact=artifact)
            )
            self._bytes_since_clearing += size
        return True

    def _clear_uploaded(self) -> None:
        self._bytes_since_clearing = 0
        receipt = Receipt.load(self._folder.receipt)
        for copy in self._folder.artifacts.glob("[0-9]*"):
            if receipt.has_artifact(int(copy.name)):
                shutil.rmtree(copy, ignore_errors=True)


def _write(file: Path, write: Callable[[Path], object]) -> int:
    file.parent.mkdir(parents=True, exist_ok=True)
    write(file)
    return file.stat().st_size
