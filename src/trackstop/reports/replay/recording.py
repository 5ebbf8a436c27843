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
    """

    name: str
    values: Sequence[float]
    complete: bool = False

    @property
    def finite(self) -> list[float]:
        """The values that can be best."""
        return [value for value in self.values if math.isfinite(value)]


@dataclass(frozen=True)
class Recording:
    """Comparable curves of one metric, the earliest run first."""

    monitor: str
    mode: Mode
    curves: Sequence[Curve]
