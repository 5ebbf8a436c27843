"""The paired test: what a challenger gains over the holder on the same examples."""

import warnings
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
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        # For gains that are all alike, SciPy warns and gives NaN.
        plain = stats.ttest_1samp(gains, 0, axis=-1).confidence_interval(1 - 2 * tail)
        skew = np.nan_to_num(stats.skew(gains, axis=-1))
    mean, error = gains.mean(-1), stats.sem(gains, axis=-1)
    quantile = stats.t.isf(tail, examples - 1)
    doubt = np.sqrt(6 / examples)  # A sample may lack its tail: the skewness's standard error.
    # If k examples differ, chance alone has them all favour the challenger once in 2**k times.
    differing = np.count_nonzero(gains, axis=-1)
    return Gain(
        mean=mean,
        low=np.fmin(plain.low, mean - error * _skewed(quantile, skew - doubt, examples)),
        high=np.fmax(plain.high, mean + error * _skewed(quantile, -skew - doubt, examples)),
        conclusive=(0.5**differing <= tail) & (examples >= FEWEST_EXAMPLES),
    )


def _skewed(quantile: float, skew: Array, examples: int) -> Array:
    """An upper quantile of the t statistic, for a sample that is skewed to the left."""
    of_mean = np.minimum(skew / np.sqrt(examples), -1e-6)
    moved: Array = 3 / of_mean * (np.cbrt(1 + of_mean * (quantile - of_mean / 6)) - 1)
    return moved
