"""At which steps an average is updated, and how much weight each update gets."""

import math
from collections.abc import Mapping
from typing import Any

# Step n has the weight _RECENCY / (n + _RECENCY - 1), so its share grows as about n ** 6.
_RECENCY = 7
_LONGEST_STRIDE = 4
_UPDATES_PER_CHECK = 4


class Window:
    """Counts steps. With several optimizers, a step is one turn of them all.

    Neighbouring steps are alike, so a growing window takes only every fourth, with the weight of
    all four. It takes more where checks are so close that they would see no change.

    Args:
        decay: That of an exponential average, which takes every step; None for a growing window.
        optimizers: How many there are.
        every_step: Take every step in any case.
    """

    def __init__(self, decay: float | None, optimizers: int, every_step: bool) -> None:
        self._decay, self._optimizers = decay, optimizers
        self._every_step = every_step or decay is not None
        self._steps = self._updated_at = self._checked_at = self._between_checks = 0
        self._stepped: list[int] = []  # The optimizers that have had their turn in this step.
        self._follows_check = False

    def begin_step(self) -> bool:
        """Return whether this is the first call since a check."""
        follows_check, self._follows_check = self._follows_check, False
        return follows_check

    def end_step(self, optimizer: int) -> float | None:
        """Count a step of the optimizer of this index. Return the update's weight if one is due."""
        if optimizer in self._stepped:  # The others sit this step out.
            self._stepped = [optimizer]
        elif len(self._stepped) + 1 == self._optimizers:
            self._stepped = []
        else:
            self._stepped.append(optimizer)
            return None
        self._steps += 1
        last = self._updated_at
        if last and self._steps - last < self._stride():
            return None
        self._updated_at = self._steps
        if self._decay is not None:
            return 1 - self._decay
        new_steps = range(last + 1, self._steps + 1)
        return 1 - math.prod(1 - _RECENCY / (n + _RECENCY - 1) for n in new_steps)

    def count_check(self) -> None:
        """A check has been made."""
        self._follows_check = True
        if self._steps > self._checked_at:
            self._between_checks, self._checked_at = self._steps - self._checked_at, self._steps

    def state_dict(self) -> dict[str, Any]:
        """The counters as plain data."""
        return {
            "steps": self._steps,
            "updated_at": self._updated_at,
            "checked_at": self._checked_at,
            "between_checks": self._between_checks,
            "stepped": list(self._stepped),
            "follows_check": self._follows_check,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Undo `state_dict`."""
        self._steps, self._updated_at = state["steps"], state["updated_at"]
        self._checked_at, self._between_checks = state["checked_at"], state["between_checks"]
        self._stepped, self._follows_check = list(state["stepped"]), state["follows_check"]

    def _stride(self) -> int:
        if self._every_step:
            return 1
        between_checks = max(self._between_checks, self._steps - self._checked_at)
        return min(_LONGEST_STRIDE, between_checks // _UPDATES_PER_CHECK)
