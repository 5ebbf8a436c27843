"""A run's parts on one rank: opening them when the block is entered, and closing them."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trackstop.checkpoints.manager import Trainee
from trackstop.errors import TrackstopError
from trackstop.events import Finished, Result, Started, Stopped
from trackstop.journal.folder import RunFolder
from trackstop.journal.records import FORMAT
from trackstop.model.ranks import Ranks
from trackstop.run import ending
from trackstop.run.listeners import Audience
from trackstop.run.loop import Loop
from trackstop.run.recorder import Logbook
from trackstop.run.signals import Signals
from trackstop.run.store_options import Destination
from trackstop.run.training_options import Setup
from trackstop.shipper.sync import sync_command

_log = logging.getLogger("trackstop")


class Training:
    """Everything that exists between `open` and `close`.

    Attributes:
        logbook: On rank 0 only.
        result: The outcome, after `close`.
    """

    loop: Loop
    trainee: Trainee

    def __init__(
        self,
        setup: Setup,
        to: Destination,
        audience: Audience,
        loaded: Mapping[str, Any] | None,
        *,
        distributed: bool,
    ) -> None:
        """Take hold of the run's folder. `loaded` is an earlier `state_dict`."""
        self._setup, self._to, self._audience, self._loaded = setup, to, audience, loaded
        self.logbook: Logbook | None = None
        self.result: Result | None = None
        self._hooks = ExitStack()
        self._started = False
        self._last_progress: dict[str, Any] | None = None
        with ExitStack() as resources:
            self._ranks = Ranks(distributed)
            resources.callback(self._ranks.close)
            self.signals = Signals(by_agreement=self._ranks.world > 1)
            self.signals.install()
            resources.callback(self.signals.uninstall)
            self._folder, self._earlier_ending = self._ranks.from_lead(
                lambda: self._hold(resources)
            )
            self._resources = resources.pop_all()

    @property
    def finished_before(self) -> bool:
        """Whether the resume key's run had finished, so that nothing is trained."""
        return self._earlier_ending is not None

    def open(self) -> None:
        """Restore what a resume has, install the hooks and start delivery."""
        setup, ranks, resumable = self._setup, self._ranks, self._to.resume is not None
        held = (setup.model, setup.optimizers, setup.extras)
        self.trainee = Trainee(*held, ranks, self._folder.path, resumable=resumable)
        self._resources.callback(self.trainee.close)
        parts = (self.trainee, ranks, self.logbook, self._audience, self.signals)
        self.loop = Loop(setup, *parts, resumable=resumable)
        self._restore()
        if self.logbook:
            self.logbook.ship()
        self._started = True
        controllers = setup.controllers
        self._audience.tell(
            Started(self._to.name, controllers.monitor, controllers.mode, self.loop.epoch)
        )

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and its progress, now or as it ended."""
        progress = self._last_progress or self.loop.state_dict()
        bookmark = self.logbook and self.logbook.bookmark()
        return {"format": FORMAT, "bookmark": bookmark, "progress": progress}

    def close(self, error: BaseException | None) -> None:
        """Record the ending and wait for its delivery. After an error no rank waits for others."""
        since = time.monotonic()
        with self._resources:
            if error is not None:
                self.signals.mute_children()
            try:
                with self.signals.held():
                    failure = self._end(error)
                if self.logbook:
                    self.logbook.await_delivery(since)
            finally:
                if self.logbook and self.logbook.ending:
                    self.result = self.logbook.result()
            if error is None:
                self.result = self._ranks.from_lead(lambda: self.result)
        if self._started and self.result:
            self._audience.tell(Finished(self.result))
        if failure:
            raise failure

    def _hold(self, resources: ExitStack) -> tuple[RunFolder, Stopped | None]:
        bookmark = self._loaded["bookmark"] if self._loaded else None
        self.logbook = logbook = Logbook(self._to, self._setup.start_record(), bookmark)
        resources.callback(logbook.close)
        self._audience.show(sync_command(logbook.folder.path.parent))
        end = logbook.ending if logbook.finished else None
        return logbook.folder, Stopped(end["reason"], end["message"]) if end else None

    def _restore(self) -> None:
        loop, trainee = self.loop, self.trainee
        if self.finished_before:
            best = trainee.recall_best()
            loop.standing = replace(loop.standing, best=best, stopped=self._earlier_ending)
            if best:
                trainee.restore_best()
            if self.logbook:
                _log.warning(
                    "trackstop: the run with resume=%r has finished, so nothing is trained or "
                    "recorded: this is its result. To train again, use another key.",
                    self._to.resume,
                )
            return
        loop.attach(self._hooks)
        if progress := self._loaded["progress"] if self._loaded else trainee.restore_state():
            loop.load_state_dict(progress)

    def _end(self, error: BaseException | None) -> TrackstopError | None:
        """Record the ending; return the error to raise if the best weights could not be saved."""
        fields: dict[str, Any] = {}
        failure = None
        try:
            with self._hooks:
                self._audience.hush()
                if self._started and not self.finished_before:
                    self._last_progress = self.loop.state_dict()
            if error is None:
                stopped, fields = self._conclude()
                error = failure = self._unsaved()
        except BaseException as late:
            error = late
            raise
        finally:
            if error is not None:
                # torchrun sends SIGTERM to the others when a rank fails, which is no interruption.
                terminated = self.signals.terminating and self._ranks.world == 1
                stopped, fields = ending.cut_short(error, terminated), {}
            self._record(stopped, fields)
        return failure

    def _record(self, stopped: Stopped, fields: Mapping[str, Any]) -> None:
        self.result = Result(stopped.reason, stopped.message)
        try:
            if self._started:
                self.trainee.flush()
        finally:  # A further Ctrl-C gives up the write, but not the record.
            if self.logbook:
                self.logbook.end(stopped.reason, stopped.message, **fields)

    def _conclude(self) -> tuple[Stopped, dict[str, Any]]:
        """The loop is over: restore the best weights and package them."""
        loop, trainee, register = self.loop, self.trainee, self._setup.register
        stopped, best = self._setup.controllers.ending(loop.standing), loop.standing.best
        trainee.discard_unfinished()
        if best:
            trainee.restore_best()
        if best and not self.finished_before:
            trainee.gather_best(best)
        if self.finished_before or not self.logbook:
            return stopped, {}
        self.logbook.last_points()
        ending.warn_if_non_finite(stopped, best)
        if register and loop.packager and best:
            packager = loop.packager
            return stopped, ending.package(packager, register.name, trainee, self._folder, stopped)
        if register and stopped.reason != "non_finite":
            why = "No check counted, so there is no best: call run.check."
            return stopped, ending.not_registered(why)
        return stopped, {}

    def _unsaved(self) -> TrackstopError | None:
        trainee, best = self.trainee, self.loop.standing.best
        trainee.flush()
        why = self._ranks.from_lead(lambda: trainee.unsaved and str(trainee.unsaved))
        return ending.unsaved(str(why), best) if best and why else None
