"""Keeping a copy of a run's checkpoints and journal in MLflow, for when its disk is lost."""

import itertools
import math
import posixpath
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

from trackstop.checkpoints.files import Checkpoint, ranked, whole_checkpoints
from trackstop.checkpoints.integrity import DamagedFileError
from trackstop.checkpoints.saved_copy import SavedCheckpoint, SavedCopy, read_saved_copy
from trackstop.checkpoints.which import is_further_place
from trackstop.compat.mlflow import artifact_remover
from trackstop.journal.folder import RunFolder
from trackstop.journal.records import Saving
from trackstop.shipper.worker.background import in_background
from trackstop.shipper.worker.context import SupersededError
from trackstop.shipper.worker.copy_upload import CopyUpload
from trackstop.shipper.worker.holder import Holder
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.store import failures, names
from trackstop.store.uris import local_path
from trackstop.system.disks import on_same_disk

# The first copy comes early, so that a store which takes no uploads shows that in time.
_FIRST_SECONDS = 5.0
_RETRY_SECONDS = 2.0
_LOOK_SECONDS = 0.1


def is_wanted(saving: Saving | None, artifact_uri: str, folder: RunFolder) -> bool:
    """Whether a run with this setting keeps a copy among these artifacts."""
    if saving is None or saving.every is None:
        return False
    place = local_path(artifact_uri)
    is_elsewhere = place is None or not on_same_disk(place, folder.path)
    return is_elsewhere or saving.on_same_disk or saving.extend


