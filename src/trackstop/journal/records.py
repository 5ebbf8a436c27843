"""The journal's file: one JSON object a line, only ever appended to. See docs/formats.md."""

import json
import logging
import os
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackstop.errors import TrackstopError

FORMAT = 1
_SEALED_BYTES = 1024

Record = dict[str, Any]

_log = logging.getLogger("trackstop")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def now() -> int:
    """MLflow's clock: milliseconds since 1970."""
    return time.time_ns() // 1_000_000


def require_format(found: int, path: Path) -> None:
    """Refuse a stored file that a later release wrote."""
    if found > FORMAT:
        raise TrackstopError(
            f"{path} has format {found}, and this trackstop reads up to {FORMAT}: upgrade it."
        )


def read(path: Path, offset: int = 0) -> Iterator[tuple[Record, int]]:
    """Yield each whole record from byte `offset` on, with the offset at which the next starts.

    A last line without its newline is still being written, or torn. A torn line that a later
    writer has closed is not valid JSON, and is passed over.
    """
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if not isinstance(record, dict) or "kind" not in record:
                continue
            if record["kind"] == "start":
                require_format(record["format"], path)
            yield record, offset


def seal(path: Path, offset: int) -> int:
    """A checksum of the bytes just before `offset`, by which to know that place again."""
    with path.open("rb") as file:
        file.seek(max(0, offset - _SEALED_BYTES))
        return zlib.crc32(file.read(min(offset, _SEALED_BYTES)))


class Writer:
    """Appends records. What a full disk refuses waits in memory for the next append."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab+", buffering=0)
        self._lock = threading.Lock()
        self._unwritten = bytearray()
        self.error: OSError | None = None
        if self._file.seek(0, os.SEEK_END):
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._write(b"\n")

    def append(self, kind: str, **fields: Any) -> Record:
        """Stamp a record and hand it to the operating system, which outlives this process."""
        record = {"kind": kind, "time": now(), **fields}
        self._write(_encode(record).encode() + b"\n")
        return record

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _write(self, data: bytes) -> None:
        with self._lock:
            self._unwritten += data
            try:
                while self._unwritten:
                    del self._unwritten[: self._file.write(self._unwritten)]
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
