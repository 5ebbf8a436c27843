"""The folder of one run, and who owns which of its files."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from trackstop.journal.file import read_records
from trackstop.journal.history import History, Position
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Address, Start
from trackstop.system.files import once_closed

FETCHED_JOURNAL = "journal.fetched"

_CHECKPOINT = re.compile(r"(best|top|last|state|frozen)-\w+")


def resolve_directory(directory: str | os.PathLike[str] | None) -> Path:
    """Where run folders live."""
    return Path(directory or "mlruns/trackstop").expanduser().absolute()


def new_folder_name(token: str) -> str:
    """A name for a run's folder that sorts by time, and is made unique by a random `token`."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{token[:12]}"


@dataclass(frozen=True)
class RunFolder:
    """The files of one run. Anyone may read them, and a file's owner writes or deletes it.

    The holder of the trainer's lock owns the journal and the files that it announces. The holder
    of the shipper's lock owns the receipt, the log, `notes`, `mlmodel`, `table` and `saving`.
    The system frees a lock when its process dies.
    """

    path: Path

    @property
    def journal(self) -> Path:
        """The records."""
        return self.path / "journal.jsonl"

    @property
    def package(self) -> Path:
        """The packaged model."""
        return self.path / "model"

    @property
    def artifacts(self) -> Path:
        """The copies of the files that the script has logged."""
        return self.path / "artifacts"

    @property
    def receipt(self) -> Path:
        """How far the journal has been delivered."""
        return self.path / "receipt.json"

    @property
    def log(self) -> Path:
        """What the shipper did, and its errors."""
        return self.path / "shipper.log"

    @property
    def notes(self) -> Path:
        """The shipper's files for the run's artifacts: figure, original names, refused records."""
        return self.path / "notes"

    @property
    def refused(self) -> Path:
        """The note that lists what the server would not take."""
        return self.notes / "refused.jsonl"

    @property
    def mlmodel(self) -> Path:
        """MLflow's own files for the package, which the shipper uploads beside it."""
        return self.path / "mlmodel"

    @property
    def table(self) -> Path:
        """The table that the shipper is uploading, with its new rows."""
        return self.path / "table"

    @property
    def saving(self) -> Path:
        """The checkpoints that the shipper is uploading while the run trains."""
        return self.path / "saving"

    @property
    def download(self) -> Path:
        """Files that the shipper has fetched. They are the trainer's once they lie here."""
        return self.path / "download"

    def create(self) -> None:
        """Make the folder, and hide what trackstop puts here from git."""
        hidden = self.path if self.path.parent.exists() else self.path.parent
        self.path.mkdir(parents=True, exist_ok=True)
        (hidden / ".gitignore").write_text("*\n")

    def take_download(self) -> None:
        """Move what the shipper has fetched into its place. A journal goes last."""
        for fetched in sorted(self.download.iterdir(), key=Path.is_file):
            target = self.journal if fetched.name == FETCHED_JOURNAL else self.path / fetched.name
            shutil.rmtree(target, ignore_errors=True)
            fetched.replace(target)
        self.download.rmdir()

    def set_aside(self) -> None:
        """Move the trainer's files out of the way of newer ones. They go when the run is done."""
        aside = self.path / new_folder_name("replaced")
        own = [each for each in self.path.iterdir() if _CHECKPOINT.fullmatch(each.name)]
        for each in filter(Path.exists, [self.journal, *own, self.package, self.artifacts]):
            aside.mkdir(exist_ok=True)
            # Under its own name, a journal would make this the folder of a run.
            each.replace(aside / ("journal.replaced" if each == self.journal else each.name))

    def lock(self, owner: Literal["trainer", "shipper"], seconds: float = 0) -> BaseFileLock | None:
        """Take a lock, waiting up to `seconds`; None if another holds it."""
        lock = FileLock(self.path / f"{owner}.lock", thread_local=False)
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

    def start(self) -> Start | None:
        """The journal's start record, if it has been written."""
        with suppress(FileNotFoundError):
            for record, _ in read_records(self.journal):
                return record if isinstance(record, Start) else None
        return None

    def history(self) -> History:
        """The summary of the journal, or the one that the receipt keeps in its place."""
        try:
            return History.of(self.journal)
        except FileNotFoundError:
            return Receipt.load(self.receipt).history or History()

    def address(self) -> Address:
        """Where the run is in MLflow, as far as that is known."""
        address = Receipt.load(self.receipt).address
        if address.run_id is None and (start := self.start()) and start.continues:
            return start.continues
        return address

    def delivered_history(self) -> History | None:
        """The journal's summary, if MLflow has every record of it and the run's ending.

        The receipt alone does not say so: it may be that of an ending before a resume.
        """
        receipt = Receipt.load(self.receipt)
        with suppress(FileNotFoundError):  # A journal is deleted once it has been delivered.
            if any(read_records(self.journal, receipt.delivered(self.journal))):
                return None
        return receipt.history

    def has_claimed(self, position: Position) -> bool:
        """Whether its receipt vouches for records that the journal may lack, as after a power cut.

        The receipt of a finished run does not vouch for an older journal, which a backup may keep.
        """
        receipt = Receipt.load(self.receipt)
        if receipt.position is None or not receipt.position.has_reached(position):
            return False
        delivered = receipt.history
        if delivered is None or delivered.resumable or delivered.position is None:
            return True
        return self.history().has_reached(delivered.position)

    def is_pending(self) -> bool:
        """Whether MLflow lacks anything of this run, or `clean_up` is still due."""
        delivered = self.delivered_history()
        if delivered and delivered.resumable:
            return False
        return self.start() is not None

    def clean_up(self) -> None:
        """Delete the trainer's files, if MLflow has them and the run cannot be resumed.

        The checkpoints stay if it can be extended, since MLflow lacks its last state.

        It takes the trainer's lock, so it does nothing while a training holds the run. The
        trainer and the shipper both call it when they are done. If neither gets to do it, the
        run stays pending, and the next sync does.
        """
        if (lock := self.lock("trainer")) is None:
            return
        try:
            delivered = self.delivered_history()
            if delivered and not delivered.resumable:
                shippers = self.notes, self.mlmodel, self.table, self.saving
                for child in self.path.iterdir():
                    is_kept = delivered.can_be_extended and _CHECKPOINT.fullmatch(child.name)
                    if child.is_dir() and child not in shippers and not is_kept:
                        shutil.rmtree(child, ignore_errors=True)
                once_closed(partial(self.journal.unlink, missing_ok=True))
        finally:
            lock.release()


def folders_with_journals(directory: Path) -> Iterator[RunFolder]:
    """The run folders in `directory` that still hold a journal, or `directory` if it is one."""
    for journal in sorted([*directory.glob("journal.jsonl"), *directory.glob("*/journal.jsonl")]):
        yield RunFolder(journal.parent)
