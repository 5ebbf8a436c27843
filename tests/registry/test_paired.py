"""The paired test, against SciPy's and in a small run of benchmarks/promotion.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from trackstop.registry.paired import paired_gain

pytestmark = pytest.mark.filterwarnings("error")
SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "promotion.py"))


@pytest.mark.parametrize(("tried", "level"), [(1, 0.95), (10, 0.995)])
def test_symmetric_gains_get_the_interval_of_the_paired_t_test(tried, level):
    noise = np.random.default_rng(0).normal(size=1000)
    gains = 0.3 + np.concatenate([noise, -noise])
    gain = paired_gain(gains, 0.95, tried)
    expected = stats.ttest_rel(gains, np.zeros(2000)).confidence_interval(level)
    assert gain.low <= expected.low < expected.high <= gain.high
    assert (gain.low, gain.high) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("differing", "wins"), [(0, False), (5, False), (20, True), (100, True)])
def test_a_few_examples_that_differ_prove_nothing(differing, wins):
    gains = (np.arange(100) < differing).astype(float)
    assert paired_gain(gains, 0.95, 1).exceeds(0) == wins


@pytest.mark.parametrize("challengers", [1, 10])
@pytest.mark.parametrize("kind", SIMULATION["SCORES"])
def test_an_equally_good_challenger_is_seldom_promoted_and_a_better_one_mostly(kind, challengers):
    (losses_of, gain), share = SIMULATION["SCORES"][kind], SIMULATION["promoted_share"]
    assert share(losses_of, 30, challengers, trials=4000) <= 0.05
    assert share(losses_of, 200, challengers, trials=1500) <= 0.05
    assert share(losses_of, 3000, challengers, trials=100, gain=gain) >= 0.9
