"""What trackstop needs to know about torch's learning-rate schedulers."""

import gc
import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from trackstop.controllers.decay import Schedule
from trackstop.optim.optimizers import bare

# StepLR never runs out of drops; those that take the rate below this share bring no more gains.
_SMALLEST_USEFUL_SHARE = 1e-3


def as_schedule(scheduler: Any) -> Schedule:
    """Pair a bare scheduler with the moment at which its kind is stepped."""
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return Schedule(scheduler, every="check")
    inner = [scheduler, *getattr(scheduler, "_schedulers", [])]
    per_step = any(isinstance(s, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) for s in inner)
    return Schedule(scheduler, every="step" if per_step else "epoch")


def settings_of(scheduler: Any) -> dict[str, Any]:
    """The constructor's arguments that a scheduler keeps as plain values."""
    names = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch"}
    kept = {name: value for name, value in vars(scheduler).items() if name in names}
    if isinstance(milestones := kept.get("milestones"), dict):
        kept["milestones"] = sorted(milestones)
    return {k: v for k, v in kept.items() if isinstance(v, int | float | str | list | tuple)}


def drops_left(scheduler: Any, within: float) -> int:
    """How many drops a step schedule makes in its next `within` steps."""
    return _drops(scheduler, scheduler.last_epoch, scheduler.last_epoch + within)


def _drops(scheduler: Any, after: float, until: float) -> int:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        starts, ends = [0, *scheduler._milestones], [*scheduler._milestones, math.inf]
        stages = zip(scheduler._schedulers, starts, ends, strict=True)
        return sum(_drops(s, after - start, min(until, end) - start) for s, start, end in stages)
    if isinstance(scheduler, lr_scheduler.MultiStepLR) and scheduler.gamma < 1:
        return sum(after < milestone <= until for milestone in scheduler.milestones)
    if isinstance(scheduler, lr_scheduler.StepLR) and 0 < scheduler.gamma < 1 < scheduler.step_size:
        useful = math.ceil(round(math.log(_SMALLEST_USEFUL_SHARE, scheduler.gamma), 6))
        last = min(until, useful * scheduler.step_size) // scheduler.step_size
        return int(max(0, last - max(after, 0) // scheduler.step_size))
    return 0


def members(scheduler: Any) -> list[Any]:
    """The schedulers that one step of `scheduler` advances; a chain has no count of its own."""
    chained = isinstance(scheduler, lr_scheduler.ChainedScheduler)
    return list(scheduler._schedulers) if chained else [scheduler]


def attached_to(optimizers: Sequence[Optimizer]) -> list[Any]:
    """The outermost live schedulers of these optimizers, which keep no list of them."""
    if not optimizers:
        return []
    found = [
        each
        for each in gc.get_objects()
        if type.__subclasscheck__(lr_scheduler.LRScheduler, type(each))
        and bare(getattr(each, "optimizer", None)) in optimizers
    ]
    inner = [member for each in found for member in getattr(each, "_schedulers", [])]
    return [each for each in found if each not in inner]


def overwrites(scheduler: Any) -> bool:
    """Whether a scheduler sets rates by a formula of its own, whatever they have become."""
    if inner := getattr(scheduler, "_schedulers", None):
        return isinstance(scheduler, lr_scheduler.SequentialLR) or any(map(overwrites, inner))
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return False
    group = scheduler.optimizer.param_groups[0]
    rate = group["lr"]
    with warnings.catch_warnings(action="ignore"):
        try:
            first = float(scheduler.get_lr()[0])
            group["lr"] = rate + 1
            return first == float(scheduler.get_lr()[0])
        except (ValueError, NotImplementedError):  # It has run out, or has only a step().
            return True
        finally:
            group["lr"] = rate
