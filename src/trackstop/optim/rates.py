"""Applying decay, warm-up and schedulers to optimizers, and reporting every change of rate.

The training script may change the rates too, at any time. So each operation first compares the
optimizers' rates with those that were last applied, and adopts any difference.
"""

import copy
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trackstop.controllers.decay import (
    Cut,
    ExponentialDecay,
    LinearWarmup,
    PlateauDecay,
    Schedule,
    Scheduler,
)
from trackstop.events import Event, RateChanged
from trackstop.optim import schedulers
from trackstop.optim.groups import ParameterGroups
from trackstop.optim.horizons import Horizon
from trackstop.optim.rate_state import GroupRate, SavedRates
from trackstop.optim.steps import StepObserver

Decay: TypeAlias = ExponentialDecay | PlateauDecay | LinearWarmup | Schedule | LRScheduler
"""One item of `decay=`."""

_log = logging.getLogger("trackstop")
_STARTS_AT_ZERO = (
    "trackstop: the scheduler in decay= starts at a rate of 0 and is stepped once an epoch, so the "
    "first epoch learns nothing. If it counts optimizer steps, pass "
    "ts.Schedule(scheduler, every='step')."
)
_STEPPED_TWICE = (
    "trackstop: the %s in decay= is also stepped by your loop, so trackstop leaves the stepping "
    "to you. Remove your step() call, or the scheduler from decay=."
)
_CUTS_UNDONE = (
    "trackstop: your %s overwrites the learning rate, which undoes the cuts of decay=. Pass a "
    "scheduler in decay= instead of stepping it, and the two are combined."
)


@dataclass
class _Managed:
    """A scheduler in `decay`. trackstop steps it, unless the script turns out to do so."""

    scheduler: Scheduler
    every: str
    optimizer: Optimizer | None
    position: int = 0  # Where trackstop left it. At any other, the script has stepped it.
    stepped_by_user: bool = False
    before_first_step: Mapping[str, Any] | None = None  # The state of `Rates` at that moment.