class Saver:
    """Decides when a copy is uploaded, makes it count, and deletes those before it.

    A failure here holds up nothing else while the run trains. The job's thread calls the methods.
    """

    def __init__(self, run: RemoteRun, holder: Holder, saving: Callable[[], Saving | None]) -> None:
        self._run, self._holder, self._saving = run, holder, saving
        self._copy: SavedCopy | None = None
        self._copy_place: str | None = None
        self._upload: CopyUpload | None = None
        self._cancelled: list[CopyUpload] = []
        self._removal: Future[None] | None = None
        self._opened = time.monotonic()
        self._began: float | None = None
        self._failures = 0
        self._retry_at = self._last_seconds = 0.0
        self._may_have_files = self._told_of_removal = False

    @property
    def is_busy(self) -> bool:
        """Whether a file is on its way now."""
        return any(not each.work.done() for each in self._uploads())

    @property
    def pause(self) -> float:
        """The seconds until `while_training` has something to do."""
        return _LOOK_SECONDS if self._upload else max(self._due() - time.monotonic(), _LOOK_SECONDS)

    def while_training(self) -> None:
        """Go on with the copy that is on its way, or start one if it is time."""
        with self._despite_failures():
            self._collect()
            if self._upload is None and time.monotonic() >= self._due():
                self._start()

    def hasten(self) -> None:
        """The run has been cut short: its newest state goes now, and no older one holds it up."""
        if time.monotonic() >= self._retry_at:
            with self._despite_failures():
                self.save_newest(0)

    def save_newest(self, seconds: float) -> bool:
        """Wait a little, and return whether MLflow has the newest state, if one is wanted."""
        if self._is_wanted():
            self._start()
        if self._upload:
            wait([self._upload.work], seconds)
            self._collect()
            return False
        return True

    def cancel(self) -> None:
        """Give up the copy that is on its way. A file is not called back."""
        if upload := self._upload:
            upload.is_cancelled, self._upload = True, None
            self._cancelled.append(upload)

    def close(self) -> None:
        """The same, and return once no file is on its way."""
        self.cancel()
        wait([each.work for each in self._cancelled])
        if self._removal:
            wait([self._removal])
        shutil.rmtree(self._run.context.folder.saving, ignore_errors=True)

    def tidy(self, *, keep_copy: bool) -> None:
        """After the ending: delete from the store all copies, or all but the newest."""
        self.close()
        if self._may_have_files or self._holder.saved or self._holder.number > 1:
            self._read_copy()
            self._remove(self._places_in_use() if keep_copy else set())

    def remove_outdated(self, kept: Collection[str]) -> None:
        """Delete the weights of an earlier ending whose places are not among those `kept`."""
        run = self._run
        with self._despite_failed_removal():
            if remove := artifact_remover(run.artifact_uri, run.context.uri):
                for each in run.client.list_artifacts(run.run_id, names.CHECKPOINTS):
                    if is_further_place(each.path) and each.path not in kept:
                        remove(each.path)

    def _uploads(self) -> list[CopyUpload]:
        self._cancelled = [each for each in self._cancelled if not each.work.done()]
        return [*self._cancelled, *filter(None, [self._upload])]

    def _is_wanted(self) -> bool:
        return is_wanted(self._saving(), self._run.artifact_uri, self._run.context.folder)

    def _due(self) -> float:
        """When the next copy starts: early enough for it to count once the interval is over."""
        saving = self._saving()
        if saving is None or saving.every is None or not self._is_wanted():
            return math.inf
        if self._began is None:
            return max(self._retry_at, self._opened + min(saving.every / 2, _FIRST_SECONDS))
        lead = min(2 * self._last_seconds + _LOOK_SECONDS, saving.every / 2)
        return max(self._retry_at, self._began + saving.every - lead)

    def _start(self) -> None:
        """Start on the checkpoints as they are now, unless those are saved or on their way."""
        self._read_copy()
        try:
            checksums = {each: each.checksums() for each in self._newest()}
        except (FileNotFoundError, IndexError):  # The trainer has just replaced one.
            return
        stored = self._copy.checkpoints if self._copy else []
        latest = self._upload.checkpoints.values() if self._upload else stored
        if not checksums or list(checksums.values()) == [each.checksums for each in latest]:
            return
        if self._copy and self._copy.state and all(each.kind != "state" for each in checksums):
            return  # The folder has lost its state.
        self.cancel()
        if self._removal:  # It must not delete a place that is being used again.
            wait([self._removal])
        taken, checkpoints = self._places_in_use(), {}
        for each, sums in checksums.items():
            same = (old.place for old in stored if old.checksums == sums and None not in sums)
            place = next(same, None) or self._free_place(each.kind, taken)
            checkpoints[each] = SavedCheckpoint(each.kind, each.serial, place, sums)
        place = self._free_place("journal", taken)
        self._upload = CopyUpload(self._run, checkpoints, [each.place for each in stored], place)
        self._began, self._may_have_files = time.monotonic(), True

    def _newest(self) -> list[Checkpoint]:
        """The newest state and the weights that belong with it, and the best ones as of now."""
        whole = whole_checkpoints(self._run.context.folder.path)
        state = next((each for each in whole if each.kind == "state"), None)
        wanted = {state, *ranked(whole), *ranked(whole, state)}
        return [each for each in whole if each in wanted]

    def _free_place(self, role: str, taken: set[str]) -> str:
        """Places are used again, so a store that cannot delete does not fill up."""
        prefix = f"{names.SAVED_COPIES}/{self._holder.number}-{role}"
        place = next(p for n in itertools.count() if (p := f"{prefix}-{n}") not in taken)
        taken.add(place)
        return place

    def _places_in_use(self) -> set[str]:
        places = {place for each in self._uploads() for place in each.places}
        if self._copy and self._copy_place:
            places |= {self._copy_place, *(each.place for each in self._copy.checkpoints)}
        return places

    def _read_copy(self) -> None:
        """Learn of a copy that an earlier shipper has made."""
        if (place := self._holder.saved) != self._copy_place:
            try:
                self._copy = read_saved_copy(self._run.client, self._run.run_id, place)
            except DamagedFileError:
                self._copy = None
            self._copy_place = place

    def _collect(self) -> None:
        """Make a copy count once all of it has arrived."""
        if (upload := self._upload) is None or not upload.work.done():
            return
        if upload.work.exception() or upload.work.result() is None:
            self._upload = self._began = None
            upload.work.result()
            return
        self._holder.publish(upload.place)
        self._upload, self._copy, self._copy_place = None, upload.work.result(), upload.place
        self._failures, self._last_seconds = 0, time.monotonic() - (self._began or 0)
        self._run.context.log.info(
            f"MLflow has a copy of {[c.path.name for c in upload.checkpoints]}."
        )
        self._removal = in_background(partial(self._remove, self._places_in_use()))

    @contextmanager
    def _despite_failures(self) -> Iterator[None]:
        try:
            yield
        except SupersededError:
            raise
        except Exception as error:
            self._after_failure(error)

    def _after_failure(self, error: Exception) -> None:
        context = self._run.context
        self._failures += 1
        self._retry_at = time.monotonic() + min(
            _RETRY_SECONDS * 2 ** min(self._failures - 1, 5), 60
        )
        blocked, problem = failures.diagnose(error, context.uri)
        context.log.error(f"A copy of the checkpoints has not been uploaded. {problem}")
        if self._failures == (1 if blocked else 4):
            context.notify(
                f"The checkpoints are not reaching MLflow. {problem} Training goes on, and so do "
                "the attempts; until one succeeds, the newest are only on this machine."
            )

    def _remove(self, kept: set[str]) -> None:
        """Delete the copies that this or an earlier holder has uploaded, and are not `kept`."""
        run = self._run
        with self._despite_failed_removal():
            if (remove := artifact_remover(run.artifact_uri, run.context.uri)) is None:
                return
            found = [
                each.path for each in run.client.list_artifacts(run.run_id, names.SAVED_COPIES)
            ]
            if found and not kept:
                remove(names.SAVED_COPIES)
                return
            for place in set(found) - kept:
                number = posixpath.basename(place).partition("-")[0]
                if number.isdigit() and int(number) <= self._holder.number:
                    remove(place)

    @contextmanager
    def _despite_failed_removal(self) -> Iterator[None]:
        """Nothing is lost by it, so it must not hold up the run."""
        context = self._run.context
        try:
            yield
        except Exception as error:
            if not self._told_of_removal:
                self._told_of_removal = True
                context.notify(
                    f"Older checkpoints could not be deleted from the run's {names.CHECKPOINTS}/ "
                    f"({failures.brief(error, context.uri)}), and may stay there."
                )
