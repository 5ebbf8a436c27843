"""A run in progress on one rank: its checks and epochs, and where they stand."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trackstop.checkpoints.manager import Trainee
from trackstop.controllers.combined import Decision
from trackstop.events import Checked, EpochStarted, Event
from trackstop.model.observer import CallObserver
from trackstop.model.ranks import Ranks, average
from trackstop.optim.rates import Rates
from trackstop.run.listeners import Audience
from trackstop.run.recorder import Logbook
from trackstop.run.registration import Registration
from trackstop.run.settings import as_chosen, note_journey
from trackstop.run.signals import Signals, Terminated
from trackstop.run.training_options import Setup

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
        self.standing = setup.controllers.start()
        self.epoch = 0
        self.memo: dict[str, Any] = {}
        self.packager: Registration | None = None
        self._rates = Rates(setup.optimizers, setup.decay, audience.tell)
        self._looped = 0  # Epochs that `epochs` has finished.
        self._limits: list[int] = []  # That of each call of `epochs`.
        self._in_epoch = False
        self._outside = 0  # Checks outside those calls, such as a baseline before the loop.
        # After a resume the script runs again up to its loop: the progress that awaits it there,
        # and how many checks it will repeat on the way.
        self._awaiting: Mapping[str, Any] | None = None
        self._repeats = 0
        self._before_loop: dict[str, Any] | None = None
        self._began = time.monotonic()
        self._siblings: dict[str, list[float]] = {}
        self._terminating = False

    def attach(self, hooks: ExitStack) -> None:
        """Install the hooks on model and optimizers; closing `hooks` removes them."""
        setup = self._setup
        observer = CallObserver(setup.model)
        hooks.callback(observer.close)
        if setup.register and self._ranks.lead:
            self.packager = Registration(setup.model, setup.register, observer)
        for optimizer in setup.optimizers:
            hooks.callback(note_journey, optimizer, as_chosen(optimizer))
        hooks.callback(self._rates.detach)
        self._rates.attach()
        hooks.callback(setup.regularization.detach)
        setup.regularization.attach(observer)
        setup.regularization.set_epoch(0)
        if self._resumable and self._ranks.lead:
            setup.warn_of_unsaved(self._rates.strays)

    def state_dict(self) -> dict[str, Any]:
        """The progress so far, as plain data."""
        points = self._logbook.points if self._logbook else None
        return {
            "standing": self._setup.controllers.dump(self.standing),
            "stop": self._setup.stop_params,
            "epoch": self.epoch,
            "looped": self._looped,
            "limits": list(self._limits),
            "outside": self._outside,
            "memo": dict(self.memo),
            "elapsed": time.monotonic() - self._began,
            "points": points.state_dict() if points else None,
            "rates": self._rates.state_dict(),
            "inputs": self.packager and self.packager.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Undo `state_dict`, with the best whose weights are at hand. New rules judge anew."""
        self.standing = replace(
            self._setup.controllers.load(state["standing"]), best=self._trainee.recall_best()
        )
        if not self._resumable or state["stop"] != self._setup.stop_params:
            self.standing = replace(self.standing, stopped=None)
        self.epoch, self._looped, self._outside = state["epoch"], state["looped"], state["outside"]
        self.memo = dict(state["memo"])
        self._began = time.monotonic() - state["elapsed"]
        self._rates.load_state_dict(state["rates"])
        if self.packager and state["inputs"]:
            self.packager.load_state_dict(state["inputs"])
        self._setup.regularization.set_epoch(self.epoch)
        if self._resumable and state["limits"] and self._awaiting is None:
            self._awaiting, self._repeats = state, state["outside"]
        else:
            self._catch_up(state)
            # A plain loop learns only from its next check that it had been stopped.
            self._repeats = int(self.standing.stopped is not None and not state["limits"])

    def epochs(self, limit: int) -> Iterator[int]:
        """Yield the epochs that are left, and close each when the next is asked for."""
        done = self._awaiting["limits"][len(self._limits) : -1] if self._awaiting else []
        if done[:1] == [limit]:  # An earlier phase, which was over before the resume.
            self._limits.append(limit)
            return
        self._enter_loop(limit)
        while self._looped < limit and self.standing.stopped is None:
            self._begin_epoch(self._looped, limit)
            yield self.epoch
            self._finish_looped_epoch()

    def reach(self, epoch: int, limit: int | None) -> None:
        """Follow a loop that a framework owns into `epoch`, closing the one before."""
        self._limits = [sys.maxsize if limit is None else limit]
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
        if self._repeats:
            self._repeats -= 1
            return self.standing.decision
        if self._awaiting:
            self._catch_up(self._awaiting)
        with self._signals.held():
            regularization = self._setup.regularization.metrics()
            metrics, context = self._agree(shares, verdict)
            self.standing, events, cuts = self._setup.controllers.step(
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
            if self.packager:
                self.packager.after_check()
            self._outside += not self._in_epoch
            if self._limits:
                self._heed()
            else:
                self._end_plain_epoch()
        return self.standing.decision

    def _agree(
        self, shares: Mapping[str, Any], verdict: Sequence[Event]
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """The metrics and the context of a check, the same on every rank."""
        left = self._limits[-1] - 1 - self.epoch if self._limits else math.inf
        mine: dict[str, Any] = {
            "verdict": verdict,
            "rates": self._rates.trained(),
            "drops_left": self._rates.drops_left(left),
            "elapsed": time.monotonic() - self._began,
            "siblings": self._logbook.new_siblings() if self._logbook else {},
        }
        everyone = self._ranks.gather("run.check", (shares, mine))
        context = everyone[0][1]
        self._siblings |= context["siblings"]
        context["siblings"] = [curve for curve in self._siblings.values() if curve]
        return average([share for share, _ in everyone]), context

    def _heed(self) -> None:
        """Take up, on every rank, a listener's stop or a SIGTERM on any."""
        wishes = self._ranks.gather(
            "the end of a check or epoch", (self._audience.stop, self._signals.terminating)
        )
        self._terminating = any(terminating for _, terminating in wishes)
        stop = next((stop for stop, _ in wishes if stop), None)
        if stop and self.standing.stopped is None:
            self.standing = replace(self.standing, stopped=stop)
            self._audience.tell(stop)

    def _catch_up(self, state: Mapping[str, Any]) -> None:
        self._awaiting, self._repeats = None, 0
        if self._logbook and self._logbook.points and state["points"]:
            self._logbook.points.load_state_dict(state["points"])

    def _enter_loop(self, limit: int) -> None:
        first, resumed = not self._limits, self._awaiting is not None
        if resumed:  # Once more, since the script has run its preparations on the restored state.
            with self._signals.held():
                self.load_state_dict(self._trainee.restore_state(at_loop=True) or {})
        self._limits.append(limit)
        if self._in_epoch:  # The last loop was left with `break`.
            self._finish_looped_epoch()
        if self._logbook:
            self._logbook.epochs(limit)
        if first and self._before_loop:  # The checks so far were a baseline, and no epochs.
            if not self._rates.has_stepped:
                self._rates.load_state_dict(self._before_loop)
            with self._signals.held():
                self._save()
        if not (first or resumed) and (limit <= self._looped or self.standing.stopped):
            _log.warning(
                "trackstop: epochs(%d) yields nothing. A later call goes on from the %d epochs "
                "that are done, and not at all after a stop: pass the total, or start a new run.",
                limit,
                self._looped,
            )

    def _finish_looped_epoch(self) -> None:
        with self._signals.held():
            self._looped, self._in_epoch = self._looped + 1, False
            self._end_epoch()

    def _begin_epoch(self, epoch: int, limit: int | None) -> None:
        self.epoch, self._in_epoch = epoch, True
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
        self._save()
        if self._terminating:
            raise Terminated

    def _save(self) -> None:
        if self._resumable:
            following = self._looped if self._limits else self.epoch
            self._trainee.keep_state(self.state_dict() | {"epoch": following})
