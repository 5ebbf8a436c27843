"""Telling the cuts of a learning rate from a smooth schedule, by the changes that were recorded."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trackstop.journal.records import RateChange

_SLIGHT = 0.8  # Steps that keep more of the rate than this, one after another, are a slope.


@dataclass(frozen=True)
class Recorded:
    """A change of the rate, with the position and the epoch of the first check after it."""

    check: int
    epoch: int
    change: RateChange


def find_cuts(recorded: Sequence[Recorded], first_epoch: int) -> list[tuple[int, float]]:
    """Each cut as the first check that trained with it and the rate that it gave, in order.

    What `PlateauDecay` does is always a cut, and a warm-up or `ExponentialDecay` never is. A
    scheduler, or the script itself, cuts if it lowers the rate in single steps and otherwise rests.
    """
    cuts = [each for each in recorded if each.change.cause == "plateau"]
    for cause in ("scheduler", "user"):
        for series in _unbroken(each for each in recorded if each.change.cause == cause):
            if _are_cuts(series, first_epoch):
                cuts += series
    return sorted((each.check, each.change.new) for each in cuts if _falls(each.change))


def _unbroken(recorded: Iterable[Recorded]) -> Iterator[list[Recorded]]:
    """Split changes where the rate rested, unless it only waited for the end of the epoch."""
    series: list[Recorded] = []
    for each in recorded:
        if series and each.check - series[-1].check > 1 and each.epoch - series[-1].epoch != 1:
            yield series
            series = []
        series.append(each)
    if series:
        yield series


def _are_cuts(series: Sequence[Recorded], first_epoch: int) -> bool:
    if any(each.change.count > 1 or not _falls(each.change) for each in series):
        return False
    if len(series) == 1:
        return True
    # As from a ReduceLROnPlateau with no patience: alike, steep, and not there from the start.
    kept = [each.change.new / each.change.old for each in series]
    from_start = series[0].check <= 1 or series[0].epoch == first_epoch + 1
    return (
        not from_start and max(kept) <= _SLIGHT and math.isclose(min(kept), max(kept), rel_tol=1e-3)
    )


def _falls(change: RateChange) -> bool:
    return 0 <= change.new < change.old
