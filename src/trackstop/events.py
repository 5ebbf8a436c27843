"""What happens in a run, as listeners receive it. `index` counts checks from 0."""

from collections.abc import Mapping
from dataclasses import dataclass

from trackstop.result import Result


@dataclass(frozen=True)
class Event:
    """The base of every event."""


@dataclass(frozen=True)
class Started(Event):
    """The block was entered. `epoch` is the first one to train, above 0 after a resume."""

    name: str | None
    monitor: str
    mode: str
    epoch: int


@dataclass(frozen=True)
class EpochStarted(Event):
    """An epoch begins. `total` is None if a framework's loop has no limit."""

    epoch: int
    total: int | None


@dataclass(frozen=True)
class Checked(Event):
    """One validation, and where the run stands after it. It is the first event of a check.

    `value` is the monitor's. `rates` are those that the epoch trained with, one per parameter
    group. The `best_` fields are None until a check has been best.
    """

    index: int
    epoch: int
    value: float
    metrics: Mapping[str, float]
    rates: tuple[float, ...]
    patience_counter: int
    best_value: float | None
    best_epoch: int | None
    best_metrics: Mapping[str, float]


@dataclass(frozen=True)
class Improved(Event):
    """This check is the best so far."""

    index: int
    epoch: int
    value: float
    previous: float | None


@dataclass(frozen=True)
class PatienceCounted(Event):
    """A stop rule has seen `counter` misses in a row of `monitor`, and allows `patience`."""

    monitor: str
    counter: int
    patience: int


@dataclass(frozen=True)
class RateChanged(Event):
    """Learning rates changed, one per parameter group.

    `cause` is "exponential", "plateau", "warmup", "scheduler" or, for a change made by the
    training script, "user".
    """

    old: tuple[float, ...]
    new: tuple[float, ...]
    cause: str


@dataclass(frozen=True)
class Stopped(Event):
    """A rule ends training: `reason` is for programs, `message` a sentence for people."""

    reason: str
    message: str


@dataclass(frozen=True)
class Finished(Event):
    """The block was left and delivery is over."""

    result: Result
