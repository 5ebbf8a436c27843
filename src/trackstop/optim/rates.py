"""Applying decay, warm-up and schedulers to optimizers, and noticing every change of rate."""

import copy
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trackstop.controllers.decay import Cut, ExponentialDecay, LinearWarmup, PlateauDecay, Schedule
from trackstop.events import Event, RateChanged
from trackstop.optim import schedulers
from trackstop.optim.optimizers import bare, is_inner_step

_log = logging.getLogger("trackstop")


@dataclass
class _Rate:
    """One group's rate. Schedulers see only `scheduled`, so they cannot undo a cut or warm-up."""

    shown: float  # What the optimizer holds: `full` times the warm-up's share.
    full: float  # `scheduled` times `scale`, kept apart so that a floor is met exactly.
    scheduled: float
    scale: float = 1.0


class Rates:
    """The learning rates of a run's optimizers, with their groups in one sequence."""

    def __init__(
        self, optimizers: Sequence[Optimizer], decay: Sequence[Any], emit: Callable[[Event], Any]
    ) -> None:
        self._optimizers, self._emit = optimizers, emit
        self._cuts = [item.cut for item in decay if isinstance(item, ExponentialDecay)]
        self._warmup = next((item for item in decay if isinstance(item, LinearWarmup)), None)
        self._schedules = [item for item in decay if isinstance(item, Schedule)]
        self._decays = any(isinstance(i, ExponentialDecay | PlateauDecay) for i in decay)
        self._stepped_by_user: list[int] = []
        self._positions: list[int] = []
        self._before_first_step: dict[int, Any] = {}
        self._rates: list[_Rate] = []
        self._shown: list[float] = []
        self._steps = [0] * len(optimizers)
        self._trained: list[float] | None = None
        self._device_rates: dict[int, tuple[int, float]] = {}
        self._hooks: list[Any] = []
        self._warned = self.has_stepped = False

    def attach(self) -> None:
        """Start watching the optimizers, and set the first rate of a warm-up."""
        self._positions = [_position(schedule) for schedule in self._schedules]
        self._notice()
        self._show("warmup")
        if not any(self._shown) and [s.every for s in self._schedules] == ["epoch"]:
            _log.warning(
                "trackstop: the scheduler in decay= starts at a rate of 0 and is stepped once an "
                "epoch, so the first epoch learns nothing. If it counts optimizer steps, pass "
                "ts.Schedule(scheduler, every='step')."
            )
        per_step = self._warmup or any(s.every == "step" for s in self._schedules)
        for optimizer in self._optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(_eager(self._before_step)))
            if per_step:
                self._hooks.append(optimizer.register_step_post_hook(_eager(self._after_step)))

    def detach(self) -> None:
        """Remove the hooks. A warm-up that was cut short does not leave the rates low."""
        if self._hooks and self._warmup and self._read() == self._shown:
            self._write([rate.full for rate in self._rates])
        while self._hooks:
            self._hooks.pop().remove()

    def trained(self) -> tuple[float, ...]:
        """The rates of the latest step; the present ones if there was none since the last call."""
        self._notice()
        rates, self._trained = self._trained or self._shown, None
        return tuple(rates)

    def drops_left(self, epochs_left: float) -> int:
        """The drops that step schedules will still make."""
        return sum(
            schedulers.drops_left(member, epochs_left if schedule.every == "epoch" else math.inf)
            for schedule in self._schedules
            for member in schedulers.members(schedule.scheduler)
        )

    def after_check(self, value: float, cuts: Sequence[Cut]) -> None:
        """Step what is stepped at each check, and apply plateau cuts."""
        self._advance("check", cuts, value=value)

    def after_epoch(self) -> None:
        """Step what is stepped each epoch, and apply exponential decay."""
        self._advance("epoch", self._cuts)

    @cached_property
    def strays(self) -> list[Any]:
        """The optimizers' schedulers that were not given as `decay`."""
        held = [schedule.scheduler for schedule in self._schedules]
        return [s for s in schedulers.attached_to(self._optimizers) if s not in held]

    def state_dict(self) -> dict[str, Any]:
        """The state beyond the optimizers' own."""
        self._notice()
        return {
            "rates": [asdict(rate) for rate in self._rates],
            "steps": list(self._steps),
            "schedulers": [schedule.scheduler.state_dict() for schedule in self._schedules],
            "stepped_by_user": list(self._stepped_by_user),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Undo `state_dict`, and give the optimizers those rates."""
        self._rates = [_Rate(**rate) for rate in state["rates"]]
        self._steps, self._stepped_by_user = list(state["steps"]), list(state["stepped_by_user"])
        for schedule, saved in zip(self._schedules, state["schedulers"], strict=True):
            schedule.scheduler.load_state_dict(saved)
        self._positions = [_position(schedule) for schedule in self._schedules]
        self._write([rate.shown for rate in self._rates])
        self._shown = self._read()

    def _before_step(self, *_: Any) -> None:
        self._notice()
        self._trained, self.has_stepped = self._shown, True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_inner_step(optimizer):
            return
        index = self._optimizers.index(optimizer)
        warming = self._warmup is not None and self._warmup.share(self._steps[index]) < 1
        self._steps[index] += 1
        self._advance("step", (), only=optimizer)
        if warming:
            self._show("warmup")

    def _advance(
        self, moment: str, cuts: Sequence[Cut], value: float = 0, only: Optimizer | None = None
    ) -> None:
        self._notice()
        for index, schedule in enumerate(self._schedules):
            scheduler = schedule.scheduler
            due = schedule.every == moment and only in (None, bare(scheduler.optimizer))
            if not due or self._is_stepped_by_user(index):
                continue
            if moment == "step" and max(self._steps) == 1:
                self._before_first_step[index] = copy.deepcopy(self.state_dict())
            self._step_scheduler(index, value)
        for cut in cuts:
            for group, rate in enumerate(self._rates):
                lower = cut.apply(rate.full, group)
                rate.scale *= lower / rate.full if rate.full else cut.factor
                rate.full = lower
            self._show(cut.cause)

    def _step_scheduler(self, index: int, value: float = 0) -> None:
        scheduler = self._schedules[index].scheduler
        self._write([rate.scheduled for rate in self._rates])
        try:
            scheduler.step(*[value] * isinstance(scheduler, ReduceLROnPlateau))
        finally:
            for rate, scheduled in zip(self._rates, self._read(), strict=True):
                if scheduled != rate.scheduled:
                    rate.scheduled, rate.full = scheduled, scheduled * rate.scale
            self._positions[index] = _position(self._schedules[index])
            self._show("scheduler")

    def _is_stepped_by_user(self, index: int) -> bool:
        schedule = self._schedules[index]
        if index not in self._stepped_by_user and _position(schedule) != self._positions[index]:
            # A per-step scheduler has had its first step from both sides: take one back.
            if (before := self._before_first_step.pop(index, None)) and max(self._steps) <= 2:
                self.load_state_dict(before | {"steps": self._steps})
                self._step_scheduler(index)
            self._stepped_by_user.append(index)
            _log.warning(
                "trackstop: the %s in decay= is also stepped by your loop, so trackstop leaves the "
                "stepping to you. Remove your step() call, or the scheduler from decay=.",
                type(schedule.scheduler).__name__,
            )
        return index in self._stepped_by_user

    def _notice(self) -> None:
        """Take over whatever the training script has done to the rates."""
        old, new = self._shown, self._read()
        if new == old:
            return
        for index in range(len(self._schedules)):
            self._is_stepped_by_user(index)
        old, new = self._shown, self._read()
        theirs = self._by_user() if old and (self._decays or self._warmup) else []
        overwriting = (
            next(filter(schedulers.overwrites, theirs), None) if not self._warned else None
        )
        # A scheduler that multiplies has multiplied a warm-up's share too.
        multiplied = self._warmup and theirs and not any(map(schedulers.overwrites, theirs))
        undone = False
        for rate, now, share in zip(self._rates, new, self._shares(), strict=False):
            if now != rate.shown:
                undone |= rate.scale < 1 and now > rate.shown and not theirs
                rate.shown, rate.full = now, now / share if multiplied else now
                rate.scheduled = rate.full / rate.scale if rate.scale else rate.full
        self._rates[len(new) :] = []
        self._rates += [_Rate(now, now, now) for now in new[len(self._rates) :]]
        self._shown = new
        if not self._warned and ((overwriting and self._decays) or undone):
            self._warned = True
            _log.warning(
                "trackstop: %s overwrites the learning rate, which undoes the cuts of decay=. Pass "
                "a scheduler in decay= instead of stepping it, and the two are combined.",
                f"your {type(overwriting).__name__}" if overwriting else "your loop",
            )
        if old and new != old:
            self._emit(RateChanged(tuple(old), tuple(new), "user"))
            if self._warmup:
                self._show("warmup")

    def _by_user(self) -> list[Any]:
        return [*self.strays, *(self._schedules[i].scheduler for i in self._stepped_by_user)]

    def _shares(self) -> list[float]:
        return [
            self._warmup.share(steps) if self._warmup else 1.0
            for optimizer, steps in zip(self._optimizers, self._steps, strict=True)
            for _ in optimizer.param_groups
        ]

    def _show(self, cause: str) -> None:
        self._write([r.full * share for r, share in zip(self._rates, self._shares(), strict=True)])
        old, self._shown = self._shown, self._read()
        for rate, shown in zip(self._rates, self._shown, strict=True):
            rate.shown = shown
        if self._shown != old:
            self._emit(RateChanged(tuple(old), tuple(self._shown), cause))

    def _read(self) -> list[float]:
        return [
            rate if type(rate := group["lr"]) is float else self._number(rate)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        ]

    def _number(self, rate: Any) -> float:
        if not isinstance(rate, torch.Tensor) or rate.is_cpu:
            return float(rate or 0)  # Adafactor may have no rate at all.
        # Reading from a GPU waits for it, so a rate is read only after it has been written.
        version, value = self._device_rates.get(id(rate), (-1, 0.0))
        if version != rate._version:
            _, value = self._device_rates[id(rate)] = rate._version, float(rate)
        return value

    def _write(self, rates: Sequence[float]) -> None:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for group, rate in zip(groups, rates, strict=False):
            if isinstance(tensor := group["lr"], torch.Tensor):
                tensor.fill_(rate)
                self._device_rates[id(tensor)] = tensor._version, rate
            elif tensor is not None:
                group["lr"] = float(rate)


def _position(schedule: Schedule) -> int:
    return int(getattr(schedulers.members(schedule.scheduler)[0], "last_epoch", 0))


def _eager(hook: Callable[..., None]) -> Callable[..., None]:
    """Keep a hook out of a compiled optimizer step, at no cost to one that is not compiled."""
    untraced = torch.compiler.disable(hook)

    def call(*args: Any) -> None:
        (untraced if torch.compiler.is_compiling() else hook)(*args)

    return call
