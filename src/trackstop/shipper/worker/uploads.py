"""A queue of uploads. It has a thread of its own, so metrics never wait for a file."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from trackstop.compat.mlflow import artifact_uploader
from trackstop.errors import TrackstopError
from trackstop.journal.checksum import is_intact, names_in
from trackstop.journal.records import FileReady
from trackstop.shipper.worker.background import in_background
from trackstop.shipper.worker.context import JobContext


@dataclass(eq=False)
class Upload:
    """The files of one folder on their way to MLflow.

    Attributes:
        source: The folder.
        location: The artifact URI of a run or a logged model.
        place: The path there under which the files go.
        through_client: Uploads the whole folder, if it cannot go file by file.
        announced: The journal's record of the files; None for a folder of the shipper's own.
        prepare: Writes the folder, when its turn has come.
        may_be_lost: Whether a damaged source is passed over, instead of holding up the queue.
        is_lost: Whether it has been passed over.
        left: The files that have not arrived, once the source has been checked.
        cancelled: Whether it is no longer wanted.
    """

    source: Path
    location: str
    place: str
    through_client: Callable[[], None]
    announced: FileReady | None = None
    prepare: Callable[[], None] | None = None
    may_be_lost: bool = False
    is_lost: bool = field(default=False, init=False)
    left: deque[Path] | None = field(default=None, init=False)
    cancelled: bool = field(default=False, init=False)

    @property
    def destination(self) -> str:
        """The artifact URI that it goes to."""
        return f"{self.location}/{self.place}"

    def send(self, context: JobContext) -> None:
        """Upload the files that are left."""
        if self.cancelled:
            return
        if self.left is None:
            if self.prepare:
                self.prepare()
            if self.announced and not self._is_intact(context, self.announced):
                self.is_lost = True
                return
            names = self.announced.names if self.announced else names_in(self.source)
            self.left = deque(self.source / name for name in names)
        if not self.left:
            return
        send = artifact_uploader(self.location, context.uri)
        if send is None:
            with _transferring(context, self.left):
                self.through_client()
            return
        while self.left and not self.cancelled:
            file = self.left[0]
            parts = [self.place, *file.parent.relative_to(self.source).parts]
            with _transferring(context, [file]):
                send(str(file), "/".join(filter(None, parts)) or None)
            self.left.popleft()

    def _is_intact(self, context: JobContext, announced: FileReady) -> bool:
        with context.heartbeat.computing():
            intact = is_intact(self.source, announced)
        if not (intact or self.may_be_lost):
            raise TrackstopError(
                f"{self.source} is not as it was written, so it is not uploaded. If the run's "
                "folder is a copy, copy the whole folder again."
            )
        return intact


@contextmanager
def _transferring(context: JobContext, files: Iterable[Path]) -> Iterator[None]:
    heartbeat = context.heartbeat
    with heartbeat.transferring(sum(file.stat().st_size for file in files)):
        yield
    heartbeat.delivered()


class UploadQueue:
    """Uploads in order. After a failure it goes on with the file that failed.

    The job's thread calls the methods and keeps the receipt.
    """

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._waiting: deque[Upload] = deque()
        self._finished: list[Upload] = []
        self._work: Future[None] | None = None

    @property
    def is_empty(self) -> bool:
        """Whether `poll` has returned everything that was added."""
        return not (self._waiting or self._finished or self._work)

    @property
    def is_busy(self) -> bool:
        """Whether a file is on its way now."""
        return self._work is not None and not self._work.done()

    def add(self, upload: Upload) -> None:
        """Queue an upload, for `start` or `poll`."""
        self._waiting.append(upload)

    def start(self) -> None:
        """Start on what is waiting, unless the thread is at work or has an error to tell."""
        if self._work is None and self._waiting:
            self._work = in_background(self._upload_all)

    def poll(self, seconds: float = 0) -> list[Upload]:
        """Keep the uploads going, wait up to `seconds` for them, and return those that are done.

        Raises:
            Exception: The error of an upload, which the next call tries again.
        """
        self.start()
        if self._work and wait([self._work], seconds).done:
            work, self._work = self._work, None
            work.result()
        return [self._finished.pop(0) for _ in range(len(self._finished))]

    def cancel(self) -> None:
        """Give up what is waiting. A file that is on its way is not called back."""
        for upload in self._waiting.copy():
            upload.cancelled = True

    def close(self) -> None:
        """Give up what is waiting, and return once no file is on its way."""
        self.cancel()
        if self._work:
            wait([self._work])

    def _upload_all(self) -> None:
        while self._waiting:
            upload = self._waiting[0]
            try:
                upload.send(self._context)
            except Exception:
                if not upload.cancelled:  # Otherwise its files may well have been replaced.
                    raise
            if not upload.cancelled:
                self._finished.append(upload)
            self._waiting.popleft()
