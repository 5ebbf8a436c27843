"""A run's life cycle on one rank: what happens when its block is entered, and when it is left."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trackstop.checkpoints.manager import CheckpointManager
from trackstop.errors import TrackstopError
from trackstop.events import Finished, Result, Started, Stopped
from trackstop.journal.folder import RunFolder
from trackstop.journal.records import FORMAT, Address
from trackstop.model.ranks import Ranks
from trackstop.run import afterwards, ending, strictness, surroundings
from trackstop.run.conclusion import Conclusion
from trackstop.run.listeners import Listeners
from trackstop.run.logbook import Logbook
from trackstop.run.loop import Loop
from trackstop.run.opening import OpenRun, open_run
from trackstop.run.progress import Progress, RunState, read_progress
from trackstop.run.recorder import Recorder
from trackstop.run.signals import Signals
from trackstop.run.store_options import StoreOptions
from trackstop.run.training_options import TrainingOptions
from trackstop.run.upkeep import Upkeep
from trackstop.shipper.sync import sync_command

_log = logging.getLogger("trackstop")


class Lifecycle:
    """Builds a run's parts and takes them down. Creating it takes hold of the run's folder.

    Args:
        training: What is trained.
        store: Where it is recorded.
        listeners: Who hears of it.
        restored: An earlier `state_dict` to go on from.
        distributed: Whether other ranks take part.

    Attributes:
        loop: Takes the checks and epochs, after `start`.
        logbook: Takes files, params and tags.
        finished_before: Whether the resume key's run had finished, so that nothing is trained.
        result: The outcome, after `close`.
        pid: The process that holds the run.
    """

    loop: Loop

    def __init__(
        self,
        training: TrainingOptions,
        store: StoreOptions,
        listeners: Listeners,
        restored: RunState | None,
        *,
        distributed: bool,
    ) -> None:
        self.result: Result | None = None
        self._training, self._store, self._listeners = training, store, listeners
        self.pid = os.getpid()
        self._restored = restored
        self._run: OpenRun | None = None  # On rank 0 only.
        self._upkeep: Upkeep | None = None
        self._hooks = ExitStack()
        self._started = self._packaging_failed = self._closed = False
        self._after_block = threading.Lock()
        self._final_progress: Progress | None = None
        with ExitStack() as resources:
            self._ranks = Ranks(distributed)
            resources.callback(self._ranks.close)
            self._signals = Signals(by_agreement=self._ranks.world > 1)
            self._signals.install()
            resources.callback(self._signals.uninstall)
            self._folder, self._earlier_stop = self._ranks.from_lead(lambda: self._open(resources))
            self._resources = resources.pop_all()
        self.finished_before = self._earlier_stop is not None
        self.logbook = Logbook(RunFolder(self._folder), self._recording, training, store.ignore)

    def start(self, *, has_block: bool) -> None:
        """Install the hooks, restore what a resume has, and start delivery.

        Args:
            has_block: False if a framework's callback opens and closes the run.
        """
        run, training, resumable = self._run, self._training, self._store.resume is not None
        recorder, shipper = (run.recorder, run.shipper) if run else (None, None)
        checkpoints = CheckpointManager(
            training.objects,
            self._ranks,
            self._folder,
            recorder,
            training.keep,
            resumable=resumable,
        )
        self._resources.callback(checkpoints.close)
        self.loop = Loop(
            options=training,
            ranks=self._ranks,
            signals=self._signals,
            listeners=self._listeners,
            checkpoints=checkpoints,
            recorder=recorder,
            logbook=self.logbook,
            shipper=shipper,
            resumable=resumable,
        )
        self._restore()
        if not self.finished_before:
            checkpoints.prepare()
        if run:
            is_open = run.history.end is None
            run.shipper.start(own_run=is_open or (not run.extend and run.folder.is_pending()))
        if run and recorder:
            self._upkeep = Upkeep(run, self._store, checkpoints, self._resources)
            recorder.before_progress = self._upkeep.before_progress
        surroundings.attach(run, self._store, self.logbook, self._hooks, has_block=has_block)
        self._started = True
        monitor, mode = training.controllers.monitor, training.controllers.mode
        epoch, step = self.loop.position.epoch, self.loop.axis.step
        self._listeners.notify(Started(self._store.name, monitor, mode, epoch, step))

    def state_dict(self) -> RunState:
        """The run's identity and its progress, now or as it ended."""
        progress = self._final_progress or self.loop.progress()
        return RunState(
            format=FORMAT,
            bookmark=self._run.bookmark() if self._run else None,
            progress={**progress, "tables": dict(self.logbook.table_rows)},
        )

    def require_own_process(self) -> None:
        """A forked child has a copy of the run, of which nothing would ever be written."""
        if os.getpid() != self.pid:
            raise TrackstopError(
                "This is a forked child of the process that holds the run, and what it records "
                "would be lost. Send the values to the parent, such as through a "
                "multiprocessing.Queue, and log or check them there."
            )

    def address(self) -> Address | None:
        """Where the run is in MLflow, if rank 0 gets to know that in time."""
        return self._run.shipper.address() if self._run else None

    def close(self, error: BaseException | None) -> None:
        """Record the ending and wait for its delivery. After an error no rank waits for others."""
        left_at = time.monotonic()
        with self._resources:
            self._resources.callback(setattr, self, "_closed", True)
            if error is not None:
                self._signals.ignore_dead_workers()
            try:
                with self._signals.deferred():
                    failure = self._end(error)
                if self._run:
                    self._run.shipper.wait(left_at)
            finally:
                self._read_result()
            if error is None:
                self.result, complaint = self._ranks.from_lead(self._verdict)
                if complaint and not failure:
                    failure = TrackstopError(complaint)
        if self._started and self.result:
            self._listeners.notify(Finished(self.result))
        if failure:
            raise failure

    @contextmanager
    def _recording(self) -> Iterator[Recorder | None]:
        self.require_own_process()
        run = self._run
        if run and run.recorder and self._closed:
            with self._after_block, afterwards.reopened(run, self._store) as recorder:
                yield recorder
        else:
            yield run.recorder if run else None

    def _open(self, resources: ExitStack) -> tuple[Path, Stopped | None]:
        """On rank 0. Return the run's folder, and how the run ended if it had finished before."""
        bookmark = self._restored["bookmark"] if self._restored else None
        run = self._run = open_run(self._store, self._training, bookmark, resources)
        self._listeners.add_display(sync_command(run.folder.path.parent))
        return run.folder.path, None if run.extend else self._standing_ending()

    def _standing_ending(self) -> Stopped | None:
        """On rank 0: how the run had ended, unless it has gone on since."""
        end = self._run.history.end if self._run else None
        return Stopped(end.reason, end.message) if end else None

    def _restore(self) -> None:
        if self._earlier_stop:
            self._take_earlier_result(self._earlier_stop)
            return
        self.loop.attach(self._hooks)
        if self._restored:
            self.loop.restore(read_progress(self._restored["progress"], self._restored["format"]))
        else:
            self.loop.resume()

    def _take_earlier_result(self, stop: Stopped) -> None:
        self.loop.checkpoints.forget_resume_point()
        self.loop.take_result_of(stop)
        if self._ranks.lead:
            _log.warning(
                "trackstop: the run with resume=%r has finished, so nothing is trained or "
                "recorded: this is its result. To train it on, %s. To train again, use another "
                "key.",
                self._store.key,
                "raise its limit or its patience"
                if self._store.extend
                else "pass ts.Resume(key, extend=True) with a higher limit",
            )

    def _end(self, error: BaseException | None) -> TrackstopError | None:
        """Record the ending; return the error to raise if the best weights could not be saved."""
        try:
            with self._hooks:
                self._listeners.end_live_display()
                if self._started and not self.finished_before:
                    self._final_progress = self.loop.progress()
                    if self._upkeep:
                        self._upkeep.mend_folder()
            if error is None:
                self._notice_unused_extension()
            if self._started and not self.finished_before:
                self._keep_last(error)
            conclusion = self._conclude() if error is None else self._cut_short(error)
            unsaved = self._unsaved_best() if error is None else None
        except BaseException as later_error:
            self._record(self._cut_short(later_error))
            raise
        self._record(self._cut_short(unsaved) if unsaved else conclusion)
        return unsaved

    def _notice_unused_extension(self) -> None:
        """A finished run that was to be extended stays as it was if there was nothing to train."""
        if self._store.extend and (stop := self._ranks.from_lead(self._standing_ending)):
            self.finished_before = True
            self._take_earlier_result(stop)

    def _keep_last(self, error: BaseException | None) -> None:
        """Save the last weights if they are wanted, or are all that the run has."""
        loop = self.loop
        is_all_there_is = loop.state.checks == 0 and not isinstance(error, Exception)
        if not (self._training.keep.last or is_all_there_is):
            return
        if error is None:
            loop.best_model.keep_last()
        elif not (self._standing_ending() or loop.checkpoints.is_sharded):
            try:
                loop.best_model.keep_last()
            except Exception as failure:  # After a fault of the device, they cannot be read.
                _log.warning("trackstop: the last weights are lost (%s).", type(failure).__name__)

    def _cut_short(self, error: BaseException) -> Conclusion:
        # torchrun sends SIGTERM to the others when a rank fails, which is no interruption.
        terminated = self._signals.terminating and self._ranks.world == 1
        return ending.cut_short(error, terminated=terminated)

    def _conclude(self) -> Conclusion:
        """The loop is over: restore the best weights and package them."""
        loop, run = self.loop, self._run
        stop, best = self._training.controllers.ending(loop.state), loop.state.best
        loop.best_model.finish(best, is_new=not self.finished_before)
        if run is None or run.recorder is None or self.finished_before:
            return Conclusion(stop)
        run.recorder.points.close()
        run.shipper.hurry()  # The last points travel while the model is packaged.
        ending.warn_if_non_finite(stop, best)
        return loop.best_model.package(run.folder, run.recorder, stop, best)

    def _unsaved_best(self) -> TrackstopError | None:
        checkpoints, best = self.loop.checkpoints, self.loop.state.best
        checkpoints.flush()
        error = checkpoints.write_error
        why = self._ranks.from_lead(lambda: str(error) if error else None)
        return ending.unsaved_best(best, why) if best and why else None

    def _record(self, conclusion: Conclusion) -> None:
        self.result = Result(conclusion.stop.reason, conclusion.stop.message)
        self._packaging_failed = conclusion.packaging_failed
        try:
            if self._started:
                self.loop.checkpoints.finish()
        finally:  # A further Ctrl-C gives up the write, but not the record.
            if run := self._run:
                if run.recorder and run.history.end:  # It was to be extended, and has not been.
                    run.recorder.points.close()
                    run.shipper.send_again()
                elif run.recorder:
                    fingerprint = self.loop.best_model.fingerprint if self._started else None
                    run.recorder.end(ending.end_record(run, conclusion, fingerprint))
                run.shipper.hurry()

    def _verdict(self) -> tuple[Result | None, str | None]:
        """The result, and the error that `strict` makes of it."""
        result, run = self.result, self._run
        if result is None or run is None or run.history.end is None:
            return result, None
        wants_version = self.finished_before and self._training.register is not None
        return strictness.verdict(
            run,
            self._store,
            result,
            packaging_failed=self._packaging_failed,
            is_rerun=wants_version,
        )

    def _read_result(self) -> None:
        run = self._run
        if run is None or run.history.end is None:
            return
        self.result = ending.result_of(run, run.history.end)
        on_disk = run.recorder is None or run.recorder.is_written
        if on_disk and not (self.result.synced or self._store.offline):
            ending.warn_of_pending(run)
