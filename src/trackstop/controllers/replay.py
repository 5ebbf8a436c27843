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
    """What would have happened: the checks spent, the best among them, and why it ended."""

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
    """Run rules over the recorded `values` of one metric, as `track` would have. None is NaN.

    `siblings` are the recorded curves of earlier runs, for `Prune`.

    >>> from trackstop import EarlyStopping
    >>> replay([1.0, 0.8, 0.9, 0.9, 0.7], EarlyStopping(2))
    Replay(checks=4, best_index=1, best_value=0.8, reason='patience')
    """
    rules: list[StopRule] = as_list(stop)
    named = {name for rule in leaves(rules) if (name := getattr(rule, "monitor", None))}
    if len(named) > 1:
        raise ValueError(f"The rules watch {sorted(named)}, but a replay has one curve: keep one.")
    controllers = Controllers(next(iter(named), "value"), mode, rules, (), ties, ignore_first)
    others = [_floats(curve) for curve in siblings]
    state = controllers.start()
    for index, value in enumerate(_floats(values)):
        state, _, _ = controllers.step(state, {controllers.monitor: value}, index, siblings=others)
        if state.stopped:
            break
    best = state.best
    best_index, best_value = (best.index, best.value) if best else (None, None)
    return Replay(state.checks, best_index, best_value, controllers.ending(state).reason)


def _floats(values: Iterable[SupportsFloat | None]) -> list[float]:
    return [math.nan if value is None else float(value) for value in values]
