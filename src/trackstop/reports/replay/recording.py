"""Recorded curves, wherever they came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trackstop.controllers.comparison import Mode


@dataclass(frozen=True)
class Curve:
    """One run's values, one per check.

    Attributes:
        name: The run or file.
        values: The values; may hold NaN and infinity.
        complete: Whether the run is known to have trained for as long as it was allowed to.
        steps: The step of each check, if the run counts steps.
    """

    name: str
    values: Sequence[float]
    complete: bool = False
    steps: Sequence[int] | None = None

    @property
    def finite(self) -> list[float]:
        """The values that can be best."""
        return [value for value in self.values if math.isfinite(value)]


@dataclass(frozen=True)
class Recording:
    """Comparable curves of one metric, the earliest run first, and notes on their reading."""

    monitor: str
    mode: Mode
    curves: Sequence[Curve]
    notes: Sequence[str] = ()

    def steps_until(self, checks: Sequence[int]) -> int | None:
        """The steps that all runs train for so many checks each; None unless all count steps."""
        pairs = zip(self.curves, checks, strict=True)
        steps = [curve.steps[count - 1] for curve, count in pairs if curve.steps]
        return sum(steps) if len(steps) == len(self.curves) else None

    @property
    def steps(self) -> int | None:
        """The steps that all runs trained up to their last check; None unless all count steps."""
        return self.steps_until([len(curve.values) for curve in self.curves])
