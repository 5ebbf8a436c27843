"""The folder of one run, and who may write to it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from trackstop.checkpoints import files as saves
from trackstop.journal import records
from trackstop.journal.history import History
from trackstop.journal.receipt import Receipt


def resolve_directory(directory: str | os.PathLike[str] | None) -> Path:
    """Where run folders live."""
    return Path(directory or "mlruns/trackstop").expanduser().absolute()


@dataclass(frozen=True)
class RunFolder:
    """The files of one run.

    Only the holder of the trainer's lock appends to the journal, and only the holder of the
    shipper's lock writes the receipt. The system frees both when their process dies.
    """

    path: Path

    @property
    def journal(self) -> Path:
        """The records."""
        return self.path / "journal.jsonl"

    @property
    def receipt(self) -> Path:
        """The shipper's notes."""
        return self.path / "receipt.json"

    @property
    def model(self) -> Path:
        """The packaged model."""
        return self.path / "model"

    @property
    def notes(self) -> Path:
        """Small files for the run's artifacts: the figure, original names, refused records."""
        return self.path / "notes"

    def create(self) -> None:
        """Make the folder, and hide what trackstop puts here from git."""
        fresh = not self.path.parent.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        ((self.path.parent if fresh else self.path) / ".gitignore").write_text("*\n")

    def lock(self, role: str, seconds: float = 0) -> BaseFileLock | None:
        """Take the "trainer" or "shipper" lock, waiting so long; None if another holds it."""
        lock = FileLock(self.path / f"{role}.lock", thread_local=False)
        try:
            lock.acquire(timeout=seconds, poll_interval=0.02)
        except Timeout:
            return None
        return lock

    def is_training(self) -> bool:
        """Whether a live process holds this run."""
        if lock := self.lock("trainer"):
            lock.release()
        return lock is None

    def delivered_history(self) -> History | None:
        """The journal's summary, if MLflow has every record of it and the run's ending.

        The receipt alone does not say so: it may be that of an ending before a resume.
        """
        receipt = Receipt.load(self.receipt)
        rest = next(records.read(self.journal, receipt.delivered(self.journal)), None)
        return History(**receipt.history) if rest is None and receipt.history else None

    def is_pending(self) -> bool:
        """Whether MLflow lacks anything of this run, its ending included."""
        try:
            delivered = self.delivered_history()
        except FileNotFoundError:
            return False
        # Only a run that can be resumed keeps its journal; for others, clearing up is still due.
        return not delivered.resumable if delivered else bool(self.start())

    def start(self) -> records.Record:
        """The journal's start record; empty if there is none."""
        with suppress(FileNotFoundError):
            for record, _ in records.read(self.journal):
                return record if record["kind"] == "start" else {}
        return {}

    def history(self) -> History:
        """The summary of the journal, or the one that the receipt keeps in its place."""
        try:
            return History.of(self.journal)
        except FileNotFoundError:
            return History(**Receipt.load(self.receipt).history or {})

    def ending(self, reason: str, message: str, **more: Any) -> dict[str, Any]:
        """The fields of an end record. Its best is the one on disk, whatever checks have said."""
        save = saves.newest(self.path, "best")
        return {
            "token": uuid.uuid4().hex,
            "reason": reason,
            "message": message,
            "best": save and saves.header(save.files()[0])["about"],
            **more,
        }

    def clear(self) -> None:
        """Delete everything but the small record of the run."""
        for child in self.path.iterdir():
            if child.is_dir():
                shutil.rmtree(child, ignore_errors=True)
            elif child.suffix == ".tmp":  # Left by a kill.
                child.unlink(missing_ok=True)
        self.journal.unlink(missing_ok=True)


def folders_with_journals(directory: Path) -> Iterator[RunFolder]:
    """The run folders in `directory` that still hold a journal, or `directory` if it is one."""
    for journal in sorted([*directory.glob("journal.jsonl"), *directory.glob("*/journal.jsonl")]):
        yield RunFolder(journal.parent)
