"""Learning-rate controllers. They say how to scale the rates; the torch side applies it."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol

from trackstop.controllers.patience import Count, count, validate
from trackstop.controllers.protocol import Observation
from trackstop.errors import require, require_choice, require_int, require_number

Floor = float | tuple[float, ...] | list[float]
"""One lowest rate for all parameter groups, or one for each."""

PlateauState = tuple[Count, int]
"""The count of misses, and the checks of cooldown that are left."""


class Scheduler(Protocol):
    """What trackstop uses of a torch learning-rate scheduler."""

    @property
    def optimizer(self) -> Any: ...
    @property
    def step(self) -> Callable[..., object]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


@dataclass(frozen=True)
class Cut:
    """An order to multiply every rate by `factor`."""

    factor: float
    min_lr: Floor
    cause: str
    rewind: bool = False

    def apply(self, rate: float, group: int) -> float:
        """The new rate of a group. The floor never raises a rate that is already below it."""
        floors = self.min_lr if isinstance(self.min_lr, tuple | list) else [self.min_lr]
        floor = floors[min(group, len(floors) - 1)]  # A group added later has the last one's.
        return max(rate * self.factor, min(floor, rate))


@dataclass(frozen=True)
class ExponentialDecay:
    """Lower the learning rates a little after every epoch. Pass it as `decay`.

    Args:
        rate: What the rates are multiplied by, above 0 and at most 1.
        min_lr: The floor: one number, or one for each parameter group.

    Example:
        >>> import trackstop as ts
        >>> decay = ts.ExponentialDecay(0.95, min_lr=1e-5)
        >>> run = ts.track(model, optimizer, decay=decay)  # doctest: +SKIP
    """

    rate: float = 0.9
    _: KW_ONLY
    min_lr: Floor = 0

    def __post_init__(self) -> None:
        require_number("rate", self.rate, 0, 1, ends="(]")
        _require_floor(self.min_lr)

    @property
    def cut(self) -> Cut:
        """What happens after each epoch."""
        return Cut(self.rate, self.min_lr, "exponential")


@dataclass(frozen=True)
class PlateauDecay:
    """Cut the learning rates when the monitor stops improving. Pass it as `decay`.

    The cut comes at the `patience`-th miss in a row, and the count then starts again. A miss is a
    check that does not beat the anchor by more than `min_delta`; the anchor is the last check that
    was not a miss. Give it less patience than the stop rule, or the run ends first.

    Args:
        factor: What the rates are multiplied by, above 0 and below 1.
        patience: Misses in a row, counted in checks, that cause a cut.
        min_delta: The gain over the anchor that a check must exceed.
        relative: Read `min_delta` as a share of the anchor's magnitude.
        cooldown: The number of checks after a cut whose misses are not counted.
        min_lr: The floor: one number, or one for each parameter group.
        rewind: Also put the best weights back at each cut. The optimizer's state stays.

    Example:
        >>> import trackstop as ts
        >>> decay, stop = ts.PlateauDecay(0.5, patience=3), ts.EarlyStopping(7)
        >>> run = ts.track(model, optimizer, decay=decay, stop=stop)  # doctest: +SKIP
    """

    factor: float = 0.1
    _: KW_ONLY
    patience: int = 3
    min_delta: float = 0
    relative: bool = False
    cooldown: int = 0
    min_lr: Floor = 0
    rewind: bool = False

    def __post_init__(self) -> None:
        require_number("factor", self.factor, 0, 1, ends="()")
        validate(self)
        require_int("cooldown", self.cooldown, 0)
        _require_floor(self.min_lr)
        require_choice("rewind", self.rewind, (True, False))

    def start(self) -> PlateauState:
        """No anchor, no misses and no cooldown."""
        return (None, 0), 0

    def step(self, state: PlateauState, seen: Observation) -> tuple[PlateauState, Cut | None]:
        """Count this check, and return the new state and the cut, if one is due."""
        before, cooldown_left = state
        anchor, misses = count(self, before, seen.value, seen.mode, seen.ties)
        cut = None
        if cooldown_left:
            misses, cooldown_left = 0, cooldown_left - 1
        elif misses >= self.patience:
            misses, cooldown_left = 0, self.cooldown
            cut = Cut(self.factor, self.min_lr, "plateau", self.rewind)
        return ((anchor, misses), cooldown_left), cut


@dataclass(frozen=True)
class LinearWarmup:
    """Raise the learning rates evenly over the first optimizer steps. Pass it as `decay`.

    Step k, counted from 1, trains at ``k / steps`` of the rate, up to all of it.

    Args:
        steps: The optimizer step that is the first to train at the full rate.

    Example:
        >>> import trackstop as ts
        >>> warmup = ts.LinearWarmup(4)
        >>> [warmup.share(steps_done) for steps_done in range(5)]
        [0.25, 0.5, 0.75, 1.0, 1.0]
        >>> run = ts.track(model, optimizer, decay=[warmup, ts.PlateauDecay()])  # doctest: +SKIP
    """

    steps: int

    def __post_init__(self) -> None:
        require_int("steps", self.steps, 1)

    def share(self, steps_done: int) -> float:
        """The share of the rate for the next step."""
        return min(1.0, (steps_done + 1) / self.steps)


@dataclass(frozen=True)
class Schedule:
    """A torch scheduler, with the moment at which trackstop steps it. Pass it as `decay`.

    It is needed only to choose that moment. A bare scheduler is stepped after each epoch, except
    `OneCycleLR` and `CyclicLR` (each step) and `ReduceLROnPlateau` (each check, with the
    monitor's value).

    Args:
        scheduler: A scheduler of one of the run's optimizers. Do not step it yourself.
        every: "step" for each optimizer step, "epoch" or "check".

    Example:
        >>> import torch, trackstop as ts
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10_000)
        >>> decay = ts.Schedule(cosine, every="step")
        >>> run = ts.track(model, optimizer, decay=decay)  # doctest: +SKIP
    """

    scheduler: Scheduler
    _: KW_ONLY
    every: Literal["step", "epoch", "check"]

    def __post_init__(self) -> None:
        needed = ("step", "state_dict", "load_state_dict", "optimizer")
        ok = all(hasattr(self.scheduler, name) for name in needed)
        require(ok, "scheduler", self.scheduler, "a torch learning-rate scheduler object")
        require_choice("every", self.every, ("step", "epoch", "check"))
        _require_steppable(self.scheduler)


def _require_steppable(scheduler: Scheduler) -> None:
    """What an argument of `step` means is known only for torch's plateau scheduler."""
    kinds = [kind.__name__ for kind in type(scheduler).__mro__]
    arguments = [0.0] if "ReduceLROnPlateau" in kinds else []
    try:
        inspect.signature(scheduler.step).bind(*arguments)
    except TypeError as error:
        raise ValueError(
            f"trackstop cannot step a {kinds[0]}, whose step() is {error}. Leave it out of decay=, "
            "step it in your loop, and pass it in state= if the run is to resume."
        ) from None


def _require_floor(min_lr: Floor) -> None:
    for floor in min_lr if isinstance(min_lr, tuple | list) else [min_lr]:
        require_number("min_lr", floor, 0)
