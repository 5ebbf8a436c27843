"""The basic stop rules, and the ways to combine rules."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from trackstop.controllers.comparison import Mode, beats, resolve_mode
from trackstop.controllers.patience import Drops, count, validate
from trackstop.controllers.protocol import Observation, StopRule
from trackstop.errors import require, require_choice, require_int, require_number
from trackstop.events import Event, PatienceCounted, Stopped


@dataclass(frozen=True)
class EarlyStopping:
    """Stop when the monitor has stopped improving: at the `patience`-th miss in a row.

    A miss is a check that does not beat the anchor by more than `min_delta`; the anchor is the
    last check that was not a miss.

    Args:
        patience: Misses in a row, counted in checks, that end the run.
        min_delta: The gain that a check must exceed.
        relative: Read `min_delta` as a share of the anchor's magnitude.
        min_checks: Never stop before this many checks have been made.
        monitor: A metric to watch instead of the run's monitor. It does not change what is best.
        mode: The direction of that metric.
        baseline: The first anchor: checks are misses until one beats it.
        check_finite: Stop at the first NaN or infinity, instead of counting it as a miss.
        wait_for_schedule: Wait for the next drop of a step schedule given as `decay`, and count
            afresh after it, unless the drop before has brought no gain.

    Example:
        >>> import trackstop as ts
        >>> stop = ts.EarlyStopping(patience=2, min_delta=0.05)
        >>> ts.replay([1.0, 0.8, 0.79, 0.78, 0.5], stop)
        Replay(checks=4, best_index=3, best_value=0.78, reason='patience')
        >>> run = ts.track(model, optimizer, stop=stop)  # doctest: +SKIP
    """

    patience: int = 7
    _: KW_ONLY
    min_delta: float = 0
    relative: bool = False
    min_checks: int = 0
    monitor: str | None = None
    mode: Mode | None = None
    baseline: float | None = None
    check_finite: bool = False
    wait_for_schedule: bool = True

    def __post_init__(self) -> None:
        validate(self)
        require_int("min_checks", self.min_checks, 0)
        require_choice("mode", self.mode, ("min", "max", None))
        require_choice("check_finite", self.check_finite, (True, False))
        require_choice("wait_for_schedule", self.wait_for_schedule, (True, False))
        if self.monitor is not None:
            resolve_mode(self.monitor, self.mode)
        if self.baseline is not None:
            require_number("baseline", self.baseline)

    def start(self) -> tuple[Any, ...]:
        """The count, and the fields of `Drops`."""
        return (self.baseline, 0), *Drops()

    def step(
        self, state: Sequence[Any], seen: Observation
    ) -> tuple[tuple[Any, ...], Sequence[Event]]:
        """Count this check."""
        (anchor, misses), before = state[0], Drops(*state[1:])
        name = self.monitor or seen.monitor
        mode = seen.mode if name == seen.monitor else resolve_mode(name, self.mode)
        value = seen.metric(name)
        finite = math.isfinite(value)
        left = seen.drops_left if self.wait_for_schedule else 0
        if before.gives_fresh_start(left):
            misses = 0
        anchor, misses = count(self, (anchor, misses), value, mode, seen.ties)
        drops = before.after(left, gained=misses == 0)
        events: list[Event] = [PatienceCounted(name, misses, self.patience)]
        # No drop of the rate revives a run that has gone to NaN.
        waits_for_drop = drops.are_awaited and finite
        if self.check_finite and not finite:
            events.append(Stopped("non_finite", f"{name} is {value}."))
        elif misses >= self.patience and not waits_for_drop and seen.index + 1 >= self.min_checks:
            checks = "1 check" if misses == 1 else f"{misses} checks in a row"
            message = f"{name} did not improve for {checks}."
            events.append(Stopped("patience" if finite else "non_finite", message))
        return ((anchor, misses), *drops), events


@dataclass(frozen=True)
class Threshold:
    """Stop when the monitor is good enough, or hopeless.

    Args:
        target: Stop at a value that equals or beats this one.
        diverged: Stop at a value strictly worse than this one, and at NaN or infinity.

    Example:
        >>> import trackstop as ts
        >>> ts.replay([0.7, 0.9, 0.96, 0.97], ts.Threshold(target=0.95), mode="max")
        Replay(checks=3, best_index=2, best_value=0.96, reason='target')
    """

    target: float | None = None
    diverged: float | None = None

    def __post_init__(self) -> None:
        if self.target is None and self.diverged is None:
            raise ValueError("Threshold() has nothing to watch: pass target=, diverged= or both.")
        for name, bound in (("target", self.target), ("diverged", self.diverged)):
            if bound is not None:
                require_number(name, bound)

    def start(self) -> None:
        """There is nothing to remember."""

    def step(self, state: None, seen: Observation) -> tuple[None, Sequence[Event]]:
        """Compare this check with the bounds."""
        reading = f"{seen.monitor} is {seen.value:.6g}"
        if self.target is not None and beats(seen.value, self.target, seen.mode, ties="improve"):
            return None, [Stopped("target", f"{reading}, which meets the target {self.target:g}.")]
        limit = self.diverged
        if limit is not None and not beats(seen.value, limit, seen.mode, ties="improve"):
            return None, [Stopped("diverged", f"{reading}, past the limit {limit:g}.")]
        return None, []


@dataclass(frozen=True)
class TimeLimit:
    """Stop at the first check after a length of time, so that a run fits into a time budget.

    Args:
        seconds: The training time, summed over resumes.

    Example:
        >>> import trackstop as ts
        >>> stop = [ts.EarlyStopping(7), ts.TimeLimit(2 * 3600)]
        >>> run = ts.track(model, optimizer, stop=stop)  # doctest: +SKIP
    """

    seconds: float

    def __post_init__(self) -> None:
        require_number("seconds", self.seconds, 0, ends="(]")

    def start(self) -> None:
        """There is nothing to remember."""

    def step(self, state: None, seen: Observation) -> tuple[None, Sequence[Event]]:
        """Compare the time spent with the limit."""
        if seen.elapsed < self.seconds:
            return None, []
        return None, [Stopped("time_limit", f"The time limit of {self.seconds:g} s was reached.")]


@dataclass(frozen=True, init=False)
class AllOf:
    """Stop only at a check where several rules all say stop. In a plain list, any one ends it.

    Args:
        *rules: The stop rules. The first gives the reason.

    Example:
        >>> import trackstop as ts
        >>> good_and_flat = ts.AllOf(ts.Threshold(target=0.5), ts.EarlyStopping(1))
        >>> ts.replay([1.0, 1.1, 0.4, 0.45, 0.3], good_and_flat)
        Replay(checks=4, best_index=2, best_value=0.4, reason='target')
    """

    rules: tuple[StopRule, ...]

    def __init__(self, *rules: StopRule) -> None:
        require(bool(rules), "rules", rules, "at least one rule, as in AllOf(first, second)")
        require_rules("AllOf rule", rules)
        object.__setattr__(self, "rules", rules)

    def start(self) -> list[Any]:
        """Each rule's state."""
        return [rule.start() for rule in self.rules]

    def step(self, state: list[Any], seen: Observation) -> tuple[list[Any], Sequence[Event]]:
        """Step every rule."""
        state, events, stops = step_all(self.rules, state, seen)
        if len(stops) == len(self.rules):
            events.append(Stopped(stops[0].reason, " ".join(stop.message for stop in stops)))
        return state, events


def step_all(
    rules: Sequence[StopRule], states: Sequence[Any], seen: Observation
) -> tuple[list[Any], list[Event], list[Stopped]]:
    """Step each rule; return the states, the other events, and one stop per rule that fired."""
    after: list[Any] = []
    others: list[Event] = []
    stops: list[Stopped] = []
    for rule, before in zip(rules, states, strict=True):
        state, events = rule.step(before, seen)
        after.append(state)
        others += [event for event in events if not isinstance(event, Stopped)]
        if stop := next((event for event in events if isinstance(event, Stopped)), None):
            stops.append(stop)
    return after, others, stops


def leaves(rules: Iterable[StopRule]) -> Iterator[StopRule]:
    """Yield the rules, with each `AllOf` replaced by what it holds."""
    for rule in rules:
        if isinstance(rule, AllOf):
            yield from leaves(rule.rules)
        else:
            yield rule


def require_rules(option: str, rules: Iterable[object]) -> None:
    """Refuse anything that is not a stop rule."""
    for rule in rules:
        ok = isinstance(rule, StopRule) and not isinstance(rule, type)
        expected = "a rule such as EarlyStopping(patience=7), or an object with start() and step()"
        require(ok, option, rule, expected)
