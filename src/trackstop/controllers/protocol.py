"""What a rule sees, and what a rule must offer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from trackstop.controllers.comparison import Mode, Ties
from trackstop.events import Event


@dataclass(frozen=True)
class Observation:
    """One check, as a stop rule gets it. Rules get none of the checks that `ignore_first` skips.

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
            value is missing. Filled only if a rule has a true `needs_siblings` attribute. In a
            run that counts steps, a sibling's values are those it had at this run's steps.
        step: The check's step, if the run counts steps.

    Example:
        >>> seen = Observation(0, 0, {"val_loss": 0.4, "val_acc": 0.9}, "val_loss", "min")
        >>> seen.value, seen.metric("val_acc")
        (0.4, 0.9)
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
    step: int | None = None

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
    """What an object needs in order to be passed as `stop`: the methods `start` and `step`.

    A rule keeps no progress of its own, so one object can serve many runs. Its state is plain
    data (numbers, strings, None, tuples, lists, dicts), which is saved for a resume. It ends the
    run by returning a `Stopped` event. The fields of a dataclass are logged as params.

    Example:
        >>> import trackstop as ts
        >>> class FirstRise:
        ...     def start(self):
        ...         return None
        ...     def step(self, previous, seen):
        ...         if previous is not None and seen.value > previous:
        ...             return seen.value, [ts.events.Stopped("rise", "The loss went up.")]
        ...         return seen.value, []
        >>> ts.replay([1.0, 0.8, 0.9, 0.7], FirstRise())
        Replay(checks=3, best_index=1, best_value=0.8, reason='rise')
    """

    def start(self) -> Any:
        """Return the state before the first check."""

    def step(self, state: Any, seen: Observation, /) -> tuple[Any, Sequence[Event]]:
        """Given the state so far and a check, return the new state and the events it causes."""
