"""One order to the shipper, which goes round after round until its run is delivered."""

import gc
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import BaseFileLock

from trackstop.journal.folder import RunFolder
from trackstop.shipper import messages
from trackstop.shipper.log import ShipperLog
from trackstop.shipper.worker.context import JobContext, StartAgainError, SupersededError
from trackstop.shipper.worker.heartbeat import Heartbeat, keep_send_buffers_short
from trackstop.store import failures

if TYPE_CHECKING:
    from trackstop.shipper.worker.delivery import Delivery

POLL_SECONDS = 1.0
_LOCK_SECONDS = 0.1
_SIBLING_SECONDS = 3.0
_BLOCKED_SECONDS = 15.0
_LONGEST_UNREPORTED_SECONDS = 60


class Job:
    """Carries out one order, trying again until it is done or dropped.

    Attributes:
        blocked: Whether only the user can help it on.
        due: When its next round is, on the monotonic clock.
        is_over: Whether it has had its last.
    """

    def __init__(
        self,
        order: messages.Begin,
        report: Callable[[messages.Report], None],
        wake: threading.Event,
    ) -> None:
        """`wake` is set when its next round is due earlier than it had said."""
        self.due, self.is_over = 0.0, False
        self.order, self._report = order, report
        self.heartbeat = Heartbeat(order.timeout, self._on_work, self._on_delivery)
        self.blocked = False
        self._folder = RunFolder(Path(order.folder))
        self._log = ShipperLog(self._folder.log, order.uri)
        self._context = JobContext(
            self._folder,
            order.uri,
            self.heartbeat,
            self._log,
            self._notify,
            trainer_pid=None if order.task == "deliver" else order.trainer_pid,
            found=lambda run_id, resumes: report(messages.Found(order.id, run_id, resumes)),
            is_dropped=lambda: self._dropped,
        )
        self._delivery: Delivery | None = None
        self._lock: BaseFileLock | None = None
        self._wake, self._is_hurried = wake, False
        self._beside_training = order.task == "follow"
        self._dropped = self._orphaned = self._stalled = False
        self._rounds_since_trainer_died = 0
        self._receipt_touched = 0
        self._siblings_due = self._failing_since = self._unreported_seconds = 0.0
        self._logged_problem: str | None = None

    def hurry(self) -> None:
        """No training goes on beside it any longer: go round now, and at full priority."""
        self._beside_training, self._is_hurried, self.due = False, True, 0.0
        self._wake.set()

    def drop(self) -> None:
        """Stop after the present request."""
        self._dropped = True
        self.hurry()

    def orphan(self) -> None:
        """The trainer has closed the order pipe. What blocked the job may have been put right."""
        self._orphaned, self.blocked = True, False
        self.hurry()

    def go_round(self) -> None:
        """Do what can be done now, and note when to go on."""
        self._is_hurried, pause = False, None
        try:
            pause = None if self._dropped else self._round()
        finally:
            if pause is None:
                self._close_delivery()
                self._unlock()
                self.is_over = True
                self._report(messages.Over(self.order.id))
            else:
                self.due = time.monotonic() + pause
                if self._is_hurried:
                    self.due = 0.0

    def _round(self) -> float | None:
        """Return the seconds until the next round, or None if the job is done."""
        began, leftover = time.monotonic(), self.order.task == "deliver"
        try:
            if not self._take_lock():
                return None if leftover and self._folder.is_training() else _LOCK_SECONDS
            with self.heartbeat.requests():
                done = self._work()
                pause = 0.0 if done else self._pause()
        except StartAgainError:
            self._close_delivery()
            return 0
        except SupersededError as error:
            self._log.error(str(error))
            self._report(messages.Superseded(self.order.id, str(error)))
            return None
        except Exception as error:  # Whatever it is, it is logged, told and tried again.
            return self._after_failure(error, began)
        if self._stalled:  # A server that comes and goes must not fill the screen with warnings.
            doubled = 2 * self._unreported_seconds + 1
            self._unreported_seconds = min(doubled, _LONGEST_UNREPORTED_SECONDS)
        self.heartbeat.failures, self.blocked, self._stalled = 0, False, False
        self._logged_problem = None
        self._report(messages.CaughtUp(self.order.id))
        return None if done else pause

    def _pause(self) -> float:
        """Points wait for a fuller batch. A copy of the checkpoints is seen to meanwhile."""
        until = time.monotonic() + POLL_SECONDS
        while self._delivery and self._beside_training:
            seconds = self._delivery.keep_saving()
            if time.monotonic() + seconds >= until or self._wake.wait(seconds):
                break
        return max(0, until - time.monotonic())

    def _take_lock(self) -> bool:
        """Take the run's shipper lock; return False while another shipper has it."""
        if self._lock is None:
            self._lock = self._folder.lock("shipper")
            if self._lock and self._delivery and self._delivery.is_overtaken():
                self._close_delivery()
        if self._lock is None:
            with suppress(FileNotFoundError):  # The other's progress is ours too.
                touched = self._folder.receipt.stat().st_mtime_ns
                if touched != self._receipt_touched:
                    self._receipt_touched = touched
                    self.heartbeat.beat()
        return self._lock is not None

    def _close_delivery(self) -> None:
        """Wait for its upload, which must not overwrite a later one."""
        delivery, self._delivery = self._delivery, None
        if delivery:
            delivery.close()

    def _unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def _work(self) -> bool:
        """One round's work; return whether the job is done."""
        folder, task = self._folder, self.order.task
        if self.order.takeover:
            with self._loading_mlflow():
                from trackstop.shipper.worker.takeover import KeyLookup

                lookup = KeyLookup(self._context, self.order.takeover)
            lookup.carry_out()
            return True
        if task == "fetch":
            with self._loading_mlflow():
                from trackstop.shipper.worker.fetch import fetch_best
            fetch_best(self._context, self.order.run_id or "")
            return True
        if task == "follow" and folder.journal.exists() and folder.start() is None:
            return not folder.is_training()  # A full disk holds the first record back.
        is_delivered = folder.start() is None or folder.delivered_history() is not None
        done = is_delivered or self._deliver()
        if done:
            folder.clean_up()
        return done

    def _deliver(self) -> bool:
        """Send what the journal holds; return whether the job has no more to wait for."""
        if self._delivery is None:
            with self._loading_mlflow():
                from trackstop.shipper.worker.delivery import Delivery

                self._delivery = Delivery(self._context)
        if self._orphaned and os.getppid() != self.order.trainer_pid:
            self._rounds_since_trainer_died += 1
        ended = self._delivery.advance(self._between_requests, lambda: self._beside_training)
        # A run that goes on although its trainer is dead has been resumed, and has a new shipper.
        if ended or self.order.task == "deliver" or self._rounds_since_trainer_died > 1:
            return True
        self._delivery.prepare_for_ending()
        return False

    @contextmanager
    def _loading_mlflow(self) -> Iterator[None]:
        """Import it as a step of the job, because the seconds that it takes count as progress.

        The block connects to the store, which imports more.
        """
        try:
            with self.heartbeat.computing():
                import trackstop.shipper.worker.delivery  # noqa: F401
            keep_send_buffers_short()
            yield
        finally:
            if not gc.isenabled():  # What has been loaded stays, so no collection need visit it.
                gc.freeze()
                gc.enable()

    def _between_requests(self) -> bool:
        """Return whether to go on. A backlog of points must not keep siblings from a live run."""
        if self._beside_training and self._delivery and time.monotonic() >= self._siblings_due:
            try:
                if curves := self._delivery.siblings():
                    self._report(messages.SiblingCurves(self.order.id, curves))
            except Exception as error:  # Without siblings nothing is pruned, and nothing is lost.
                self._log_failure(f"Cannot read the siblings: {failures.brief(error)}.", error)
            self._siblings_due = time.monotonic() + _SIBLING_SECONDS
        return not self._dropped

    def _after_failure(self, error: Exception, began: float) -> float | None:
        """Log and report a failure, and return the seconds until the next try, if any."""
        heartbeat, now = self.heartbeat, time.monotonic()
        first, silent_since = heartbeat.failures == 0, max(began, heartbeat.last)
        if first:
            self._failing_since = silent_since
        heartbeat.failed(now - silent_since)
        blocked, problem = failures.diagnose(error, self.order.uri)
        self._log_failure(problem, error)
        gone = failures.is_gone(error)
        if gone:  # Opening the run again finds out what has become of it.
            self._close_delivery()
        if not (self._delivery and self._delivery.is_uploading):
            self._unlock()  # `trackstop sync` may have a better password, or another store.
        if gone and first:
            return 0
        self.blocked, problem = blocked, self._log.pointing_here(problem)
        if blocked:
            self._report(messages.Blocked(self.order.id, problem))
            is_delivery = self.order.task in ("follow", "deliver")
            if is_delivery and failures.is_final(error) and not self._beside_training:
                return None  # The run stays on disk, for a sync once the cause has gone.
            return _BLOCKED_SECONDS
        lasted = now - self._failing_since
        # One quick failure is not worth a warning.
        if (not first or lasted > 1) and lasted >= self._unreported_seconds:
            self._stalled = True
        self._report(messages.Failing(self.order.id, problem, self._stalled))
        backoff = 0.05 * 2.0 ** min(heartbeat.failures, 10)
        return min(backoff, max(0.5, self.order.timeout / 5), 10)

    def _log_failure(self, problem: str, error: Exception) -> None:
        """Each try of a long outage fails alike, so a repeated failure is not logged again."""
        if self._lock and problem != self._logged_problem:
            self._logged_problem = problem
            self._log.error(f"{problem}\n{''.join(traceback.format_exception(error))}")

    def _on_work(self) -> None:
        self._show_progress(messages.Working(self.order.id))

    def _on_delivery(self) -> None:
        self._show_progress(messages.Delivered(self.order.id))

    def _show_progress(self, report: messages.Report) -> None:
        self._report(report)
        if self._lock:
            with suppress(OSError):  # For a shipper that waits for the lock.
                os.utime(self._folder.receipt)

    def _notify(self, text: str) -> None:
        self._log.info(text)
        self._report(messages.Notice(self.order.id, text))
