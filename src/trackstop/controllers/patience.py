"""Counting misses in a row, for stopping and plateau decay alike."""

from typing import NamedTuple, Protocol

from trackstop.controllers.comparison import Mode, Ties, beats
from trackstop.errors import require_choice, require_int, require_number

Count = tuple[float | None, int]
"""The anchor that a check must beat, and the misses since it was set."""


class Drops(NamedTuple):
    """What a stop rule remembers of a step schedule, which it waits for while that pays.

    Attributes:
        left: The drops still to come.
        in_vain: Whether there has been a drop, and no gain since.
    """

    left: int = 0
    in_vain: bool = False

    @property
    def are_awaited(self) -> bool:
        """Whether a plateau is no reason to stop."""
        return self.left > 0 and not self.in_vain

    def gives_fresh_start(self, left: int) -> bool:
        """Whether a drop that was awaited has come, given the drops that are now `left`."""
        return left < self.left and not self.in_vain

    def after(self, left: int, *, gained: bool) -> "Drops":
        """The memory after one more check."""
        return Drops(left, (self.in_vain or left < self.left) and not gained)


class Patient(Protocol):
    """The settings of a rule that counts misses."""

    @property
    def patience(self) -> int: ...
    @property
    def min_delta(self) -> float: ...
    @property
    def relative(self) -> bool: ...


def validate(rule: Patient) -> None:
    """Refuse settings that no count can use."""
    require_int("patience", rule.patience, 1)
    require_number("min_delta", rule.min_delta, 0)
    require_choice("relative", rule.relative, (True, False))


def count(rule: Patient, before: Count, value: float, mode: Mode, ties: Ties) -> Count:
    """Return the count after a check of `value`. The anchor moves only on a non-miss."""
    anchor, misses = before
    if beats(value, anchor, mode, min_delta=rule.min_delta, relative=rule.relative, ties=ties):
        return value, 0
    return anchor, misses + 1
