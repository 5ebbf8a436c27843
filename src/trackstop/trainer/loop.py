"""A run in progress on one rank: its checks and epochs, and where they stand."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trackstop.controllers.referee import Best, Decision
from trackstop.events import Checked, EpochStarted, Event
from trackstop.pytorch.packaging import Packager
from trackstop.pytorch.ranks import Ranks, average
from trackstop.pytorch.rates import Rates
from trackstop.pytorch.trainee import Trainee
from trackstop.trainer.audience import Audience
from trackstop.trainer.logbook import Logbook
from trackstop.trainer.setup import Setup
from trackstop.trainer.signals import Signals, Terminated

_log = logging.getLogger("trackstop")


class Loop:
    """Takes each check through the controllers, and acts on what they decide.

    Attributes:
        standing: What the controllers remember.
        epoch: The epoch in progress.
        memo: The state of a stopper outside the run, to be saved with the run's.
        packager: On rank 0, if the model is to be registered.
    """

    def __init__(
        self,
        setup: Setup,
        trainee: Trainee,
        ranks: Ranks,
        logbook: Logbook | None,
        audience: Audience,
        signals: Signals,
        *,
        resumable: bool,
    ) -> None:
        self._setup, self._trainee, self._ranks = setup, trainee, ranks
        self._logbook, self._audience, self._signals = logbook, audience, signals
        self._resumable = resumable
        self.standing = setup.referee.start()
        self.epoch = 0
        self.memo: dict[str, Any] = {}
        self.packager: Packager | None = None
        self._rates = Rates(setup.optimizers, setup.decay, audience.tell)
        self._looped = 0  # Epochs that `epochs` has finished.
        self._limit: int | None = None
        self._before_loop: dict[str, Any] | None = None
        self._began = time.monotonic()
        self._siblings: dict[str, list[float]] = {}
        self._terminating = self._told_of_inputs = False

    def attach(self, hooks: ExitStack) -> None:
        """Install the hooks on model and optimizers; closing `hooks` removes them."""
        setup = self._setup
        if setup.register and self._ranks.lead:
            self.packager = Packager(setup.model, setup.register)
            hooks.callback(self.packager.close)
        hooks.callback(self._rates.detach)
        self._rates.attach()
        hooks.callback(setup.regularization.detach)
        setup.regularization.attach()
        setup.regularization.set_epoch(0)
        saved = setup.extras.values()
        for scheduler in self._rates.strays if self._resumable and self._ranks.lead else ():
            if not any(getattr(extra, "scheduler", extra) is scheduler for extra in saved):
                _log.warning(
                    "trackstop: a resume would restart your %s from its first step. Pass it in "
                    "state=, or in decay= to have it stepped for you.",
                    type(scheduler).__name__,
                )

    def state_dict(self) -> dict[str, Any]:
        """The progress so far, as plain data."""
        points = self._logbook and self._logbook.points
        if points:
            points.flush()
        return {
            "standing": self._setup.referee.dump(self.standing),
            "epoch": self.epoch,
            "memo": dict(self.memo),
            "looped": self._looped,
            "elapsed": time.monotonic() - self._began,
            "steps": dict(points.steps) if points else {},
            "rates": self._rates.state_dict(),
            "inputs": self.packager and self.packager.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any], best: Best | None) -> None:
        """Undo `state_dict`. `best` is the check whose weights are at hand."""
        self.standing = replace(self._setup.referee.load(state["standing"]), best=best)
        self.epoch, self._looped = state["epoch"], state["looped"]
        self.memo = dict(state["memo"])
        self._began = time.monotonic() - state["elapsed"]
        if self._logbook and self._logbook.points:
            self._logbook.points.steps.update(state["steps"])
        self._rates.load_state_dict(state["rates"])
        if self.packager and state["inputs"]:
            self.packager.load_state_dict(state["inputs"])
        self._setup.regularization.set_epoch(self.epoch)

    def epochs(self, limit: int) -> Iterator[int]:
        """Yield the epochs that are left, and close each when the next is asked for."""
        if self._limit is None:
            # Checks so far were a baseline before the loop, and no epochs after all.
            if self._before_loop and not self._rates.has_stepped:
                self._rates.load_state_dict(self._before_loop)
            self._trainee.restore_random_state()
        elif limit <= min(self._limit, self._looped):
            _log.warning(
                "trackstop: epochs(%d) yields nothing, because %d epochs are done. A later call "
                "counts on from there: pass the total.",
                limit,
                self._looped,
            )
        self._limit = limit
        if self._logbook:
            self._logbook.epochs(limit)
        while self._looped < limit and self.standing.stopped is None:
            self._begin_epoch(self._looped, limit)
            yield self.epoch
            with self._signals.held():
                self._looped += 1
                self._end_epoch()

    def reach(self, epoch: int, limit: int | None) -> None:
        """Follow a loop that a framework owns into `epoch`, closing the one before."""
        self._limit = sys.maxsize if limit is None else limit
        if self._logbook and limit is not None:
            self._logbook.epochs(limit)
        if epoch >= self._looped:  # Here it counts the epochs begun.
            if self._looped:
                with self._signals.held():
                    self._end_epoch()
            self._looped = epoch + 1
            self._begin_epoch(epoch, limit)

    def check(
        self, shares: Mapping[str, tuple[float, float]], verdict: Sequence[Event] = ()
    ) -> Decision:
        """Judge one validation, given this rank's value and weight for each metric."""
        if self._terminating:
            raise Terminated
        with self._signals.held():
            regularization = self._setup.regularization.metrics()
            metrics, context = self._agree(shares, verdict)
            self.standing, events, cuts = self._setup.referee.step(
                self.standing, metrics, self.epoch, **context
            )
            checked, best = events[0], self.standing.best
            assert isinstance(checked, Checked)
            is_best = self.standing.is_best
            if self._logbook:
                self._logbook.check(checked, is_best, regularization)
            if best and is_best:
                self._trainee.keep_best(best)
            self._audience.tell(*events)
            if best and any(cut.rewind for cut in cuts):
                self._trainee.restore_best()
            self._rates.after_check(checked.value, cuts)
            self._warn_of_unknown_inputs()
            if self._limit is None:
                self._end_plain_epoch()
            else:
                self._heed()
        return self.standing.decision

    def _agree(
        self, shares: Mapping[str, Any], verdict: Sequence[Event]
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """The metrics and the context of a check, the same on every rank."""
        left = math.inf if self._limit is None else self._limit - 1 - self.epoch
        mine: dict[str, Any] = {
            "verdict": verdict,
            "rates": self._rates.trained(),
            "drops_left": self._rates.drops_left(left),
            "elapsed": time.monotonic() - self._began,
            "siblings": self._logbook.new_siblings() if self._logbook else {},
        }
        everyone = self._ranks.gather((shares, mine))
        context = everyone[0][1]
        self._siblings |= context["siblings"]
        context["siblings"] = [curve for curve in self._siblings.values() if curve]
        return average([share for share, _ in everyone]), context

    def _heed(self) -> None:
        """Take up, on every rank, a listener's stop or a SIGTERM on any."""
        wishes = self._ranks.gather((self._audience.stop, self._signals.terminating))
        self._terminating = any(terminating for _, terminating in wishes)
        stop = next((stop for stop, _ in wishes if stop), None)
        if stop and self.standing.stopped is None:
            self.standing = replace(self.standing, stopped=stop)
            self._audience.tell(stop)

    def _begin_epoch(self, epoch: int, limit: int | None) -> None:
        self.epoch = epoch
        self._setup.regularization.set_epoch(epoch)
        self._audience.tell(EpochStarted(epoch, limit))

    def _end_plain_epoch(self) -> None:
        if self._before_loop is None:
            self._before_loop = self._rates.state_dict()
        self.epoch += 1
        self._setup.regularization.set_epoch(self.epoch)
        self._end_epoch()

    def _end_epoch(self) -> None:
        self._rates.after_epoch()
        self._heed()
        if self._resumable:
            following = self.epoch if self._limit is None else self._looped
            self._trainee.keep_state(self.state_dict() | {"epoch": following})
        if self._terminating:
            raise Terminated

    def _warn_of_unknown_inputs(self) -> None:
        if self.packager and not self._told_of_inputs:
            self._told_of_inputs = True
            if problem := self.packager.missing_inputs():
                _log.warning("trackstop: the model cannot be registered so far. %s", problem)
