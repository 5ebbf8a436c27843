"""What a rule sees, and what a rule must offer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from trackstop.controllers.comparison import Mode, Ties
from trackstop.events import Event


@dataclass(frozen=True)
class Observation:
    """One check, as rules see it. Checks that `ignore_first` skips are never shown.

    Attributes:
        index: The check's number, from 0, skipped checks included.
        epoch: The epoch that it belongs to.
        metrics: Everything passed to `check`.
        monitor: The name of the metric that defines best.
        mode: Its direction.
        ties: Whether an equal value counts as a gain.
        elapsed: Seconds of training so far, summed over resumes.
        drops_left: How many drops of a step schedule are still to come.
        siblings: The monitor's curves in comparable runs, each from check 0, NaN where a
            value is missing. Filled only if a rule has a true `needs_siblings` attribute.
    """

    index: int
    epoch: int
    metrics: Mapping[str, float]
    monitor: str
    mode: Mode
    ties: Ties = "miss"
    elapsed: float = 0.0
    drops_left: int = 0
    siblings: Sequence[Sequence[float]] = ()

    @property
    def value(self) -> float:
        """The monitor's value."""
        return self.metric(self.monitor)

    def metric(self, name: str) -> float:
        """The value of `name`; if the check lacks it, an error that lists the keys given."""
        if name not in self.metrics:
            raise ValueError(
                f"check() got no {name!r}, which is monitored; it got {list(self.metrics)}. "
                "Pass that metric, or set monitor= to one of these."
            )
        return self.metrics[name]


@runtime_checkable
class StopRule(Protocol):
    """A rule keeps no progress of its own, so one object can serve many runs.

    Its state is plain data (numbers, strings, None, tuples, lists, dicts), which is saved for
    resume. It ends the run by returning a `Stopped` event.
    """

    def start(self) -> Any:
        """Return the state before the first check."""

    def step(self, state: Any, seen: Observation, /) -> tuple[Any, Sequence[Event]]:
        """Return the state after this check, and the events that it causes."""
