"""Uploading one copy of a run's checkpoints and journal."""

import gzip
import os
import shutil
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path

import msgspec

from trackstop.checkpoints import saved_copy
from trackstop.checkpoints.files import Checkpoint, frozen_file, ranked
from trackstop.checkpoints.integrity import DamagedFileError, is_sound
from trackstop.checkpoints.saved_copy import SavedCheckpoint, SavedCopy
from trackstop.journal.records import FORMAT, new_token
from trackstop.shipper.worker.background import in_background
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.store import names

_CHUNK_BYTES = 1 << 20


class CopyUpload:
    """The upload of one copy, in a thread of its own.

    Attributes:
        checkpoints: Those that it holds, with their places. Some are there already.
        place: That of its contents and its journal.
    """

    def __init__(
        self,
        run: RemoteRun,
        checkpoints: dict[Checkpoint, SavedCheckpoint],
        stored: Collection[str],
        place: str,
    ) -> None:
        self.checkpoints, self.place = checkpoints, place
        self.is_cancelled = False
        self._run, self._stored = run, stored
        self._folder = run.context.folder.saving / new_token()[:8]
        self.work: Future[SavedCopy | None] = in_background(self._upload)

    @property
    def places(self) -> set[str]:
        """All that it needs among the artifacts."""
        return {self.place, *(each.place for each in self.checkpoints.values())}

    def _upload(self) -> SavedCopy | None:
        """None if it was cancelled, or the trainer has just replaced one of the checkpoints."""
        try:
            self._folder.mkdir(parents=True)
            new = {
                c: saved for c, saved in self.checkpoints.items() if saved.place not in self._stored
            }
            try:
                in_order = [self.checkpoints[each].place for each in ranked(self.checkpoints)]
                frozen = {name for each in new for name in each.frozen_names()}
                uploads = {self._pin(each): saved.place for each, saved in new.items()}
            except (FileNotFoundError, IndexError):
                return None
            for name in sorted(frozen):
                if not self._run.has_frozen(name):
                    file = frozen_file(self._run.context.folder.path, name)
                    uploads[file.parent] = f"{names.CHECKPOINTS}/{name}"
            for source, place in uploads.items():
                if self.is_cancelled:
                    return None
                self._require_sound(source)
                self._send(source, place)
            return None if self.is_cancelled else self._upload_journal(in_order)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _pin(self, checkpoint: Checkpoint) -> Path:
        """Give its files second names, since the trainer may delete them during the upload."""
        pinned = self._folder / checkpoint.path.name
        pinned.mkdir()
        if not (files := checkpoint.files()):
            raise FileNotFoundError(checkpoint.path)
        for file in files:
            try:
                os.link(file, pinned / file.name)
            except OSError:  # The file system has no hard links.
                shutil.copyfile(file, pinned / file.name)
        return pinned

    def _require_sound(self, folder: Path) -> None:
        with self._run.context.heartbeat.computing():
            for file in folder.glob("[!.]*.safetensors"):
                if not is_sound(file):
                    raise DamagedFileError(self._run.context.folder.path / folder.name / file.name)

    def _upload_journal(self, in_order: list[str]) -> SavedCopy:
        """With it go the records that are not delivered yet, so that none is lost."""
        receipt, folder = self._run.receipt, self._folder / "journal"
        checkpoints = list(self.checkpoints.values())
        copy = SavedCopy(
            FORMAT, checkpoints, in_order, receipt.offset, receipt.seal, receipt.last_artifact
        )
        folder.mkdir()
        (folder / saved_copy.CONTENTS).write_bytes(msgspec.json.encode(copy))
        with (
            self._run.context.heartbeat.computing(),
            self._run.context.folder.journal.open("rb") as journal,
            gzip.open(folder / saved_copy.JOURNAL, "wb", compresslevel=1) as packed,
        ):
            shutil.copyfileobj(journal, packed, _CHUNK_BYTES)
        self._send(folder, self.place)
        return copy

    def _send(self, source: Path, place: str) -> None:
        self._run.upload_of(source, place).send(self._run.context)