class Rates:
    """The learning rates of a run's optimizers. Torch schedulers come wrapped in a `Schedule`."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        decay: Sequence[Decay],
        emit: Callable[[Event], object],
    ) -> None:
        self._optimizers, self._emit = optimizers, emit
        self._groups = ParameterGroups(optimizers)
        self._epoch_cuts = [item.cut for item in decay if isinstance(item, ExponentialDecay)]
        self._has_cuts = any(isinstance(item, ExponentialDecay | PlateauDecay) for item in decay)
        self._warmup = next((item for item in decay if isinstance(item, LinearWarmup)), None)
        self._managed = [
            _Managed(item.scheduler, item.every, schedulers.driven_by(item.scheduler, optimizers))
            for item in decay
            if isinstance(item, Schedule)
        ]
        self._rates: list[GroupRate] = []
        self._applied: list[float] = []  # Each rate's `applied`, to compare in one go at each step.
        self._last_trained: list[float] | None = None
        self._steps = [0 for _ in optimizers]  # Counted only for a warm-up or per-step scheduler.
        self._unsubscribe: Callable[[], None] | None = None
        self._warned_of_undone_cuts = False

    def attach(self, steps: StepObserver) -> None:
        """Start watching the optimizers, and set the first rate of a warm-up."""
        self._remember_positions()
        self._adopt_user_changes()
        self._apply("warmup")
        moments = [managed.every for managed in self._managed]
        if moments == ["epoch"] and not any(self._applied):
            _log.warning(_STARTS_AT_ZERO)
        counts_steps = self._warmup or "step" in moments
        self._unsubscribe = steps.subscribe(
            before=self._before_step,
            after=self._after_step if counts_steps else None,
            needed_by="the warm-up or per-step scheduler in decay=" if counts_steps else None,
        )

    def detach(self) -> None:
        """Stop watching. A warm-up that was cut short does not leave the rates low."""
        unsubscribe, self._unsubscribe = self._unsubscribe, None
        if unsubscribe is None:
            return
        unsubscribe()
        if self._warmup and self._groups.read_rates() == self._applied:
            self._groups.write_rates([rate.full for rate in self._rates])

    def trained(self) -> tuple[float, ...]:
        """The rates of the latest step; the present ones if there was none since the last call."""
        self._adopt_user_changes()
        rates = self._last_trained or self._applied
        self._last_trained = None
        return tuple(rates)

    def drops_left(self, epochs_left: float) -> int:
        """The drops that step schedules will still make."""
        drops = 0
        for managed in self._managed:
            steps_left = epochs_left if managed.every == "epoch" else math.inf
            drops += schedulers.drops_left(managed.scheduler, steps_left)
        return drops

    def after_check(self, value: float, cuts: Sequence[Cut]) -> None:
        """Step what is stepped at each check, and apply plateau cuts."""
        self._step_schedulers("check", value)
        self._cut(cuts)

    def after_epoch(self) -> None:
        """Step what is stepped each epoch, and apply exponential decay."""
        self._step_schedulers("epoch")
        self._cut(self._epoch_cuts)

    @cached_property
    def unmanaged_schedulers(self) -> list[Scheduler]:
        """The optimizers' schedulers that were not given as `decay`."""
        given = [managed.scheduler for managed in self._managed]
        return [each for each in schedulers.attached_to(self._optimizers) if each not in given]

    def state_dict(self) -> dict[str, Any]:
        """The state beyond the optimizers' own, with the keys of `SavedRates`."""
        self._adopt_user_changes()
        state = SavedRates(
            rates=[rate.saved() for rate in self._rates],
            steps=list(self._steps),
            schedulers=[managed.scheduler.state_dict() for managed in self._managed],
            stepped_by_user=[i for i, each in enumerate(self._managed) if each.stepped_by_user],
        )
        return dict(state)

    def load_state_dict(self, state: Mapping[str, Any], horizons: Sequence[Horizon] = ()) -> None:
        """Undo `state_dict`, and give the optimizers those rates, or those of longer `horizons`."""
        self._rates = [GroupRate.from_saved(saved) for saved in state["rates"]]
        self._steps = list(state["steps"])
        # Groups that were added on the way come back with a second load, at the script's loop.
        has_all_groups = len(self._rates) == len(self._groups.read_rates())
        pairs = zip(self._managed, state["schedulers"], strict=True)
        for index, (managed, saved) in enumerate(pairs):
            if has_all_groups:
                schedulers.cover_added_groups(managed.scheduler)
                managed.scheduler.load_state_dict(saved)
            managed.stepped_by_user = index in state["stepped_by_user"]
        self._groups.write_rates([rate.applied for rate in self._rates])
        self._applied = self._groups.read_rates()
        for horizon in horizons:
            if has_all_groups and horizon.was_overwritten:
                self._reschedule(horizon.catch_up)
        self._remember_positions()

    def _before_step(self, *_: object) -> None:
        self._adopt_user_changes()
        self._last_trained = self._applied

    def _after_step(self, optimizer: Optimizer) -> None:
        index = self._optimizers.index(optimizer)
        was_warming_up = self._warmup is not None and self._warmup.share(self._steps[index]) < 1
        self._steps[index] += 1
        self._adopt_user_changes()
        for managed in self._managed:
            due = managed.every == "step" and managed.optimizer is optimizer
            if due and not self._is_stepped_by_user(managed):
                if max(self._steps) == 1:
                    managed.before_first_step = copy.deepcopy(self.state_dict())
                self._step_scheduler(managed)
        if was_warming_up:
            self._apply("warmup")

    def _step_schedulers(self, moment: str, monitored: float = 0) -> None:
        self._adopt_user_changes()
        for managed in self._managed:
            if managed.every == moment and not self._is_stepped_by_user(managed):
                self._step_scheduler(managed, monitored)

    def _step_scheduler(self, managed: _Managed, monitored: float = 0) -> None:
        try:
            self._reschedule(lambda: schedulers.step(managed.scheduler, monitored))
        finally:
            managed.position = schedulers.position(managed.scheduler)

    def _reschedule(self, move_scheduler: Callable[[], None]) -> None:
        """Let a scheduler see rates without cuts or warm-up, and then put those back on top."""
        self._groups.write_rates([rate.scheduled for rate in self._rates])
        try:
            move_scheduler()
        finally:
            for rate, scheduled in zip(self._rates, self._groups.read_rates(), strict=True):
                rate.set_scheduled(scheduled)
            self._apply("scheduler")

    def _cut(self, cuts: Sequence[Cut]) -> None:
        for cut in cuts:
            for group, rate in enumerate(self._rates):
                rate.cut(cut, group)
            self._apply(cut.cause)

    def _apply(self, cause: str) -> None:
        """Give the optimizers their rates, and report it if that changes any."""
        pairs = zip(self._rates, self._warmup_shares(), strict=True)
        self._groups.write_rates([rate.full * share for rate, share in pairs])
        old, new = self._applied, self._groups.read_rates()  # A tensor rounds what it is given.
        self._applied = new
        for rate, applied in zip(self._rates, new, strict=True):
            rate.applied = applied
        if new != old:
            self._emit(RateChanged(tuple(old), tuple(new), cause))

    def _warmup_shares(self) -> list[float]:
        return [
            self._warmup.share(steps) if self._warmup else 1.0
            for optimizer, steps in zip(self._optimizers, self._steps, strict=True)
            for _ in optimizer.param_groups
        ]

    def _remember_positions(self) -> None:
        for managed in self._managed:
            managed.position = schedulers.position(managed.scheduler)

    def _is_stepped_by_user(self, managed: _Managed) -> bool:
        """Whether the script steps it. The first time that this is seen, hand it over."""
        if managed.stepped_by_user:
            return True
        if schedulers.position(managed.scheduler) == managed.position:
            return False
        before, managed.before_first_step = managed.before_first_step, None
        if before and max(self._steps) <= 2:
            # Both sides have made its first step. Go back, and make that step once.
            self.load_state_dict({**before, "steps": self._steps})
            self._step_scheduler(managed)
        managed.stepped_by_user = True
        _log.warning(_STEPPED_TWICE, type(managed.scheduler).__name__)
        return True

    def _adopt_user_changes(self) -> None:
        """Take over the rates and groups that the training script has changed or added."""
        if self._groups.read_rates() == self._applied:
            return
        for managed in self._managed:
            self._is_stepped_by_user(managed)
        old, new = self._applied, self._groups.read_rates()
        if old:
            self._adopt_changed_rates(new)
        del self._rates[len(new) :]
        for added in new[len(self._rates) :]:
            self._rates.append(GroupRate(scheduled=added, full=added, applied=added))
        self._applied = new
        if old and new != old:
            self._emit(RateChanged(tuple(old), tuple(new), "user"))
            if self._warmup:
                self._apply("warmup")

    def _adopt_changed_rates(self, new: Sequence[float]) -> None:
        theirs = self._user_schedulers() if self._has_cuts or self._warmup else []
        if self._has_cuts and not self._warned_of_undone_cuts:
            self._warn_if_cuts_undone(theirs, new)
        # A scheduler that multiplies the rate has multiplied the warm-up's share with it.
        includes_share = self._warmup and theirs and not any(map(schedulers.overwrites, theirs))
        for rate, applied, share in zip(self._rates, new, self._warmup_shares(), strict=False):
            if applied != rate.applied:
                rate.set_by_user(applied, full=applied / share if includes_share else applied)

    def _user_schedulers(self) -> list[Scheduler]:
        handed_over = [managed.scheduler for managed in self._managed if managed.stepped_by_user]
        return [*self.unmanaged_schedulers, *handed_over]

    def _warn_if_cuts_undone(self, theirs: Sequence[Scheduler], new: Sequence[float]) -> None:
        culprits = [type(each).__name__ for each in theirs if schedulers.overwrites(each)]
        pairs = zip(self._rates, new, strict=False)
        if not theirs and any(rate.scale < 1 and now > rate.applied for rate, now in pairs):
            culprits = ["loop"]
        if culprits:
            self._warned_of_undone_cuts = True
            _log.warning(_CUTS_UNDONE, culprits[0])
