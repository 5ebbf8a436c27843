"""The shipper's log in a run's folder."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from trackstop.store.failures import scrub

_LARGEST_BYTES = 1_000_000
_ERROR = "ERROR"


@dataclass(frozen=True)
class ShipperLog:
    """Only the holder of the shipper's lock writes it. A log that cannot be written stops nothing.

    Attributes:
        path: The file.
        uri: The store with its credentials, which are kept out, as is anything else secret.
    """

    path: Path
    uri: str = field(repr=False)

    def info(self, text: str) -> None:
        """Note a step of the work."""
        self._write("INFO", text)

    def error(self, text: str) -> None:
        """Note a failure. The log then stays when the run has been delivered."""
        self._write(_ERROR, text)

    def pointing_here(self, problem: str) -> str:
        """A message for the user, with the place of its details."""
        return f"{problem} The shipper's log is {self.path}." if self.path.exists() else problem

    def remove_if_uneventful(self) -> None:
        """Delete the log of a delivery in which nothing failed."""
        with suppress(OSError):
            if f" {_ERROR} ".encode() not in self.path.read_bytes():
                self.path.unlink()

    def _write(self, level: str, text: str) -> None:
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        with suppress(OSError):
            if self.path.exists() and self.path.stat().st_size > _LARGEST_BYTES:
                self.path.write_bytes(self.path.read_bytes()[-_LARGEST_BYTES // 2 :])
            with self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{time} {level} {scrub(text, self.uri).rstrip()}\n")
