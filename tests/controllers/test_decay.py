"""The rate controllers as pure rules, without an optimizer."""

import math

import pytest

from trackstop import ExponentialDecay, LinearWarmup, PlateauDecay, Schedule
from trackstop.controllers.combined import Controllers


def rates(decay, values, rate=0.1, **options):
    """The rate after each check."""
    judge = Controllers("val_loss", "min", plateaus=[decay], **options)
    state, found = judge.start(), []
    for epoch, value in enumerate(values):
        state, _, cuts = judge.step(state, {"val_loss": value}, epoch)
        state = judge.load(judge.dump(state))
        for cut in cuts:
            rate = cut.apply(rate, 0)
        found.append(rate)
    return pytest.approx(found)


def test_the_cut_comes_at_the_nth_miss_and_the_count_starts_afresh():
    assert rates(PlateauDecay(0.1, patience=2), [0.5] * 5) == [0.1, 0.1, 0.01, 0.01, 0.001]


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({"cooldown": 2}, [1, 1, 1, 1, 1], [8, 4, 4, 4, 2]),
        ({"cooldown": 1}, [1, 1, 0.5, 0.7], [8, 4, 4, 2]),  # A gain in cooldown moves the anchor.
        ({"min_lr": 3}, [1, 1, 1, 1], [8, 4, 3, 3]),
        ({"min_delta": 0.1}, [1, 0.95, 0.85], [8, 4, 4]),
        ({"min_delta": 0.1, "relative": True}, [-10, -10.5, -11.5], [8, 4, 4]),
        ({}, [1, math.nan, -math.inf, 0.5], [8, 4, 2, 2]),
    ],
)
def test_plateau_options(options, values, expected):
    assert rates(PlateauDecay(0.5, patience=1, **options), values, 8) == expected


def test_plateau_decay_follows_the_runs_ties_and_ignored_checks():
    decay = PlateauDecay(0.5, patience=1)
    assert rates(decay, [1, 1, 2], 8, ties="improve") == [8, 8, 4]
    assert rates(decay, [0, 2, 1, 1], 8, ignore_first=2) == [8, 8, 8, 4]


def test_a_rewinding_cut_names_the_best_check_and_still_cuts():
    judge = Controllers("val_loss", "min", plateaus=[PlateauDecay(0.5, patience=2, rewind=True)])
    state = judge.start()
    for epoch, value in enumerate([0.5, 0.6, 0.7]):
        state, _, cuts = judge.step(state, {"val_loss": value}, epoch)
    assert [(cut.rewind, cut.apply(0.1, 0)) for cut in cuts] == [(True, 0.05)]
    assert state.best.epoch == 0


def test_each_group_has_its_floor_and_no_floor_raises_a_rate():
    cut = ExponentialDecay(0.5, min_lr=[0, 0.75, 2]).cut
    assert [cut.apply(1, group) for group in range(3)] == [0.5, 0.75, 1]


def test_warm_up_reaches_the_full_rate_at_its_last_step():
    shares = [LinearWarmup(5).share(done) for done in range(6)]
    assert [0.1 * share for share in shares] == pytest.approx([0.02, 0.04, 0.06, 0.08, 0.1, 0.1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ExponentialDecay(0), "rate=0"),
        (lambda: ExponentialDecay(1.1), "rate=1.1 .* at most 1"),
        (lambda: ExponentialDecay(min_lr=-1), "min_lr=-1"),
        (lambda: PlateauDecay(1), "factor=1 .* below 1"),
        (lambda: PlateauDecay(patience=0), "patience=0"),
        (lambda: PlateauDecay(min_delta=-1), "min_delta=-1"),
        (lambda: PlateauDecay(cooldown=-1), "cooldown=-1"),
        (lambda: PlateauDecay(min_lr=[0, math.nan]), "min_lr=nan"),
        (lambda: PlateauDecay(rewind="yes"), "rewind='yes'"),
        (lambda: LinearWarmup(0), "steps=0"),
        (lambda: LinearWarmup(0.1), "steps=0.1"),
        (lambda: Schedule(0.1, every="epoch"), "scheduler=0.1"),
    ],
)
def test_wrong_options_raise_naming_the_value(build, message):
    with pytest.raises(ValueError, match=message):
        build()
