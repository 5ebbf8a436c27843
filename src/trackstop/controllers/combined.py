"""One pure step that takes a check through best, the stop rules and plateau decay."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from trackstop.controllers.comparison import Mode, Ties, beats
from trackstop.controllers.decay import Cut, PlateauDecay
from trackstop.controllers.patience import count
from trackstop.controllers.protocol import Observation, StopRule
from trackstop.controllers.stopping import EarlyStopping, Threshold, leaves, require_rules, step_all
from trackstop.errors import require, require_choice, require_int
from trackstop.events import Checked, Event, Improved, PatienceCounted, Stopped

T = TypeVar("T")
_ANY_GAIN = EarlyStopping()


@dataclass(frozen=True)
class Decision:
    """What `check` returns. `reason` and `message` are None until a rule has fired."""

    should_stop: bool
    is_best: bool
    patience_counter: int
    reason: str | None = None
    message: str | None = None

    def __bool__(self) -> bool:
        raise TypeError("A Decision is neither true nor false: test .should_stop or .is_best.")


@dataclass(frozen=True)
class Best:
    """The check whose weights are kept."""

    index: int
    epoch: int
    value: float
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class ControllerState:
    """Everything that the controllers remember."""

    rules: Sequence[Any]
    plateaus: Sequence[Any]
    checks: int = 0
    best: Best | None = None
    counter: int = 0
    stopped: Stopped | None = None
    is_best: bool = False

    @property
    def decision(self) -> Decision:
        """The verdict on the latest check. Once a rule has fired, it stays a stop."""
        why = (self.stopped.reason, self.stopped.message) if self.stopped else (None, None)
        return Decision(self.stopped is not None, self.is_best, self.counter, *why)


@dataclass(frozen=True)
class Controllers:
    """The controllers of one run."""

    monitor: str
    mode: Mode
    rules: Sequence[StopRule] = ()
    plateaus: Sequence[PlateauDecay] = ()
    ties: Ties = "miss"
    ignore_first: int = 0

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, ("min", "max"))
        require_choice("ties", self.ties, ("miss", "improve"))
        require_int("ignore_first", self.ignore_first, 0)
        require_rules("stop", self.rules)
        for rule in leaves(self.rules):
            if isinstance(rule, EarlyStopping) and rule.monitor in (None, self.monitor):
                expected = f"the run's mode for {self.monitor!r}, {self.mode!r}, or set it there"
                require(rule.mode in (None, self.mode), "EarlyStopping mode", rule.mode, expected)
            if isinstance(rule, Threshold) and rule.target is not None:
                ok = beats(rule.target, rule.diverged, self.mode, ties="improve")
                expected = f"a value better than diverged={rule.diverged} in mode {self.mode!r}"
                require(ok, "Threshold target", rule.target, expected)

    def start(self) -> ControllerState:
        """The state before the first check."""
        return ControllerState([r.start() for r in self.rules], [p.start() for p in self.plateaus])

    def step(
        self,
        before: ControllerState,
        metrics: Mapping[str, float],
        epoch: int,
        *,
        rates: tuple[float, ...] = (),
        verdict: Sequence[Event] = (),
        **context: Any,
    ) -> tuple[ControllerState, list[Event], list[Cut]]:
        """Judge one check.

        `verdict` holds the events of a rule that was stepped elsewhere, and `context` the optional
        fields of an `Observation`.
        """
        index = before.checks
        seen = Observation(index, epoch, metrics, self.monitor, self.mode, self.ties, **context)
        value = seen.value
        after: ControllerState = replace(before, checks=index + 1, is_best=False)
        events: list[Event] = []
        cuts: list[Cut] = []
        if index >= self.ignore_first:
            after, events, cuts = self._judge(after, seen, verdict)
        best = after.best
        so_far = (best.value, best.epoch, best.metrics) if best else (None, None, {})
        checked = Checked(index, epoch, value, metrics, rates, after.counter, *so_far)
        return after, [checked, *events], cuts

    def _judge(
        self, old: ControllerState, seen: Observation, verdict: Sequence[Event]
    ) -> tuple[ControllerState, list[Event], list[Cut]]:
        rules, events, stops = step_all(self.rules, old.rules, seen)
        events += [event for event in verdict if not isinstance(event, Stopped)]
        stops += [event for event in verdict if isinstance(event, Stopped)]
        plateaus = [p.step(s, seen) for p, s in zip(self.plateaus, old.plateaus, strict=True)]
        best, previous = old.best, old.best.value if old.best else None
        _, misses = count(_ANY_GAIN, (previous, old.counter), seen.value, self.mode, self.ties)
        if misses == 0:
            best = Best(seen.index, seen.epoch, seen.value, seen.metrics)
            events.insert(0, Improved(seen.index, seen.epoch, seen.value, previous))
        # The counter shown is the first patience rule's; with none, the checks since the best.
        counter = next((e.counter for e in events if isinstance(e, PatienceCounted)), misses)
        stopped = old.stopped
        if stops and stopped is None:
            # A run that has earned its registration does not lose it to a prune at that check.
            stopped = min(stops, key=lambda stop: stop.reason == "pruned")
            if not math.isfinite(seen.value):
                stopped = Stopped("non_finite", f"{self.monitor} is {seen.value}.")
            events.append(stopped)
        after = ControllerState(
            rules, [s for s, _ in plateaus], old.checks, best, counter, stopped, not misses
        )
        return after, events, [cut for _, cut in plateaus if cut]

    def ending(self, state: ControllerState) -> Stopped:
        """Why a loop that was left at this state, without an exception, ended."""
        if state.best is None and state.checks > self.ignore_first:
            message = f"No check gave a finite {self.monitor}, so there is no best model."
            return Stopped("non_finite", message)
        return state.stopped or Stopped("completed", "The loop ran to its end.")

    def dump(self, state: ControllerState) -> dict[str, Any]:
        """The state as plain data, each state beside the kind of controller that made it."""
        return {
            "rules": list(zip(map(_kind, self.rules), state.rules, strict=True)),
            "plateaus": list(zip(map(_kind, self.plateaus), state.plateaus, strict=True)),
            "checks": state.checks,
            "best": state.best and asdict(state.best),
            "counter": state.counter,
            "stopped": state.stopped and asdict(state.stopped),
        }

    def load(self, data: Mapping[str, Any]) -> ControllerState:
        """Undo `dump`. Settings may have changed; a controller that is new starts afresh."""
        return ControllerState(
            _match(self.rules, data["rules"]),
            _match(self.plateaus, data["plateaus"]),
            data["checks"],
            data["best"] and Best(**data["best"]),
            data["counter"],
            data["stopped"] and Stopped(**data["stopped"]),
        )


def as_list(items: T | Sequence[T] | None) -> list[T]:
    """Read an option that takes nothing, one item or a list."""
    if isinstance(items, list | tuple):
        return list(items)
    return [] if items is None else [items]  # type: ignore[list-item]


def _kind(controller: Any) -> str:
    parts = (
        f"{type(r).__name__}({getattr(r, 'monitor', None) or ''})" for r in leaves([controller])
    )
    inner = "&".join(parts)
    return f"AllOf({inner})" if hasattr(controller, "rules") else inner


def _match(controllers: Sequence[Any], saved: Sequence[tuple[str, Any]]) -> list[Any]:
    waiting: dict[str, list[Any]] = {}
    for kind, state in saved:
        waiting.setdefault(kind, []).append(state)
    return [(waiting.get(_kind(each)) or [each.start()]).pop(0) for each in controllers]
