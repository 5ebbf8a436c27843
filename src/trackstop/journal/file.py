"""The journal's file: one record a line, only ever appended to."""

import json
import logging
import os
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from trackstop.errors import TrackstopError
from trackstop.journal.encoding import numbers_to_line, to_line
from trackstop.journal.records import Points, Record, require_format
from trackstop.system.files import replacing

_log = logging.getLogger("trackstop")

_TAIL_BYTES = 1 << 16


def read_records(path: Path, offset: int = 0) -> Iterator[tuple[Record, int]]:
    """Yield each whole record from byte `offset` on, with the offset at which the next starts.

    A last line without its newline is still being written, or torn. A torn line that a later
    writer has closed is not valid JSON, and is passed over.

    Raises:
        TrackstopError: A record is whole but not understood. Passing over it would lose it.
    """
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                fields = json.loads(line)
            except ValueError:
                continue
            if isinstance(fields, dict) and "kind" in fields:
                yield _as_record(fields, path), offset


def last_record(path: Path) -> Record | None:
    """The last whole record, unless it is a long one."""
    records = read_records(path, max(0, path.stat().st_size - _TAIL_BYTES))
    return next((record for record, _ in deque(records, maxlen=1)), None)


def _as_record(fields: dict[str, object], path: Path) -> Record:
    if isinstance(version := fields.get("format"), int):
        require_format(version, path)
    try:
        record: Record = msgspec.convert(fields, Record)
    except msgspec.ValidationError as error:
        raise TrackstopError(
            f"{path} holds a record that this trackstop cannot read ({error}). If a later "
            "release wrote it, upgrade; otherwise mend or delete that line."
        ) from None
    return record


class JournalWriter:
    """Appends records, from any thread. What a full disk refuses waits for the next append.

    Attributes:
        error: Why records are waiting in memory, if any are.
        lock: Is held while it writes. A signal handler may take it again in the midst of that.
    """

    def __init__(self, path: Path) -> None:
        self.error: OSError | None = None
        self._file = path.open("ab+", buffering=0)
        self._path = path
        self.lock = threading.RLock()
        self._unwritten: deque[bytes] = deque()
        self._is_writing = False
        self._close_torn_line()

    def append(self, record: Record) -> None:
        """Hand a record to the operating system, which outlives this process."""
        self._write(numbers_to_line(record) if isinstance(record, Points) else to_line(record))

    def write_again(self) -> None:
        """Make the file anew after it has been deleted. The system keeps it while it is open."""
        with self.lock:
            deleted = self._file
            deleted.seek(0)
            with replacing(self._path) as draft, draft.open("wb") as copy:
                shutil.copyfileobj(deleted, copy)
            self._file = self._path.open("ab+", buffering=0)
            deleted.close()

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _close_torn_line(self) -> None:
        if self._file.seek(0, os.SEEK_END) > 0:
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._write(b"\n")

    def _write(self, data: bytes) -> None:
        with self.lock:
            self._unwritten.append(data)
            if self._is_writing:  # This is a signal handler, and the interrupted call writes it.
                return
            try:
                self._is_writing = True
                while self._unwritten:
                    first = self._unwritten[0]
                    self._unwritten[0] = first[self._file.write(first) :]
                    if not self._unwritten[0]:
                        self._unwritten.popleft()
            except OSError as error:
                if self.error is None:
                    _log.warning(
                        "trackstop: cannot write to %s (%s). Training goes on, and its records "
                        "wait in memory: free some space.",
                        self._file.name,
                        error.strerror,
                    )
                self.error = error
            else:
                self.error = None
            finally:
                self._is_writing = False
