"""The paired test: what a challenger gains over the holder on the same examples."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Array = NDArray[np.float64]

FEWEST_EXAMPLES = 10


@dataclass(frozen=True)
class Gain:
    """The mean gain and its confidence interval, each with one value for each pair of models.

    Attributes:
        mean: The mean of the examples' gains.
        low: The interval's lower end.
        high: Its upper end.
        conclusive: Whether the models differ on enough examples for any test to tell.
    """

    mean: Array
    low: Array
    high: Array
    conclusive: NDArray[np.bool_]

    def exceeds(self, min_gain: float) -> NDArray[np.bool_]:
        """Whether the gain is more than `min_gain`, with the interval's confidence."""
        return self.conclusive & (self.low > min_gain * (1 + 1e-9))


def paired_gain(gains: Array, confidence: float, tried: int) -> Gain:
    """A paired t-test on `gains`: the challenger's advantage on each example, along the last axis.

    The two-sided interval holds for all of the `tried` challengers at once (Bonferroni). It is
    widened on the side to which the gains are skewed (Hall's transformation), because a model
    that is a little better on most examples and far worse on a few fools the plain test.

    >>> gains = np.random.default_rng(0).normal(0.3, 1, size=400)
    >>> bool(paired_gain(gains, 0.95, tried=1).exceeds(0))
    True
    """
    examples = gains.shape[-1]
    tail = (1 - confidence) / (2 * tried)
    mean, error = gains.mean(-1), stats.sem(gains, axis=-1)
    quantile = stats.t.isf(tail, examples - 1)
    skew = _skewness(gains) / np.sqrt(examples)
    # If k examples differ, chance alone has them all favour the challenger once in 2**k times.
    differing = np.count_nonzero(gains, axis=-1)
    return Gain(
        mean=mean,
        low=mean - error * _widened(quantile, skew),
        high=mean + error * _widened(quantile, -skew),
        conclusive=(0.5**differing <= tail) & (examples >= FEWEST_EXAMPLES),
    )


def _skewness(gains: Array) -> Array:
    """Zero for gains that are all alike, of which SciPy's would warn."""
    centred = gains - gains.mean(-1, keepdims=True)
    spread = centred.std(-1, keepdims=True)
    standard = np.divide(centred, spread, out=np.zeros_like(centred), where=spread > 0)
    skewness: Array = (standard * standard * standard).mean(-1)
    return skewness


def _widened(quantile: float, skew: Array) -> Array:
    """The quantile of the t statistic for this skewness of the mean, where that is larger."""
    skew = np.minimum(skew, -1e-6)
    corrected = 3 / skew * (np.cbrt(1 + skew * (quantile - skew / 6)) - 1)
    widened: Array = np.maximum(quantile, corrected)
    return widened
