"""The length of a schedule, which a resumed script may have changed along with its limit.

A scheduler's state dict holds its settings too, so loading one would put the old length back.
"""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    LRScheduler,
    OneCycleLR,
    SequentialLR,
)

from trackstop.compat.torch import inner_schedulers, sequential_milestones
from trackstop.errors import TrackstopError
from trackstop.optim import schedulers

# The settings of torch's schedulers that follow from the length of a training.
_LENGTHS = ("T_max", "total_steps", "total_iters", "milestones")


class Horizon:
    """A torch scheduler as the script has built it, before any saved state is loaded."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        self._lengths = _lengths(scheduler)
        self._state = _copied(scheduler.state_dict())
        self._rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]

    @property
    def was_overwritten(self) -> bool:
        """Whether the state that has been loaded had another length."""
        return _lengths(self.scheduler) != self._lengths

    def catch_up(self) -> None:
        """Make it the script's scheduler again, and step it to where the saved one stood."""
        scheduler, optimizer = self.scheduler, self.scheduler.optimizer
        reached = schedulers.position(scheduler)
        scheduler.load_state_dict(_copied(self._state))
        name, end = type(scheduler).__name__, _end(scheduler)
        if len(schedulers.attached_to([optimizer])) > 1 or (end is not None and end < reached):
            raise TrackstopError(
                f"The length of the {name} has changed since this run was saved, after {reached} "
                "of its steps. That needs a length of at least that, and no other scheduler of "
                "the optimizer. Put the length back, or use another resume key."
            )
        for index, group in enumerate(optimizer.param_groups):
            # A group that was added on the way has the rate that it was added with as its first.
            rate = self._rates[index] if index < len(self._rates) else group.get("initial_lr")
            if isinstance(group["lr"], float):
                group["lr"] = group["lr"] if rate is None else rate
            elif rate is not None:
                group["lr"].fill_(rate)
        schedulers.cover_added_groups(scheduler)
        with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
            for _ in range(reached - schedulers.position(scheduler)):
                scheduler.step()

    def require_long_enough(self, done: int, old_limit: int, limit: int) -> None:
        """Refuse a raised limit if the schedule was made to end with the old one.

        Past its end, a cosine climbs again and `OneCycleLR` raises.
        """
        end, position = _end(self.scheduler), schedulers.position(self.scheduler)
        if end is None or not done:
            return
        if position * (old_limit - 1) <= end * done < position * (limit - 1):
            raise TrackstopError(
                f"The limit has risen from {old_limit} to {limit}, but the "
                f"{type(self.scheduler).__name__} still ends after {end} steps. Build it with a "
                f"length of {round(position * limit / done)}, and the run follows that schedule."
            )


def horizons_of(objects: Iterable[object]) -> list[Horizon]:
    """Those of the schedulers with a length among the items of `decay=` and `state=`."""
    found = {id(bare): bare for bare in (getattr(each, "scheduler", each) for each in objects)}
    with_length = [each for each in found.values() if isinstance(each, LRScheduler)]
    return [Horizon(each) for each in with_length if any(_lengths(each))]


def _lengths(scheduler: LRScheduler) -> list[Any]:
    lengths = [copy.copy(getattr(scheduler, name, None)) for name in _LENGTHS]
    if isinstance(scheduler, SequentialLR):
        lengths.append(copy.copy(sequential_milestones(scheduler)))
    return lengths + [each for inner in inner_schedulers(scheduler) for each in _lengths(inner)]


def _copied(state: Any) -> Any:
    """Only the containers: a subclass's state may refer to anything."""
    if type(state) is dict:
        return {key: _copied(value) for key, value in state.items()}
    return [_copied(item) for item in state] if type(state) is list else state


def _end(scheduler: LRScheduler) -> int | None:
    """The step past which it must not go; None if it may go on for ever."""
    if isinstance(scheduler, OneCycleLR):
        return scheduler.total_steps
    if isinstance(scheduler, CosineAnnealingLR):
        return scheduler.T_max
    if isinstance(scheduler, SequentialLR):
        stages, milestones = inner_schedulers(scheduler), sequential_milestones(scheduler)
        if stages and milestones and (end := _end(stages[-1])) is not None:
            return milestones[-1] + end
    return None
