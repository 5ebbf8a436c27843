"""Stopping when the curve's trend promises too little."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from trackstop.controllers.comparison import beats
from trackstop.controllers.patience import Drops
from trackstop.controllers.protocol import Observation
from trackstop.errors import require_choice, require_number
from trackstop.events import Event, Stopped

_DEVIATIONS = 4
_NON_FINITE_IN_A_ROW = 5
_LARGEST = 1e300  # Leaves room for the sums of a fit.


class _Line(NamedTuple):
    """A least-squares line in which old points fade. It is updated without keeping them."""

    weight: float = 0.0
    age: float = 0.0  # The points' mean distance from the newest one, in checks.
    spread: float = 0.0  # The sum of squares of their ages about that mean.
    mean: float = 0.0
    slope: float = 0.0
    residual: float = 0.0  # A root of a sum of squares, so that no scale overflows.

    def add(self, value: float, memory: float) -> "_Line":
        """The line after one more point, which fades the others by ``1 - 1 / memory``."""
        if not self.weight:
            return _Line(weight=1.0, mean=value)
        fade = 1 - 1 / memory
        old = fade * self.weight
        ahead = self.age + 1  # The new point's distance from the old points' mean.
        share = old / (old + 1)
        spread = fade * self.spread + share * ahead**2
        error = value - self.mean - self.slope * ahead
        unexplained = error * math.sqrt(share * fade * self.spread / spread)
        return _Line(
            weight=old + 1,
            age=share * ahead,
            spread=spread,
            mean=self.mean + (value - self.mean) / (old + 1),
            slope=self.slope + error * (share * ahead / spread),
            residual=math.hypot(math.sqrt(fade) * self.residual, unexplained),
        )

    def optimistic_gain(self, checks: float) -> float:
        """An optimistic forecast of the fall over this number of further checks."""
        return -self.slope * checks + _DEVIATIONS * self.residual / math.sqrt(self.weight)


class _Progress(NamedTuple):
    """What the rule remembers. In mode "max" values are negated, so lower is better."""

    line: Sequence[float] = tuple(_Line())
    first: float | None = None
    best: float | None = None
    checks: int = 0
    misses: int = 0
    non_finite: int = 0
    since_drop: int = 0
    drops: int = 0
    drop_in_vain: bool = False

    @property
    def schedule(self) -> Drops:
        """What it remembers of a step schedule."""
        return Drops(self.drops, self.drop_in_vain)

    def after(self, value: float, drops_left: int) -> "_Progress":
        """The progress after one more check."""
        afresh = self.schedule.gives_fresh_start(drops_left)
        old = self._replace(misses=0, since_drop=0) if afresh else self
        drops, in_vain = old.schedule.after(drops_left, gained=beats(value, old.best, "min"))
        new = old._replace(
            checks=old.checks + 1, since_drop=old.since_drop + 1, drops=drops, drop_in_vain=in_vain
        )
        if not math.isfinite(value):
            return new._replace(misses=old.misses + 1, non_finite=old.non_finite + 1)
        value = max(-_LARGEST, min(value, _LARGEST))
        improved = beats(value, old.best, "min")
        return new._replace(
            line=tuple(_Line(*old.line).add(value, memory=max(4, new.checks / 20))),
            first=value if old.first is None else old.first,
            best=value if improved else old.best,
            misses=0 if improved else old.misses + 1,
            non_finite=0,
        )


@dataclass(frozen=True)
class TrendStopping:
    """Stop when training half as long again promises less than `min_gain` of the gain so far.

    The promise is optimistic: the slope of a line through the recent checks, carried forward,
    plus four deviations from that line. The gain so far runs from the first check to the best.
    Neither depends on the metric's scale, offset or sign.

    The rule waits for ``5 / sqrt(min_gain)`` checks. A curve too flat or noisy to forecast ends
    after ``4 / min_gain`` misses in a row, once these are half of the run, and any curve ends
    after five NaN or infinite checks in a row.

    Args:
        min_gain: Lower trains longer. What a run really misses is well below this share.
        wait_for_schedule: Wait for the next drop of a step schedule given as `decay`, and afresh
            after it, unless the drop before has brought no gain.

    Example:
        >>> import trackstop as ts
        >>> ts.replay([1 + 1 / n for n in range(1, 1000)], ts.TrendStopping()).checks
        28
    """

    min_gain: float = 0.1
    _: KW_ONLY
    wait_for_schedule: bool = True

    def __post_init__(self) -> None:
        require_number("min_gain", self.min_gain, 0, ends="(]")
        require_choice("wait_for_schedule", self.wait_for_schedule, (True, False))

    def start(self) -> tuple[Any, ...]:
        """No checks yet."""
        return tuple(_Progress())

    def step(
        self, state: Sequence[Any], seen: Observation
    ) -> tuple[tuple[Any, ...], Sequence[Event]]:
        """Add this check to the line, and weigh what the line promises."""
        value = seen.value if seen.mode == "min" else -seen.value
        now = _Progress(*state).after(value, seen.drops_left if self.wait_for_schedule else 0)
        why = self._why_stop(now)
        if why is None:
            return tuple(now), []
        return tuple(now), [Stopped("trend", f"{seen.monitor} {why}.")]

    def _why_stop(self, now: _Progress) -> str | None:
        if now.non_finite >= _NON_FINITE_IN_A_ROW:
            return f"was not finite for {now.non_finite} checks in a row"
        if now.first is None or now.best is None or now.non_finite or now.schedule.are_awaited:
            return None
        if now.since_drop < max(3, 5 / math.sqrt(self.min_gain)):
            return None
        if _Line(*now.line).optimistic_gain(now.checks / 2) < self.min_gain * (
            now.first - now.best
        ):
            return (
                f"is unlikely to add {100 * self.min_gain:.3g}% to its gain so far in another "
                f"{now.checks // 2} checks"
            )
        if now.misses >= max(4 / self.min_gain, now.checks / 2):
            return f"did not improve for {now.misses} checks in a row"
        return None
