"""A run: the object of the `with` block, which wires the parts together."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from types import TracebackType
from typing import Any, Self

from trackstop.controllers.referee import Decision
from trackstop.errors import TrackstopError, require, require_choice, require_int
from trackstop.events import Event, Finished, Started, Stopped
from trackstop.journal.folder import RunFolder
from trackstop.journal.records import FORMAT
from trackstop.pytorch.ranks import Ranks, Weighted
from trackstop.pytorch.scalars import merged, scalar
from trackstop.pytorch.trainee import Trainee
from trackstop.result import Result
from trackstop.shipping.sync import sync_command
from trackstop.trainer import ending
from trackstop.trainer.audience import Audience
from trackstop.trainer.destination import Destination
from trackstop.trainer.logbook import Logbook
from trackstop.trainer.loop import Loop
from trackstop.trainer.setup import Setup
from trackstop.trainer.signals import Signals

_LARGEST_STEP = 2**63 - 1


class Run:
    """One training, as `track` returns it. Under torch.distributed, every rank has one."""

    def __init__(
        self, setup: Setup, to: Destination, audience: Audience, distributed: bool
    ) -> None:
        require_choice("distributed", distributed, (True, False))
        self._setup, self._to, self._audience = setup, to, audience
        self._distributed = distributed
        self._entered = self._open = self._finished_before = False
        self._logbook: Logbook | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._last_progress: dict[str, Any] | None = None
        self._result: Result | None = None

    def log(
        self,
        mapping: Mapping[str, Any] | None = None,
        /,
        *,
        step: int | None = None,
        **metrics: Any,
    ) -> None:
        """Record metrics, without judging them. Each key counts its own steps from 0.

        Values are numbers or one-element tensors on any device; a GPU is not waited for. After
        `step`, a key counts on from there. Under torch.distributed, rank 0's values are recorded.
        """
        if not self._open:
            raise self._outside("log")
        if mapping is not None:
            metrics = merged(mapping, metrics)
        for key, value in metrics.items():
            if type(value) is not float:
                metrics[key] = scalar(key, value)
        if step is not None:
            if not (
                (type(step) is int or isinstance(step, Integral)) and 0 <= step < _LARGEST_STEP
            ):
                require(False, "step", step, "a whole number of at least 0")
            step = int(step)
        if self._logbook and (points := self._logbook.points):
            points.add(step, metrics)

    def check(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> Decision:
        """Report one validation, which must include the monitor, and get the verdict on it.

        Outside `epochs`, each check also ends an epoch. Under torch.distributed every rank must
        call it, and the metrics are averaged; see `Weighted`.
        """
        return self._check(self._given("check", mapping, metrics))

    def _check(self, metrics: Mapping[str, Any], verdict: Sequence[Event] = ()) -> Decision:
        shares = {}
        for key, value in metrics.items():
            number, weight = (value.value, value.weight) if type(value) is Weighted else (value, 1)
            shares[key] = float(scalar(key, number)), weight
        if self._finished_before:
            return self._loop.standing.decision
        return self._loop.check(shares, verdict)

    def _check_judged(
        self, loss: float, judge: Callable[[dict[str, Any]], Sequence[Event]]
    ) -> Decision:
        """A check for the classic stopper, whose `judge` may keep its state in the dict it gets."""
        referee = self._setup.referee
        require(referee.mode == "min", "mode", referee.mode, "a run that minimises its monitor")
        metrics = self._given("check", {referee.monitor: loss})
        return self._check(metrics, () if self._finished_before else judge(self._loop.memo))

    def epochs(self, n: int) -> Iterator[int]:
        """Yield 0 to ``n - 1``, from the resumed epoch on, until a rule says stop."""
        self._given("epochs")
        require_int("n", n, 0)
        return self._loop.epochs(int(n))

    def _reach(self, epoch: int, limit: int | None) -> Decision:
        """`epochs` for the framework adapters, whose loops may have no limit or outlast a stop."""
        self._loop.reach(epoch, limit)
        return self._loop.standing.decision

    def restore_best(self) -> None:
        """Put the best weights into the model now, as leaving the block will. All ranks call it."""
        self._given("restore_best")
        if self._loop.standing.best is None:
            raise TrackstopError("There is no best to restore yet: no check has counted as one.")
        with self._signals.held():
            self._trainee.restore_best()

    def summary(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> None:
        """Record final figures, such as a test score after `restore_best`."""
        given = self._given("summary", mapping, metrics)
        figures = {key: float(scalar(key, value)) for key, value in given.items()}
        if self._logbook:
            self._logbook.summary(figures)

    @property
    def epoch(self) -> int:
        """The epoch in progress. After a resume, a plain loop starts from it."""
        return self._loop.epoch if self._entered else 0

    @property
    def result(self) -> Result:
        """What happened. It is there once the block has been left, also by an exception."""
        if self._result is None:
            raise TrackstopError("run.result is there after the `with` block; read it outside.")
        return self._result

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and counters as plain data, for a checkpoint that is not trackstop's.

        Only rank 0's can be loaded. It holds no weights.
        """
        if self._last_progress is None:
            self._given("state_dict")
        progress = self._last_progress or self._loop.state_dict()
        bookmark = self._logbook and self._logbook.bookmark()
        return {"format": FORMAT, "bookmark": bookmark, "progress": progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before the block is entered: go on with the run of `state_dict`, even if it had ended."""
        if self._entered or self._to.resume is not None:
            raise TrackstopError("Load the state before the `with` block, and leave resume= out.")
        require(state["format"] <= FORMAT, "state", state["format"], "it to a later trackstop")
        self._loaded = state

    def __enter__(self) -> Self:
        if self._entered:
            raise TrackstopError("A run can be entered once: call ts.track(...) again for another.")
        self._pid, self._hooks = os.getpid(), ExitStack()
        with ExitStack() as resources:
            self._ranks = Ranks(self._distributed)
            resources.callback(self._ranks.close)
            self._signals = Signals(by_agreement=self._ranks.world > 1)
            self._signals.install()
            resources.callback(self._signals.uninstall)
            self._folder, self._finished_before = self._ranks.from_lead(
                lambda: self._open_logbook(resources)
            )
            self._resources = resources.pop_all()
        try:
            self._start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if os.getpid() != self._pid:  # A forked child is leaving its parent's block.
            return
        since, failure = time.monotonic(), None
        with self._resources:
            try:
                with self._signals.held():
                    failure = self._end(error)
                if self._logbook:
                    self._logbook.await_delivery(since)
            finally:
                self._result = self._logbook.result() if self._logbook else self._result
            if error is None:
                self._result = self._ranks.from_lead(lambda: self._result)
        if self._entered:
            self._audience.tell(Finished(self.result))
        if failure:
            raise failure

    def _open_logbook(self, resources: ExitStack) -> tuple[RunFolder, bool]:
        bookmark = self._loaded and self._loaded["bookmark"]
        self._logbook = logbook = Logbook(self._to, self._setup.start_record(), bookmark)
        resources.callback(logbook.close)
        self._audience.show(sync_command(logbook.folder.path.parent))
        return logbook.folder, logbook.finished

    def _start(self) -> None:
        setup, ranks, resumable = self._setup, self._ranks, self._to.resume is not None
        self._trainee = trainee = Trainee(
            setup.model,
            setup.optimizers,
            setup.extras,
            ranks,
            self._folder.path,
            resumable=resumable,
        )
        self._resources.callback(trainee.close)
        self._loop = loop = Loop(
            setup, trainee, ranks, self._logbook, self._audience, self._signals, resumable=resumable
        )
        self._entered = True
        if self._finished_before:
            end = ranks.from_lead(lambda: self._logbook.ending if self._logbook else {})
            stopped = Stopped(end["reason"], end["message"])
            loop.standing = replace(loop.standing, best=trainee.recall_best(), stopped=stopped)
            if loop.standing.best:
                trainee.restore_best()
        else:
            loop.attach(self._hooks)
            if progress := self._loaded["progress"] if self._loaded else trainee.restore_state():
                loop.load_state_dict(progress, trainee.recall_best())
            if self._loaded:  # Whoever loads a stopped run wants more of it; the rules judge anew.
                loop.standing = replace(loop.standing, stopped=None)
        if self._logbook:
            self._logbook.ship()
        self._open = True
        self._audience.tell(
            Started(self._to.name, setup.referee.monitor, setup.referee.mode, loop.epoch)
        )

    def _end(self, error: BaseException | None) -> TrackstopError | None:
        """Record the ending; return the error to raise if the best weights could not be saved."""
        fields: dict[str, Any] = {}
        failure = None
        try:
            if self._open and not self._finished_before:
                self._last_progress = self._loop.state_dict()
            self._open = False
            self._audience.hush()
            self._hooks.close()
            if error is None:
                stopped, fields, failure = self._conclude()
        except BaseException as late:
            error = late
            raise
        finally:
            if error is not None:
                stopped = ending.cut_short(error, self._signals.terminating)
            if self._entered:
                self._trainee.flush()
            self._result = Result(stopped.reason, stopped.message)
            if self._logbook:
                self._logbook.end(stopped.reason, stopped.message, **fields)
        return failure

    def _conclude(self) -> tuple[Stopped, dict[str, Any], TrackstopError | None]:
        """The loop is over: restore the best weights and package them."""
        loop, trainee, register = self._loop, self._trainee, self._setup.register
        stopped, best = self._setup.referee.ending(loop.standing), loop.standing.best
        fields: dict[str, Any] = {}
        if best:
            trainee.restore_best()
        if self._finished_before:
            return stopped, fields, None
        if best:
            trainee.gather_best(best)
        if self._logbook:
            self._logbook.last_points()
            ending.warn_if_non_finite(stopped, best)
        if register and loop.packager and best:
            fields = ending.package(loop.packager, register.name, trainee, self._folder, stopped)
        elif loop.packager and stopped.reason != "non_finite":
            fields = ending.not_registered("No check counted, so there is no best: call run.check.")
        trainee.flush()
        if best and (
            why := self._ranks.from_lead(lambda: trainee.unsaved and str(trainee.unsaved))
        ):
            return (
                Stopped("error", "The best weights could not be written."),
                {},
                ending.unsaved(why, best),
            )
        return stopped, fields, None

    def _given(
        self, method: str, mapping: object = None, metrics: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        if not self._open:
            raise self._outside(method)
        return merged({} if mapping is None else mapping, metrics or {})

    def _outside(self, method: str) -> TrackstopError:
        hint = " For a test score, call run.restore_best() there first." * (method == "summary")
        return TrackstopError(f"Call run.{method}() inside `with ts.track(...) as run:`.{hint}")
