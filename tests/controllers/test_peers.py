"""Decisions beside torch, Lightning and Ignite, with options mapped as in docs/migration.md."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine
from ignite.handlers import EarlyStopping as IgniteStopping
from lightning.pytorch.callbacks import EarlyStopping as LightningStopping
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trackstop import EarlyStopping, PlateauDecay, Threshold, replay
from trackstop.controllers.combined import Controllers


def cases(count=200, gaps=False):
    """Noisy positive curves, on a grid so that ties occur, each with a source of options."""
    for seed in range(count):
        rng = random.Random(seed)
        mode, noise, speed = rng.choice(["min", "max"]), rng.uniform(0, 0.2), rng.uniform(2, 15)
        falling = [1 + math.exp(-i / speed) + rng.uniform(-noise, noise) for i in range(40)]
        curve = [round((v if mode == "min" else 3 - v) * 64) / 64 for v in falling]
        if gaps:
            curve = [math.nan if rng.random() < 0.03 else value for value in curve]
        yield curve, mode, rng


def torch_rates(curve, **options):
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (1.0, 0.1)]
    scheduler = ReduceLROnPlateau(torch.optim.SGD(groups), **options)
    for value in curve:
        scheduler.step(value)
        yield scheduler.get_last_lr()


def our_rates(curve, decay, mode="min"):
    judge = Controllers("value", mode, plateaus=[decay])
    state, rates = judge.start(), [1.0, 0.1]
    for epoch, value in enumerate(curve):
        state, _, cuts = judge.step(state, {"value": value}, epoch)
        for cut in cuts:
            rates = [cut.apply(rate, group) for group, rate in enumerate(rates)]
        yield rates


def lightning_checks(curve, **options):
    stopper = LightningStopping("value", **options)
    strategy = SimpleNamespace(reduce_boolean_decision=lambda decision, all: decision)
    trainer = SimpleNamespace(fast_dev_run=False, should_stop=False, current_epoch=0)
    trainer.strategy = strategy
    for checks, value in enumerate(curve, 1):
        trainer.callback_metrics = {"value": torch.tensor(value, dtype=torch.float64)}
        stopper._run_early_stopping_check(trainer)
        if trainer.should_stop:
            return checks
    return len(curve)


def ignite_checks(curve, **options):
    engine = Engine(lambda _, value: value)
    stopper = IgniteStopping(score_function=lambda e: e.state.output, trainer=engine, **options)
    for checks, engine.state.output in enumerate(curve, 1):
        stopper(engine)
        if engine.should_terminate:
            return checks
    return len(curve)


def test_plateau_decay_equals_torch_with_one_more_patience():
    finals = set()
    for curve, mode, rng in cases(gaps=True):
        patience, delta = rng.randrange(4), rng.choice([0, 1 / 64, 1 / 16])
        kind = rng.choice(["rel", "abs"])
        shared = {"factor": 0.5, "cooldown": rng.randrange(3)}
        shared["min_lr"] = rng.choice([0, 0.2, [0.05, 0.01]])
        margin = {"threshold": delta, "threshold_mode": kind}
        theirs = list(torch_rates(curve, mode=mode, patience=patience, eps=0, **margin, **shared))
        ours = PlateauDecay(
            patience=patience + 1, min_delta=delta, relative=kind == "rel", **shared
        )
        assert list(our_rates(curve, ours, mode)) == theirs
        finals.add(theirs[-1][0])
    assert len(finals) > 10


def test_early_stopping_equals_lightning():
    lengths = set()
    for curve, mode, rng in cases(gaps=True):
        shared = {"patience": rng.randint(1, 8), "min_delta": rng.choice([0, 1 / 64, 1 / 16])}
        shared["check_finite"] = rng.random() < 0.5
        # Off the grid: a value equal to the target is a deliberate difference.
        target, diverged = (1.001, 2.1) if mode == "min" else (1.999, 0.9)
        bounds = {"stopping_threshold": target, "divergence_threshold": diverged}
        rules = [EarlyStopping(**shared)]
        if shared["check_finite"]:
            rules.append(Threshold(target, diverged))
            shared |= bounds
        lengths.add(checks := lightning_checks(curve, mode=mode, **shared))
        assert replay(curve, rules, mode=mode).checks == checks
    assert len(lengths) > 20


def test_early_stopping_equals_ignite():
    lengths = set()
    for curve, mode, rng in cases():
        patience, delta = rng.randint(1, 8), rng.choice([0, 1 / 64, 1 / 16])
        kind = rng.choice(["rel", "abs"])
        margin = {"threshold": delta, "threshold_mode": kind, "cumulative": delta > 0}
        lengths.add(checks := ignite_checks(curve, patience=patience, mode=mode, **margin))
        rule = EarlyStopping(patience, min_delta=delta, relative=kind == "rel")
        assert replay(curve, rule, mode=mode).checks == checks
    assert len(lengths) > 20


def first_cut(rates):
    return next((check for check, (rate, _) in enumerate(rates, 1) if rate < 1), None)


def test_torch_cuts_one_check_later():
    assert first_cut(our_rates([0.5] * 9, PlateauDecay(patience=2))) == 3
    assert first_cut(torch_rates([0.5] * 9, patience=2)) == 4


def test_torch_and_ignite_take_a_worse_negative_value_for_a_relative_gain():
    worsening, margin = [-1, -0.99, -0.98, -0.97], {"min_delta": 0.1, "relative": True}
    assert first_cut(torch_rates(worsening, patience=0, threshold=0.1)) is None
    assert (
        ignite_checks(worsening, patience=1, mode="min", threshold=0.1, threshold_mode="rel") == 4
    )
    assert first_cut(our_rates(worsening, PlateauDecay(patience=1, **margin))) == 2
    assert replay(worsening, EarlyStopping(1, **margin)).checks == 2


def test_torch_skips_tiny_cuts():
    assert list(torch_rates([1] * 20, patience=0))[-1][0] == pytest.approx(1e-8)
    assert list(our_rates([1] * 20, PlateauDecay(patience=1)))[-1][0] < 1e-18


def test_nan_is_a_gain_to_ignite_the_end_to_lightning_and_a_miss_here():
    curve = [0.5, *[math.nan] * 5]
    assert ignite_checks(curve, patience=2, mode="min") == 6
    assert lightning_checks(curve, patience=2) == 2
    assert replay(curve, EarlyStopping(2)).checks == 3


def test_ignite_does_not_add_up_small_gains_by_default():
    curve = [1 - 0.06 * i for i in range(9)]
    assert ignite_checks(curve, patience=2, mode="min", threshold=0.1) == 3
    assert replay(curve, EarlyStopping(2, min_delta=0.1)).checks == 9


def test_lightning_needs_the_target_beaten_not_met():
    assert lightning_checks([1, 0.5, 0.25, 0], stopping_threshold=0.5) == 3
    assert replay([1, 0.5, 0.25, 0], Threshold(target=0.5)).checks == 2
