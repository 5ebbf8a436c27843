"""What a range of stop rules would have spent and missed on recorded curves."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trackstop.controllers.comparison import Mode
from trackstop.controllers.protocol import StopRule
from trackstop.controllers.prune import Prune
from trackstop.controllers.replay import replay
from trackstop.controllers.stopping import EarlyStopping
from trackstop.controllers.trend import TrendStopping
from trackstop.reports.replay.recording import Curve, Recording

_PATIENCES = (2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500, 1000)
_MIN_GAINS = (0.3, 0.2, 0.1, 0.05, 0.02, 0.01)
_CAUTIONS = (0.7, 1.0, 1.5)
_FEWEST_FOR_A_SWEEP = 3


@dataclass(frozen=True)
class Verdict:
    """One rule on all of the curves.

    A share is of the gain: from the runs' median first value to the best of all. Values worse
    than that median count as equal to it.

    Attributes:
        rule: What to pass as `stop`.
        family: The name of the rule's class; for a list, of its last rule.
        setting: The value of that rule's first option.
        checks: The checks spent, over all runs.
        checks_share: Their share of the checks recorded.
        missed: The mean distance from a run's best at the stop to its best on record.
        missed_share: That distance as a share.
        winner_missed_share: The same for the best of all runs.
        unjudged: The runs whose record ends, perhaps early, before the rule would have fired.
            They count as spending all of their checks and missing nothing.
        steps: The steps that those checks took, if the runs count steps.
    """

    rule: str
    family: str
    setting: float
    checks: int
    checks_share: float
    missed: float
    missed_share: float
    winner_missed_share: float
    unjudged: int
    steps: int | None = None


def judge(recording: Recording) -> list[Verdict]:
    """Replay patience, trend and, for a sweep, pruning rules. Every curve needs a finite value."""
    longest = max(len(curve.values) for curve in recording.curves)
    return [_verdict(recording, *each) for each in _candidates(len(recording.curves), longest)]


def _candidates(runs: int, longest: int) -> Iterator[tuple[str, float, list[StopRule]]]:
    for patience in _PATIENCES:
        if patience < longest or patience <= 20:
            yield f"EarlyStopping({patience})", patience, [EarlyStopping(patience)]
    for min_gain in _MIN_GAINS:
        yield f"TrendStopping({min_gain})", min_gain, [TrendStopping(min_gain)]
    if runs < _FEWEST_FOR_A_SWEEP:
        return
    for caution in _CAUTIONS:
        yield f"[EarlyStopping(20), Prune({caution})]", caution, [EarlyStopping(20), Prune(caution)]


def _verdict(recording: Recording, text: str, setting: float, rules: list[StopRule]) -> Verdict:
    curves = recording.curves
    sign = 1 if recording.mode == "min" else -1
    spent = _checks_spent(curves, recording.mode, rules)
    # Lower is better from here on. Values are capped at the usual start, or the ups and downs of
    # one diverged run would outweigh all that the others gain.
    start = statistics.median(sign * curve.finite[0] for curve in curves)

    def best(values: Sequence[float]) -> float:
        return min([start, *(sign * value for value in values if math.isfinite(value))])

    bests = [best(curve.values) for curve in curves]
    kept = [best(curve.values[:n]) for curve, n in zip(curves, spent, strict=True)]
    missed = statistics.fmean(kept) - statistics.fmean(bests)
    total_gain = (start - min(bests)) or 1
    used_up = [curve for curve, n in zip(curves, spent, strict=True) if n == len(curve.values)]
    return Verdict(
        rule=text,
        family=type(rules[-1]).__name__,
        setting=setting,
        checks=sum(spent),
        checks_share=sum(spent) / sum(len(curve.values) for curve in curves),
        missed=missed,
        missed_share=missed / total_gain,
        winner_missed_share=(min(kept) - min(bests)) / total_gain,
        unjudged=len([curve for curve in used_up if not curve.complete]),
        steps=recording.steps_until(spent),
    )


def _checks_spent(curves: Sequence[Curve], mode: Mode, rules: Sequence[StopRule]) -> list[int]:
    """The checks of each run, which sees the earlier ones up to where they stopped."""
    done: list[Sequence[float]] = []
    for curve in curves:
        siblings = done if isinstance(rules[-1], Prune) else ()
        outcome = replay(curve.values, rules, mode=mode, siblings=siblings)
        done.append(curve.values[: outcome.checks])
    return [len(values) for values in done]
