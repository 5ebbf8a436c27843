"""The one comparison behind best, stopping and plateau decay."""

import math
from typing import Literal

from trackstop.errors import require_choice, require_text

Mode = Literal["min", "max"]
Ties = Literal["miss", "improve"]


def beats(
    value: float,
    anchor: float | None,
    mode: Mode,
    *,
    min_delta: float = 0,
    relative: bool = False,
    ties: Ties = "miss",
) -> bool:
    """Whether `value` is better than `anchor` by more than the margin.

    The margin is `min_delta`, or with `relative` that share of ``abs(anchor)``. With
    ``ties="improve"`` meeting the margin is enough. NaN and infinity beat nothing; every other
    value beats an anchor of None.

    >>> beats(0.95, 1.0, "min", min_delta=0.1), beats(0.85, 1.0, "min", min_delta=0.1)
    (False, True)
    """
    if not math.isfinite(value):
        return False
    if anchor is None:
        return True
    margin = min_delta * abs(anchor) if relative else min_delta
    if mode == "max":
        value, anchor = -value, -anchor
    return value <= anchor - margin if ties == "improve" else value < anchor - margin


def resolve_mode(monitor: str, mode: Mode | None) -> Mode:
    """Return the direction of `monitor`. It is guessed only for a name that ends in "loss"."""
    require_text("monitor", monitor)
    if mode is not None:
        require_choice("mode", mode, ("min", "max"))
        return mode
    if monitor.lower().endswith("loss"):
        return "min"
    raise ValueError(
        f"monitor={monitor!r} needs a direction: pass mode='max' if higher is better, "
        "or mode='min' if lower is."
    )
