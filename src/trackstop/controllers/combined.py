"""One pure step that takes a check through best, the stop rules and plateau decay."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from trackstop.controllers.comparison import Mode, Ties, beats
from trackstop.controllers.decay import Cut, PlateauDecay
from trackstop.controllers.protocol import Observation, StopRule
from trackstop.controllers.stopping import EarlyStopping, Threshold, leaves, require_rules, step_all
from trackstop.errors import require, require_choice, require_int
from trackstop.events import Checked, Event, Improved, PatienceCounted, Stopped

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    """What `run.check` returns. It has no truth value of its own: test one of its fields.

    Attributes:
        should_stop: Whether to leave the loop. Once it is true, it stays so.
        is_best: Whether this check is the best so far, so that its weights were kept.
        patience_counter: The checks in a row without improvement.
        reason: Why to stop, as a word such as "patience"; None until then.
        message: The same as a sentence.

    Example:
        >>> if run.check(val_loss=0.31).should_stop:  # doctest: +SKIP
        ...     print("That was the last epoch.")
    """

    should_stop: bool
    is_best: bool
    patience_counter: int
    reason: str | None = None
    message: str | None = None

    def __bool__(self) -> bool:
        raise TypeError("A Decision is neither true nor false: test .should_stop or .is_best.")


@dataclass(frozen=True)
class Best:
    """The check whose weights are kept. It has a `step` if the run counts steps."""

    index: int
    epoch: int
    value: float
    metrics: Mapping[str, float]
    step: int | None = None

    @property
    def place(self) -> str:
        """Where in the run it was, in words."""
        return place(self.epoch, self.step)


@dataclass(frozen=True)
class ControllerState:
    """Everything that the controllers remember. A run's best and its stop are held here alone.

    Attributes:
        rules: Each stop rule's state.
        plateaus: Each plateau decay's state.
        checks: How many checks have been made.
        counter: The patience counter that is shown.
        stopped: Why the run is to end, once a rule or a listener has said so.
        is_best: Whether the latest check was the best.
    """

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
        outside_events: Sequence[Event] = (),
        elapsed: float = 0.0,
        drops_left: int = 0,
        siblings: Sequence[Sequence[float]] = (),
        step: int | None = None,
    ) -> tuple[ControllerState, list[Event], list[Cut]]:
        """Judge one check; return the new state, the events with `Checked` first, and rate cuts.

        `outside_events` are those of a rule that was stepped elsewhere, as the classic stopper's
        is. The last four arguments are those of `Observation`.
        """
        index = before.checks
        seen = Observation(
            index,
            epoch,
            metrics,
            self.monitor,
            self.mode,
            self.ties,
            elapsed,
            drops_left,
            siblings,
            step,
        )
        value = seen.value
        if index >= self.ignore_first:
            after, events, cuts = self._judge(before, seen, outside_events)
        else:
            after, events, cuts = replace(before, checks=index + 1, is_best=False), [], []
        best = after.best
        checked = Checked(
            index,
            epoch,
            value,
            metrics,
            rates,
            after.counter,
            best_value=best.value if best else None,
            best_epoch=best.epoch if best else None,
            best_metrics=best.metrics if best else {},
            step=step,
            best_step=best.step if best else None,
        )
        return after, [checked, *events], cuts

    def _judge(
        self, old: ControllerState, seen: Observation, outside_events: Sequence[Event]
    ) -> tuple[ControllerState, list[Event], list[Cut]]:
        rule_states, events, stops = step_all(self.rules, old.rules, seen)
        events += [event for event in outside_events if not isinstance(event, Stopped)]
        stops += [event for event in outside_events if isinstance(event, Stopped)]
        plateau_states, cuts = [], []
        for plateau, before in zip(self.plateaus, old.plateaus, strict=True):
            state, cut = plateau.step(before, seen)
            plateau_states.append(state)
            if cut:
                cuts.append(cut)
        best, previous = old.best, old.best.value if old.best else None
        is_best = beats(seen.value, previous, self.mode, ties=self.ties)
        if is_best:
            best = Best(seen.index, seen.epoch, seen.value, seen.metrics, seen.step)
            events.insert(0, Improved(seen.index, seen.epoch, seen.value, previous))
        # The counter shown is the first patience rule's; with none, the checks since the best.
        counted = (event.counter for event in events if isinstance(event, PatienceCounted))
        counter = next(counted, 0 if is_best else old.counter + 1)
        stopped = old.stopped
        if stops and stopped is None:
            stopped = self._choose_stop(stops, seen.value)
            events.append(stopped)
        after = ControllerState(
            rule_states, plateau_states, seen.index + 1, best, counter, stopped, is_best
        )
        return after, events, cuts

    def _choose_stop(self, stops: Sequence[Stopped], value: float) -> Stopped:
        if not math.isfinite(value):
            return Stopped("non_finite", f"{self.monitor} is {value}.")
        # A run that has earned its registration does not lose it to a prune at that check.
        return next((stop for stop in stops if stop.reason != "pruned"), stops[0])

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
            _restored_states(self.rules, data["rules"]),
            _restored_states(self.plateaus, data["plateaus"]),
            data["checks"],
            data["best"] and Best(**data["best"]),
            data["counter"],
            data["stopped"] and Stopped(**data["stopped"]),
        )


def place(epoch: int | None, step: int | None) -> str:
    """A place in a run, in words: by its step, if it has one."""
    return f"epoch {epoch}" if step is None else f"step {step}"


def position_on_axis(index: int, step: int | None) -> int:
    """The MLflow step under which a check's metrics are stored."""
    return index if step is None else step


def as_list(items: T | Sequence[T] | None) -> list[T]:
    """Read an option that takes nothing, one item or a list."""
    if isinstance(items, list | tuple):
        return list(items)
    return [] if items is None else [items]  # type: ignore[list-item]


def _kind(controller: Any) -> str:
    """A name by which a saved state finds its controller again, whatever its settings are now."""
    names = [
        f"{type(rule).__name__}({getattr(rule, 'monitor', None) or ''})"
        for rule in leaves([controller])
    ]
    return f"AllOf({'&'.join(names)})" if hasattr(controller, "rules") else names[0]


def _restored_states(
    controllers: Sequence[StopRule | PlateauDecay], saved: Sequence[tuple[str, object]]
) -> list[object]:
    """For each controller, the next saved state of its kind, or else a fresh one."""
    by_kind: dict[str, list[object]] = {}
    for kind, state in saved:
        by_kind.setdefault(kind, []).append(state)
    states = []
    for controller in controllers:
        candidates = by_kind.get(_kind(controller))
        states.append(candidates.pop(0) if candidates else controller.start())
    return states
