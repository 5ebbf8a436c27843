"""What trackstop needs to know about torch's learning-rate schedulers."""

import gc
import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CyclicLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)

from trackstop.compat.torch import inner_schedulers, sequential_milestones
from trackstop.controllers.decay import Schedule, Scheduler
from trackstop.errors import TrackstopError
from trackstop.optim.optimizers import are_same

# StepLR never runs out of drops; those that take the rate below this share bring no more gains.
_SMALLEST_USEFUL_SHARE = 1e-3


def as_schedule(scheduler: Scheduler) -> Schedule:
    """Pair a bare scheduler with the moment at which its kind is stepped."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return Schedule(scheduler, every="check")
    parts = [scheduler, *inner_schedulers(scheduler)]
    per_step = any(isinstance(part, OneCycleLR | CyclicLR) for part in parts)
    return Schedule(scheduler, every="step" if per_step else "epoch")


def settings_of(scheduler: Scheduler) -> dict[str, object]:
    """The constructor's arguments that a scheduler keeps as plain values."""
    arguments = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch"}
    settings: dict[str, object] = {}
    for name, value in vars(scheduler).items():
        if name == "milestones" and isinstance(value, dict):  # MultiStepLR keeps a Counter.
            value = sorted(value)
        if name in arguments and isinstance(value, int | float | str | list | tuple):
            settings[name] = value
    return settings


def position(scheduler: Scheduler) -> int:
    """How many times `scheduler` has been stepped; 0 if it does not count."""
    return int(getattr(_stepped_together(scheduler)[0], "last_epoch", 0))


