"""Following one journal into MLflow."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from msgspec.structs import replace

from trackstop.checkpoints.files import newest
from trackstop.controllers.siblings import SiblingCurve
from trackstop.errors import TrackstopError
from trackstop.journal import records
from trackstop.journal.file import last_record
from trackstop.journal.receipt import Outcome, Receipt
from trackstop.reports import figure
from trackstop.shipper.worker import batches, datasets, final_files
from trackstop.shipper.worker.artifacts import Artifacts
from trackstop.shipper.worker.context import JobContext
from trackstop.shipper.worker.ending import Ending, reopen
from trackstop.shipper.worker.holder import Holder
from trackstop.shipper.worker.reader import JournalReader
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.saving import Saver
from trackstop.shipper.worker.siblings import Siblings
from trackstop.shipper.worker.stored_points import StoredPoints
from trackstop.shipper.worker.uploads import UploadQueue
from trackstop.store import names
from trackstop.system.priority import give_way

_CHECKS_KEPT_IN_RECEIPT = 100
_UPLOAD_POLL_SECONDS = 0.25
_KILLED = "The training process was killed."

# Batches of this size take real processor time. When no core is idle they get 3% of one, and the
# rest waits for the end of training.
_BULK = 500
_low_priority = ThreadPoolExecutor(64, initializer=give_way, initargs=(15,))


class Delivery:
    """Opens a run in MLflow and delivers its journal. After a failure it goes on where it was."""

    def __init__(self, context: JobContext) -> None:
        self._context, self._folder = context, context.folder
        if (start := context.folder.start()) is None:
            raise TrackstopError(f"{context.folder.journal} has gone, or lacks its first record.")
        self._start = start
        self._run = RemoteRun(context, start)
        self._run.open()
        self._reader = JournalReader(context, self._run.receipt)
        self._uploads = UploadQueue(context)
        self._artifacts = Artifacts(self._run, self._reader.artifacts)
        self._holder = Holder(self._run)
        self._saver = Saver(self._run, self._holder, lambda: self._reader.history.saving)
        self._stored_points = StoredPoints(self._run, self._reader.translator.is_logged)
        self._ending: Ending | None = None
        self._prepared = False

    @property
    def is_uploading(self) -> bool:
        """Whether a file is on its way now."""
        return self._uploads.is_busy or self._artifacts.uploads.is_busy or self._saver.is_busy

    def close(self) -> None:
        """Give up what is waiting, and return once no file is on its way."""
        self._uploads.close()
        self._artifacts.uploads.close()
        self._saver.close()

    def is_overtaken(self) -> bool:
        """Whether another shipper has worked on the run since this one last did."""
        stored, own = Receipt.load(self._folder.receipt), self._run.receipt
        # Without the summaries, in which NaN would differ from itself.
        return replace(stored, history=None) != replace(own, history=None)

    def advance(self, go_on: Callable[[], bool], beside_training: Callable[[], bool]) -> bool:
        """Deliver all that the journal holds, and return whether that includes the ending.

        Args:
            go_on: Is asked before each request, and says False to stop early.
            beside_training: Says whether training is going, so that bulk work should give way.
        """
        reader, may_read = self._reader, True
        while go_on():
            # Once caught up, a live run's new points wait for the next round and a fuller batch.
            if may_read or self._ending or reader.history.end:
                may_read = reader.read()
            is_training = beside_training() and not reader.history.end
            self._holder.renew(reader.history, is_training=is_training)
            self._cancel_outdated_ending()
            if is_training:
                self._saver.while_training()
            elif reader.outbox and self._was_just_cut_short():
                self._saver.hasten()
            self._note_uploads()
            self._artifacts.start()
            if reader.outbox:
                self._send_next(low_priority=is_training)
            elif self._ending:
                if self._advance_ending(self._ending):
                    return True
            elif (end := reader.history.end) and end.token != self._run.receipt.ended:
                self._begin_ending(end)
            elif end:  # What has been added after the block needs no second ending.
                if self._await_artifacts():
                    self._holder.release(with_copy=True)
                    self._finish(end, self._run.receipt.outcome)
                    return True
            elif self._folder.is_training():
                self._save_offset()
                self._artifacts.advance(_UPLOAD_POLL_SECONDS)
                break
            elif reader.has_unread():  # The trainer's last records, which may end the run.
                may_read = True
            else:
                self._begin_ending(self._end_of_killed_run())
        return False

    def keep_saving(self) -> float:
        """Between the rounds of a live run, see to its copy; return the seconds until it is due."""
        self._saver.while_training()
        return self._saver.pause

    def prepare_for_ending(self) -> None:
        """Use idle time to load what the ending needs."""
        if self._reader.history.checks and not self._prepared:
            self._prepared = True
            with self._context.heartbeat.computing():
                figure.warm_up()

    def siblings(self) -> dict[str, SiblingCurve]:
        """The curves of comparable runs that have changed, if a rule wants them."""
        return {} if self._start.siblings is None else self._siblings.refresh(self._run.run_id)

    @cached_property
    def _siblings(self) -> Siblings:
        start = self._start
        return Siblings(
            self._run.client,
            self._run.experiment_id,
            monitor=start.monitor,
            mode=start.mode,
            dataset=start.dataset,
            same={names.mlflow_key(key): start.params[key] for key in start.siblings or ()},
        )

    def _send_next(self, *, low_priority: bool) -> None:
        if batch := self._reader.next_batch():
            new = self._stored_points.new_among(batch)
            self._holder.renew(self._reader.history, is_training=low_priority)
            if low_priority and len(new) >= _BULK:
                _low_priority.submit(batches.send, self._run, new).result()
            elif new:
                batches.send(self._run, new)
            self._reader.mark_sent(len(batch))
        else:
            _, request = self._reader.outbox[0]
            if isinstance(request, records.Dataset):
                datasets.send(self._run, request)
            else:
                reopen(self._run)
            self._reader.mark_sent(1)
        self._save_receipt()

    def _save_offset(self) -> None:
        """Some records, such as those of files, add nothing that is sent."""
        if self._run.receipt.offset != self._reader.sent_to:
            self._save_receipt()

    def _save_receipt(self) -> None:
        self._run.receipt.advance_to(self._folder.journal, self._reader.sent_to)
        self._run.save_receipt()

    def _note_uploads(self, seconds: float = 0) -> None:
        for upload in self._uploads.poll(seconds):
            self._context.log.info(f"Uploaded {upload.source.name} to {upload.destination}")
            if upload.announced:
                self._run.receipt.uploaded[upload.destination] = upload.announced.checksum
                self._run.save_receipt()

    def _was_just_cut_short(self) -> bool:
        """Whether the journal ends so, however many records before that are still to be sent."""
        end = last_record(self._folder.journal)
        is_cut_short = isinstance(end, records.End) and end.reason in names.CUT_SHORT
        return is_cut_short and self._start.resume_key is not None

    def _keeps_state(self, end: records.End) -> bool:
        """Whether a later training may go on from MLflow after this ending."""
        saving = self._reader.history.saving
        may_go_on = end.reason in names.CUT_SHORT or bool(saving and saving.extend)
        return may_go_on and self._start.resume_key is not None

    def _end_of_killed_run(self) -> records.End:
        weights = newest(self._folder.path, "best")
        best = weights.best() if weights else None
        return records.End("killed", _KILLED, best, time=self._reader.last_time)

    def _begin_ending(self, end: records.End) -> None:
        folder, history = self._folder, self._reader.history
        if not self._keeps_state(end):
            self._saver.cancel()
        elif not self._saver.save_newest(_UPLOAD_POLL_SECONDS):
            return
        self._holder.renew(history, is_training=False, at_once=True)
        with self._context.heartbeat.computing():
            weights = final_files.weights(folder, history, end.best)
            package = final_files.package(folder, history) if end.model else None
        if history.resumes and end.reason not in names.CUT_SHORT:
            self._saver.remove_outdated(weights.keys())
        self._ending = Ending(self._run, self._reader, self._uploads, end, weights, package)

    def _cancel_outdated_ending(self) -> None:
        """If more records have come, the run has been resumed."""
        if self._ending and self._ending.journal_size != self._reader.read_to:
            self._ending = None
            self._uploads.cancel()

    def _advance_ending(self, ending: Ending) -> bool:
        """Take its next step once its files so far have arrived; return whether it is delivered."""
        if not self._uploads.is_empty:
            self._note_uploads(_UPLOAD_POLL_SECONDS)
        elif len(ending.steps) > 1 or self._await_artifacts():  # They hold up only the status.
            if not ending.steps:
                keeps_state = self._keeps_state(ending.end)
                self._saver.tidy(keep_copy=keeps_state)
                self._holder.release(with_copy=keeps_state)
                self._finish(ending.end, ending.outcome)
                return True
            ending.steps[0]()
            ending.steps.popleft()
            self._context.heartbeat.delivered()
        return False

    def _await_artifacts(self) -> bool:
        """Wait a little for the artifacts, and return whether they have all arrived."""
        self._artifacts.advance(_UPLOAD_POLL_SECONDS)
        return self._artifacts.is_done

    def _finish(self, end: records.End, outcome: Outcome) -> None:
        folder, receipt, history = self._folder, self._run.receipt, self._reader.history
        recent = dict(list(history.checks.items())[-_CHECKS_KEPT_IN_RECEIPT:])
        series = self._reader.translator.stored_names()
        summary = replace(history, end=end, checks=recent, files={}, series=series)
        self._context.log.info(f"The run is delivered, and ended as {end.reason!r}.")
        shutil.rmtree(folder.table, ignore_errors=True)
        if not summary.resumable:
            shutil.rmtree(folder.notes, ignore_errors=True)
            shutil.rmtree(folder.mlmodel, ignore_errors=True)
            for draft in folder.path.glob(".*.tmp"):  # Of the receipt, left by a kill.
                draft.unlink(missing_ok=True)
            self._context.log.remove_if_uneventful()
        receipt.advance_to(folder.journal, self._reader.sent_to)
        receipt.history, receipt.outcome, receipt.ended = summary, outcome, end.token
        self._run.save_receipt()
