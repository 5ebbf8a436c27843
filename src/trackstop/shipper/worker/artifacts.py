"""Delivering the files that a script has logged, in their order and beside everything else."""

import posixpath
from collections import deque
from itertools import islice

from trackstop.journal.records import FileReady
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.tables import TableAppend
from trackstop.shipper.worker.uploads import Upload, UploadQueue

# A wave is noted in the receipt as one, and within it only a file's last content is uploaded.
_LARGEST_WAVE = 200


class Artifacts:
    """Uploads announced artifacts, a wave of them at a time.

    Attributes:
        uploads: Their queue, on which no checkpoint waits.
    """

    def __init__(self, run: RemoteRun, announced: deque[FileReady]) -> None:
        """`announced` is filled as the journal is read."""
        self.uploads = UploadQueue(run.context)
        self._run, self._announced = run, announced
        self._wave: list[FileReady] = []
        self._lost: list[FileReady] = []

    @property
    def is_done(self) -> bool:
        """Whether MLflow has all that has been announced so far."""
        return not (self._wave or self._announced)

    def start(self) -> None:
        """Start a wave if none is under way. An upload that fails holds up nothing else."""
        if not self._wave and self._announced:
            self._begin_wave()
            self.uploads.start()

    def advance(self, seconds: float = 0) -> None:
        """Keep the uploads going, and wait up to `seconds` for them.

        Raises:
            Exception: The error of an upload, which the next call tries again.
        """
        self.start()
        for upload in self.uploads.poll(seconds):
            if upload.is_lost and upload.announced:
                self._lost.append(upload.announced)
        if self._wave and self.uploads.is_empty:
            self._end_wave()

    def _begin_wave(self) -> None:
        wave = list(islice(self._announced, _LARGEST_WAVE))
        by_paths: dict[tuple[str, ...], list[FileReady]] = {}
        for file in wave:
            earlier = by_paths.pop(_paths(file), [])
            appends = _is_rows(file) and all(map(_is_rows, earlier))
            by_paths[_paths(file)] = [*earlier, file] if appends else [file]
        uploads = [self._upload_of(files) for files in by_paths.values()]  # This may fail.
        self._wave = [self._announced.popleft() for _ in wave]
        for upload in uploads:
            self.uploads.add(upload)

    def _upload_of(self, files: list[FileReady]) -> Upload:
        run, place = self._run, _place(files[0])
        if _is_rows(files[0]):
            table = TableAppend(run, files, self._lost.append)
            upload = run.upload_of(table.folder, place)
            upload.prepare = table.prepare
        else:
            upload = run.upload_of(run.context.folder.path / files[0].path, place, files[0])
        upload.may_be_lost = True
        return upload

    def _end_wave(self) -> None:
        receipt = self._run.receipt
        sent, lost = set(map(_number, self._wave)), set(map(_number, self._lost))
        receipt.last_artifact = max(receipt.last_artifact, *sent)
        receipt.lost_artifacts = sorted(set(receipt.lost_artifacts) - sent | lost)
        if self._lost:
            paths = [path for file in self._lost for path in _paths(file)]
            self._run.context.notify(
                f"The local copies of {paths!s:.200} are damaged or gone, so they are not "
                "uploaded, unless they were before. "
                f"If {self._run.context.folder.path} is a copy, copy all of it again."
            )
        self._wave = []
        self._lost.clear()
        self._run.save_receipt()


def _is_rows(file: FileReady) -> bool:
    return file.artifact is not None and file.artifact.first_row is not None


def _place(file: FileReady) -> str:
    assert file.artifact
    return file.artifact.place


def _paths(file: FileReady) -> tuple[str, ...]:
    return tuple(posixpath.join(_place(file), name) for name in file.names)


def _number(file: FileReady) -> int:
    assert file.artifact
    return file.artifact.number
