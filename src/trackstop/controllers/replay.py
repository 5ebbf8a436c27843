"""Running stop rules over a recorded curve."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

from trackstop.controllers.combined import Controllers, as_list
from trackstop.controllers.comparison import Mode, Ties
from trackstop.controllers.protocol import StopRule
from trackstop.controllers.stopping import leaves


@dataclass(frozen=True)
class Replay:
    """What `replay` returns: how a run with the recorded curve would have ended.

    Attributes:
        checks: The number of checks that it would have made.
        best_index: The best of those, from 0; None if none could be best.
        best_value: The value at that check.
        reason: Why it would have ended, as in `Result.reason`; "completed" if no rule fired.

    Example:
        >>> import trackstop as ts
        >>> outcome = ts.replay([1.0, 0.8, 0.7], ts.EarlyStopping(2))
        >>> outcome.checks, outcome.best_value, outcome.reason
        (3, 0.7, 'completed')
    """

    checks: int
    best_index: int | None
    best_value: float | None
    reason: str


def replay(
    values: Iterable[SupportsFloat | None],
    stop: StopRule | Sequence[StopRule] | None,
    *,
    mode: Mode = "min",
    siblings: Iterable[Iterable[SupportsFloat | None]] = (),
    ties: Ties = "miss",
    ignore_first: int = 0,
) -> Replay:
    """Try stop rules on a recorded curve, without training. They decide as they would in `track`.

    A recorded curve has no clock, so `TimeLimit` never fires.

    Args:
        values: One metric's value at each check. None counts as NaN.
        stop: A stop rule, or a list of which any ends the run.
        mode: "min" if lower values are better, "max" if higher ones are.
        siblings: The recorded curves of earlier runs, for `Prune`.
        ties: With "improve", an equal value is a new best and resets patience.
        ignore_first: The first N checks can neither be best nor count for a rule.

    Raises:
        ValueError: An option is wrong, or the rules watch several metrics.

    Example:
        >>> import trackstop as ts
        >>> ts.replay([1.0, 0.8, 0.9, 0.9, 0.7], ts.EarlyStopping(2))
        Replay(checks=4, best_index=1, best_value=0.8, reason='patience')
    """
    rules: list[StopRule] = as_list(stop)
    named = {name for rule in leaves(rules) if (name := getattr(rule, "monitor", None))}
    if len(named) > 1:
        raise ValueError(f"The rules watch {sorted(named)}, but a replay has one curve: keep one.")
    monitor = named.pop() if named else "value"
    controllers = Controllers(monitor, mode, rules, (), ties, ignore_first)
    others = [_floats(curve) for curve in siblings]
    state = controllers.start()
    for index, value in enumerate(_floats(values)):
        state, _, _ = controllers.step(state, {monitor: value}, index, siblings=others)
        if state.stopped:
            break
    best = state.best
    best_index, best_value = (best.index, best.value) if best else (None, None)
    return Replay(state.checks, best_index, best_value, controllers.ending(state).reason)


def _floats(values: Iterable[SupportsFloat | None]) -> list[float]:
    return [math.nan if value is None else float(value) for value in values]
