import math

import pytest

from trackstop import TrackstopError
from trackstop.reports.replay.recommend import advise
from trackstop.reports.replay.recording import Curve, Recording

# Best at check 1, then three misses before the real best.
DIP = [2.0, 1.2, 1.3, 1.3, 1.3, 1.0, *[1.5] * 34]


def advice_on(*curves, mode="min", complete=True, **options):
    return advise(Recording("m", mode, [Curve("", c, complete) for c in curves]), **options)


def verdict(advice, rule):
    return next(each for each in advice.rules if each.rule == rule)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_cheapest_rule_within_the_tolerance_is_recommended(mode, sign):
    values = [sign * value for value in DIP]
    advice = advice_on(values, mode=mode)
    hasty = verdict(advice, "EarlyStopping(3)")
    assert (hasty.checks, hasty.checks_share) == (5, 5 / 40)
    assert (hasty.missed, hasty.missed_share) == pytest.approx((0.2, 0.2))
    assert (advice.recommended.rule, advice.recommended.checks) == ("EarlyStopping(5)", 11)
    assert advice_on(values, mode=mode, tolerance=0.25).recommended.rule == "EarlyStopping(2)"


def test_a_record_that_ends_too_early_judges_no_patient_rule():
    advice = advice_on(DIP[:11], complete=False)
    assert [verdict(advice, f"EarlyStopping({n})").unjudged for n in (3, 5, 20)] == [0, 1, 1]
    assert advice.recommended is None
    assert "stopped too early" in advice.notes[0]


def test_a_run_that_improves_to_its_last_check_gets_no_rule():
    advice = advice_on([-n for n in range(50)])
    assert advice.recommended is None
    assert not any(each.unjudged for each in advice.rules)


def test_a_sweep_is_offered_pruning():
    advice = advice_on(*([floor + 1 - n / 50 for n in range(50)] for floor in range(8)))
    assert advice.recommended is None
    pick = advice.recommended_for_sweep
    assert (pick.family, pick.checks, pick.winner_missed_share) == ("Prune", 50 + 7 * 3, 0)


def test_runs_that_learn_nothing_do_not_sway_the_advice():
    idle = [2.0] * 30 + [1.9999]
    diverged = [1e6] * 30 + [1e3]
    advice = advice_on(DIP, idle, diverged, [math.nan] * 9)
    assert (advice.runs, advice.recommended.rule) == (3, "EarlyStopping(5)")
    assert "no finite value: 1" in advice.notes[-1]


def test_a_flat_curve_misses_nothing():
    assert {each.missed_share for each in advice_on([1.0] * 30).rules} == {0}


@pytest.mark.parametrize("values", [[1.0], [math.nan] * 5])
def test_there_must_be_a_curve(values):
    with pytest.raises(TrackstopError, match="no curve of 'm'"):
        advice_on(values)
