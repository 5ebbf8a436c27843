"""Counting misses in a row, for stopping and plateau decay alike."""

from typing import Protocol

from trackstop.controllers.comparison import Mode, Ties, beats
from trackstop.errors import require_choice, require_int, require_number

Count = tuple[float | None, int]
"""The anchor that a check must beat, and the misses since it was set."""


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