def step(scheduler: Scheduler, monitored: float) -> None:
    """Step it, also for the groups that have been added since it was made."""
    cover_added_groups(scheduler)
    if isinstance(scheduler, OneCycleLR) and position(scheduler) >= scheduler.total_steps:
        raise TrackstopError(
            f"The OneCycleLR in decay= has made all its {scheduler.total_steps} steps. Give it the "
            "number of optimizer steps of the whole run, or, if it counts epochs, pass "
            "ts.Schedule(scheduler, every='epoch')."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step(monitored)
    else:
        scheduler.step()


def cover_added_groups(scheduler: Any) -> None:
    """Extend what a scheduler keeps for each group. A new group's rate is its base, or its peak."""
    for inner in inner_schedulers(scheduler):
        cover_added_groups(inner)
    groups = scheduler.optimizer.param_groups
    base_rates = getattr(scheduler, "base_lrs", None)
    if not isinstance(base_rates, list):
        return
    for group in groups[len(base_rates) :]:
        if isinstance(scheduler, OneCycleLR):
            _join_one_cycle(group, groups[0])
        elif isinstance(scheduler, CyclicLR):
            _join_cycles(group, scheduler)
        base_rates.append(group.setdefault("initial_lr", float(group["lr"])))
    functions = getattr(scheduler, "lr_lambdas", [])
    if 0 < len(functions) < len(groups):
        if any(function is not functions[0] for function in functions):
            raise TrackstopError(
                f"A parameter group was added, and the {type(scheduler).__name__} has a function "
                "for each group. Append one for the new group to its lr_lambdas."
            )
        functions += functions[:1] * (len(groups) - len(functions))


def _join_one_cycle(group: dict[str, Any], first: dict[str, Any]) -> None:
    scale = float(group["lr"] / first["max_lr"])
    for name in ("initial_lr", "max_lr", "min_lr"):
        group.setdefault(name, first[name] * scale)
    for name in first.keys() & {"max_momentum", "base_momentum"}:
        group.setdefault(name, first[name])


def _join_cycles(group: dict[str, Any], scheduler: CyclicLR) -> None:
    peak = float(group["lr"])
    group.setdefault("initial_lr", peak * scheduler.base_lrs[0] / scheduler.max_lrs[0])
    scheduler.max_lrs = [*scheduler.max_lrs, peak]
    if scheduler.cycle_momentum:
        scheduler.base_momentums = [*scheduler.base_momentums, scheduler.base_momentums[0]]
        scheduler.max_momentums = [*scheduler.max_momentums, scheduler.max_momentums[0]]


def drops_left(scheduler: Scheduler, within: float) -> int:
    """How many drops the step schedules in `scheduler` make in its next `within` steps."""
    return sum(
        _drops_between(part, position(part), position(part) + within)
        for part in _stepped_together(scheduler)
    )


def _stepped_together(scheduler: Scheduler) -> Sequence[Scheduler]:
    """The parts of a chain, which has no count of its own; any other scheduler alone."""
    if isinstance(scheduler, ChainedScheduler):
        return inner_schedulers(scheduler) or [scheduler]
    return [scheduler]


def _drops_between(scheduler: Scheduler, after: float, until: float) -> int:
    """The drops at steps later than `after`, up to and including `until`."""
    if isinstance(scheduler, SequentialLR):
        return _drops_of_stages(scheduler, after, until)
    if isinstance(scheduler, MultiStepLR) and scheduler.gamma < 1:
        return len([step for step in scheduler.milestones if after < step <= until])
    if isinstance(scheduler, StepLR) and 0 < scheduler.gamma < 1 and scheduler.step_size > 1:
        useful_drops = math.ceil(round(math.log(_SMALLEST_USEFUL_SHARE, scheduler.gamma), 6))
        drops_by_end = min(until, useful_drops * scheduler.step_size) // scheduler.step_size
        drops_so_far = max(after, 0) // scheduler.step_size
        return int(max(0, drops_by_end - drops_so_far))
    return 0


def _drops_of_stages(scheduler: SequentialLR, after: float, until: float) -> int:
    """Each stage counts its own steps from 0, and ends where the next one starts."""
    stages, milestones = inner_schedulers(scheduler), sequential_milestones(scheduler)
    if not stages or milestones is None:
        return 0
    starts, ends = [0, *milestones], [*milestones, math.inf]
    return sum(
        _drops_between(stage, after - start, min(until, end) - start)
        for stage, start, end in zip(stages, starts, ends, strict=True)
    )


def driven_by(scheduler: object, optimizers: Sequence[Optimizer]) -> Optimizer | None:
    """The one that it was made for, be it through a wrapper or for what that one wraps."""
    own = getattr(scheduler, "optimizer", None)
    return next((each for each in optimizers if are_same(own, each)), None)


def attached_to(optimizers: Sequence[Optimizer]) -> list[Scheduler]:
    """The outermost live schedulers of these optimizers. It searches the heap: keep the answer.

    An optimizer has no link to its schedulers. `initial_lr` in its groups does not say which kind
    left it, and ReduceLROnPlateau leaves none. Nor do the rates show whether a lower one was
    multiplied, which keeps a cut, or overwritten, which undoes it. So without the search, users
    would lose the warnings that their scheduler undoes `decay` or would restart at a resume.
    """
    if not optimizers:
        return []
    # By type, since isinstance would evaluate every lazy proxy that it meets.
    live = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    attached = [each for each in live if driven_by(each, optimizers) is not None]
    nested = [inner for each in attached for inner in inner_schedulers(each)]
    return [each for each in attached if each not in nested]


def overwrites(scheduler: Scheduler) -> bool:
    """Whether a scheduler sets rates by a formula of its own, whatever they have become."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return False
    if isinstance(scheduler, SequentialLR) or not isinstance(scheduler, LRScheduler):
        return True
    if inner := inner_schedulers(scheduler):
        return any(overwrites(each) for each in inner)
    return _ignores_present_rate(scheduler)


def _ignores_present_rate(scheduler: LRScheduler) -> bool:
    """Ask for the next rate twice, with two different rates in the optimizer."""
    group = scheduler.optimizer.param_groups[0]
    rate = group["lr"]
    with warnings.catch_warnings(action="ignore"):  # get_lr warns when it is called from outside.
        try:
            first = float(scheduler.get_lr()[0])
            group["lr"] = rate + 1
            return first == float(scheduler.get_lr()[0])
        except (ValueError, NotImplementedError):  # It has run out, or has only a step().
            return True
        finally:
            group["lr"] = rate
