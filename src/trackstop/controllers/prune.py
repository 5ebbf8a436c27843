"""Stopping a run that is very unlikely to beat its siblings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from trackstop.controllers.comparison import Mode, beats
from trackstop.controllers.protocol import Observation
from trackstop.errors import require, require_number, require_text
from trackstop.events import Event, Stopped

_MIN_CHECKS = 3
_MIN_SHARE_OF_LONGEST = 0.02  # However often runs check, their very start says little.
_SAMPLES = 128


class _Progress(NamedTuple):
    """What the rule remembers. In mode "max" values are negated, so lower is better."""

    checks: int = 0
    first: float | None = None
    best: float | None = None
    last: float | None = None
    setbacks: float = 0.0  # The sum of the rises from one check to the next.
    marks: Sequence[
        tuple[int, float, float]
    ] = ()  # (checks, best, setbacks) at the recent reviews.
    next_review: int = 1

    def after(self, value: float) -> "_Progress":
        """The progress after one more check."""
        new = self._replace(checks=self.checks + 1)
        if not math.isfinite(value):
            return new
        if self.first is None or self.best is None or self.last is None:
            marks = [(new.checks, value, 0.0)]
            return new._replace(first=value, best=value, last=value, marks=marks)
        best = min(self.best, value)
        # A blow-up promises no gain, so a setback counts for at most the gain so far.
        setback = min(max(0.0, value - self.last), self.first - best)
        return new._replace(best=best, last=value, setbacks=self.setbacks + setback)

    def reviewed(self) -> "_Progress":
        """Mark this check, keep the marks that span the last third, and set the next review."""
        marks = list(self.marks)
        if self.best is not None and marks[-1][0] < self.checks:
            marks.append((self.checks, self.best, self.setbacks))
        while len(marks) > 1 and 3 * marks[1][0] <= 2 * self.checks:
            del marks[0]
        return self._replace(marks=marks, next_review=self.checks + 1 + self.checks // 10)

    def optimistic_best(self, caution: float) -> float | None:
        """The best so far, improved by the last third's gain and twice its mean setback."""
        if self.best is None:
            return None
        checks_then, best_then, setbacks_then = self.marks[0]
        gain = best_then - self.best
        mean_setback = (self.setbacks - setbacks_then) / max(1, self.checks - checks_then)
        return self.best - caution * (gain + 2 * mean_setback)


@dataclass(frozen=True, init=False)
class Prune:
    """Stop a run that, even given the benefit of the doubt, trails too many of its siblings.

    Siblings are the experiment's runs with the same monitor, mode and dataset label, ended or
    not. The run's best value is first improved by what it gained over the last third of its
    checks, and by twice its mean setback. It is pruned at check n if, of its s siblings,
    ``(s + 5) / (2 * sqrt(n))``, rounded down but at least one, had beaten that by their check n.
    Runs that count steps are compared at the same step, and only with each other.
    A run that leads, or has no siblings, is never pruned. A pruned run is not registered.

    Runs are reviewed from their third check, or from 2% of the longest sibling if that is
    later, and then whenever they have grown by a tenth.

    Args:
        caution: Multiplies the benefit of the doubt and the siblings needed. Higher prunes less.
        same: Names of params, such as a seed or fold, whose values a sibling must share.

    Example:
        >>> import trackstop as ts
        >>> ts.replay([0.9, 0.8, 0.8, 0.7], ts.Prune(), siblings=[[0.5, 0.4, 0.3, 0.2]])
        Replay(checks=3, best_index=1, best_value=0.8, reason='pruned')
    """

    caution: float
    same: tuple[str, ...]
    needs_siblings: ClassVar[bool] = True

    def __init__(self, caution: float = 1.0, *, same: str | Sequence[str] = ()) -> None:
        require_number("caution", caution, 0, ends="(]")
        ok = isinstance(same, str | list | tuple)
        require(ok, "same", same, "a param's name or a list of names, such as ('seed', 'fold')")
        object.__setattr__(self, "caution", caution)
        object.__setattr__(self, "same", (same,) if isinstance(same, str) else tuple(same))
        for name in self.same:
            require_text("same", name)

    def start(self) -> tuple[Any, ...]:
        """No checks yet."""
        return tuple(_Progress())

    def step(
        self, state: Sequence[Any], seen: Observation
    ) -> tuple[tuple[Any, ...], Sequence[Event]]:
        """Count this check and, if a review is due, compare the run with its siblings."""
        now = _Progress(*state).after(seen.value if seen.mode == "min" else -seen.value)
        if now.checks < now.next_review:
            return tuple(now), []
        now = now.reviewed()
        return tuple(now), self._review(now, seen)

    def _review(self, now: _Progress, seen: Observation) -> list[Event]:
        stop = seen.index + 1
        start = stop - now.checks  # What `ignore_first` hides counts for no sibling either.
        curves = [curve for curve in seen.siblings if len(curve) > start]
        longest = max(map(len, curves), default=0)
        if now.checks < _MIN_CHECKS or stop < _MIN_SHARE_OF_LONGEST * longest:
            return []
        own = now.optimistic_best(self.caution)
        bests = [_best(curve, start, stop, seen.mode) for curve in curves]
        ahead = len([best for best in bests if beats(best, own, "min")])
        needed = self.caution * (len(curves) + 5) / (2 * math.sqrt(now.checks))
        if ahead < max(1, math.floor(needed)):
            return []
        message = (
            f"After {stop} checks, {seen.monitor} is well behind {ahead} of {len(curves)} "
            "comparable runs."
        )
        return [Stopped("pruned", message)]


def _best(curve: Sequence[float], start: int, stop: int, mode: Mode) -> float:
    """A sibling's best, negated in mode "max"; NaN if it has none.

    A long curve is sampled, back from its newest point. That bounds the cost, and can only make
    the sibling look worse.
    """
    stop = min(stop, len(curve))
    stride = math.ceil((stop - start) / _SAMPLES)
    first = start + (stop - 1 - start) % stride
    values = filter(math.isfinite, curve[first:stop:stride])
    return min(values, default=math.nan) if mode == "min" else -max(values, default=math.nan)
