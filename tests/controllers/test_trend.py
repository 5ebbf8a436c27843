import json
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trackstop as ts
from trackstop.controllers.trend import _Line


def learning(length=400, noise=0.005):
    draw = random.Random(0)
    return [0.3 + math.exp(-n / 15) + draw.gauss(0, noise) for n in range(length)]


def first_stop(rule, values, drops=lambda index: 0):
    """The checks until `rule` fires, with its state saved and loaded at each."""
    state = rule.start()
    for index, value in enumerate(values):
        seen = ts.Observation(index, index, {"loss": value}, "loss", "min", drops_left=drops(index))
        state, events = rule.step(state, seen)
        saved = json.dumps(state, allow_nan=False)
        assert len(saved) < 300
        state = json.loads(saved)
        if events:
            return index + 1
    return None


def test_it_stops_soon_after_the_curve_levels_off():
    result = ts.replay(learning(), ts.TrendStopping())
    assert result.reason == "trend"
    assert 40 < result.checks < 100
    assert result.best_value < 0.32
    assert first_stop(ts.TrendStopping(), learning()) == result.checks


def test_it_ends_the_creeping_gains_that_patience_waits_for():
    creeping = [1 + 1 / n for n in range(1, 500)]
    assert ts.replay(creeping, ts.EarlyStopping(7)).reason == "completed"
    assert ts.replay(creeping, ts.TrendStopping()).checks == 28


def test_steady_progress_is_never_stopped():
    assert first_stop(ts.TrendStopping(), [-n for n in range(10_000)]) is None


def test_a_lower_min_gain_trains_longer():
    spent = [ts.replay(learning(), ts.TrendStopping(g)).checks for g in (0.5, 0.2, 0.1, 0.03, 0.01)]
    assert spent == sorted(set(spent))


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, -0.3), (1, -50), (1, 1e6), (-100, 100)]
)
def test_scale_offset_and_direction_change_nothing(scale, offset):
    moved = [scale * value + offset for value in learning()]
    result = ts.replay(moved, ts.TrendStopping(), mode="min" if scale > 0 else "max")
    assert result.checks == ts.replay(learning(), ts.TrendStopping()).checks


def test_a_curve_that_only_worsens_ends_after_the_first_wait():
    assert first_stop(ts.TrendStopping(), range(100)) == 16


def test_flat_and_noisy_curves_end():
    assert first_stop(ts.TrendStopping(), [0.0] * 100) == 41
    draw = random.Random(1)
    assert first_stop(ts.TrendStopping(), [draw.gauss(0, 1) for _ in range(1000)]) < 300


def test_a_late_starter_gets_its_chance():
    assert ts.replay([1.3] * 30 + learning(), ts.TrendStopping()).best_value < 0.32


def test_only_a_streak_of_non_finite_checks_ends_the_run():
    result = ts.replay([1.0, 0.9, math.inf, *[math.nan] * 20], ts.TrendStopping())
    assert (result.checks, result.best_value, result.reason) == (7, 0.9, "non_finite")
    patchy = [math.nan if n % 3 == 0 else -n for n in range(100)]
    assert first_stop(ts.TrendStopping(), patchy) is None


def test_it_waits_for_a_schedule_and_afresh_after_the_last_drop():
    def drops(index):
        return int(index < 200)

    assert first_stop(ts.TrendStopping(), learning(), drops) == 216
    assert first_stop(ts.TrendStopping(wait_for_schedule=False), learning(), drops) < 100
    assert first_stop(ts.TrendStopping(), [1.0, *[math.nan] * 9], drops) == 6


def test_it_does_not_wait_for_more_drops_after_one_that_brought_nothing():
    worsening = [1 / (1 + n) if n < 10 else 0.2 for n in range(300)]
    assert first_stop(ts.TrendStopping(), worsening, lambda index: 5 - index // 50) == 66


def test_ignored_checks_are_not_part_of_the_gain():
    result = ts.replay([1e9, *learning()], ts.TrendStopping(), ignore_first=1)
    assert result.checks == 1 + ts.replay(learning(), ts.TrendStopping()).checks


@given(st.lists(st.floats(), max_size=40))
def test_any_values_leave_a_state_that_can_be_saved(values):
    assert first_stop(ts.TrendStopping(), values) in (None, *range(5, 41))


def test_the_running_line_is_the_weighted_least_squares_line():
    values, line = np.array(learning(50, noise=0.1)), _Line()
    for value in values:
        line = line.add(value, memory=8)
    x = np.arange(50)
    weights = (7 / 8) ** x[::-1]
    (slope, _), (squares,), *_ = np.polyfit(x, values, 1, w=np.sqrt(weights), full=True)
    assert (line.slope, line.residual) == pytest.approx((slope, math.sqrt(squares)))


@pytest.mark.parametrize("min_gain", [0, -1, math.nan, "0.1", True])
def test_a_wrong_min_gain_is_refused(min_gain):
    with pytest.raises(ValueError, match="min_gain="):
        ts.TrendStopping(min_gain)
