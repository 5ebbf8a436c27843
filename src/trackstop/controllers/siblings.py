"""The curves of comparable runs, and how those that count steps are lined up with a run."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import overload


@dataclass(frozen=True)
class SiblingCurve:
    """A run's monitor: from check 0 on or, if the run counts steps, at these rising `steps`."""

    values: list[float]
    steps: list[int] | None = None


def by_check(siblings: Iterable[SiblingCurve]) -> list[Sequence[float]]:
    """The curves for a run that numbers its checks. Those that count steps do not compare."""
    return [each.values for each in siblings if each.values and each.steps is None]


def by_step(
    siblings: Iterable[SiblingCurve], index: int, first_step: int, step: int
) -> list[Sequence[float]]:
    """The curves for a run whose check `index` is at `step`, and whose first was at `first_step`.

    Each has a value for each of that run's checks, which are taken to be evenly spaced.
    """
    return [
        _AtSteps(each.values, each.steps, index, first_step, step)
        for each in siblings
        if each.steps
    ]


class _AtSteps(Sequence[float]):
    """A curve's latest value by the step of each of another run's checks, found on demand."""

    def __init__(
        self, values: list[float], steps: list[int], index: int, first_step: int, step: int
    ) -> None:
        self._values, self._steps = values, steps
        self._index, self._step = index, step
        self._spacing = max(0, step - first_step) / index if index else 0.0

    def __len__(self) -> int:
        if self._spacing == 0:
            return self._index + 1
        checks_ahead = math.ceil((self._steps[-1] - self._step) / self._spacing)
        return max(0, self._index + 1 + checks_ahead)

    @overload
    def __getitem__(self, check: int) -> float: ...
    @overload
    def __getitem__(self, check: slice) -> list[float]: ...
    def __getitem__(self, check: int | slice) -> float | list[float]:
        if isinstance(check, slice):
            return [self._value(each) for each in range(len(self))[check]]
        return self._value(range(len(self))[check])

    def _value(self, check: int) -> float:
        step = self._step + round((check - self._index) * self._spacing)
        reached = bisect_right(self._steps, step)
        return self._values[reached - 1] if reached else math.nan
