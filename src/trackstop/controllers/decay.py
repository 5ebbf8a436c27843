"""Learning-rate controllers. They say how to scale the rates; the torch side applies it."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from trackstop.controllers.patience import Count, count, validate
from trackstop.controllers.protocol import Observation
from trackstop.errors import require, require_choice, require_int, require_number

Floor = float | tuple[float, ...] | list[float]
"""One lowest rate for all parameter groups, or one for each."""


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
    """Multiply the rates by `rate` after every epoch, down to `min_lr`."""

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
    """Multiply the rates by `factor` at the `patience`-th miss in a row, then count afresh.

    Args:
        factor: The multiplier.
        patience: Misses in a row, counted in checks, that cause a cut.
        min_delta: The gain over the anchor that a check must exceed.
        relative: Read `min_delta` as a share of the anchor's magnitude.
        cooldown: After a cut, the misses of so many checks are discarded.
        min_lr: The floor, for all parameter groups or for each.
        rewind: Also put the best weights back at each cut. The optimizer's state stays.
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

    def start(self) -> tuple[Count, int]:
        """The count, and the checks of cooldown left."""
        return (None, 0), 0

    def step(self, state: Any, seen: Observation) -> tuple[Any, Cut | None]:
        """Count this check."""
        before, cooling = state
        anchor, misses = count(self, before, seen.value, seen.mode, seen.ties)
        if cooling:
            return ((anchor, 0), cooling - 1), None
        if misses < self.patience:
            return ((anchor, misses), 0), None
        return ((anchor, 0), self.cooldown), Cut(self.factor, self.min_lr, "plateau", self.rewind)


@dataclass(frozen=True)
class LinearWarmup:
    """Train optimizer step k, counted from 1, at ``k / steps`` of the rate, up to all of it."""

    steps: int

    def __post_init__(self) -> None:
        require_int("steps", self.steps, 1)

    def share(self, steps_done: int) -> float:
        """The share of the rate for the next step."""
        return min(1.0, (steps_done + 1) / self.steps)


@dataclass(frozen=True)
class Schedule:
    """A torch scheduler, with the moment to step it: each optimizer "step", "epoch" or "check".

    A bare scheduler is stepped each epoch, except `OneCycleLR` and `CyclicLR` (each step) and
    `ReduceLROnPlateau` (each check, with the monitor's value).
    """

    scheduler: Any
    _: KW_ONLY
    every: Literal["step", "epoch", "check"]

    def __post_init__(self) -> None:
        ok = all(hasattr(self.scheduler, name) for name in ("step", "state_dict", "optimizer"))
        require(ok, "scheduler", self.scheduler, "a torch learning-rate scheduler object")
        require_choice("every", self.every, ("step", "epoch", "check"))


def _require_floor(min_lr: Floor) -> None:
    for floor in min_lr if isinstance(min_lr, tuple | list) else [min_lr]:
        require_number("min_lr", floor, 0)
