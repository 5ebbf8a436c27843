"""Following the steps of other people's optimizers."""

import pytest
import torch
from pytest import approx
from support.optimizers import WRAPPERS, Counting, Slow, TwoPhase, wrapped
from torch.optim import lr_scheduler as lrs

import trackstop as ts
from trackstop.optim.steps import StepObserver

NEED_STEPS = {
    "warm-up": lambda optimizer: {"decay": ts.LinearWarmup(8)},
    "one cycle": lambda optimizer: {"decay": lrs.OneCycleLR(optimizer, 1, total_steps=9)},
    "penalty": lambda optimizer: {"regularize": ts.L2(0.1)},
}


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_warm_up_follows_any_optimizer(offline, wrap):
    model, inner, optimizer, train_step = wrapped(wrap)
    used = []
    with ts.track(model, optimizer, decay=ts.LinearWarmup(4), **offline) as run:
        for _ in run.epochs(5):
            used.append(inner.param_groups[0]["lr"])
            train_step()
            run.check(val_loss=1)
    assert used == approx([0.025, 0.05, 0.075, 0.1, 0.1])
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("made_for", ["wrapper", "inner"])
def test_a_scheduler_may_be_made_for_any_layer(offline, made_for):
    model, inner, optimizer, train_step = wrapped(TwoPhase)
    scheduler = lrs.ExponentialLR(inner if made_for == "inner" else optimizer, 0.5)
    with ts.track(model, optimizer, decay=ts.Schedule(scheduler, every="step"), **offline):
        train_step()
        train_step()
    assert inner.param_groups[0]["lr"] == 0.025


def test_a_step_is_over_when_the_wrapper_has_moved_the_weights():
    model, _, optimizer, train_step = wrapped(Slow)
    steps, seen = StepObserver([optimizer]), []
    steps.subscribe(after=lambda _: seen.append(model.weight.detach().clone()))
    steps.attach()
    for count in range(1, 5):
        train_step()
        assert len(seen) == count
        assert torch.equal(seen[-1], model.weight)


def test_a_call_that_a_wrapper_skips_is_no_step(offline):
    class EverySecond(Counting):
        def step(self):
            self.calls += 1
            if self.calls % 2 == 0:
                self.optimizer.step()

    model, inner, optimizer, train_step = wrapped(EverySecond)
    with ts.track(model, optimizer, decay=ts.LinearWarmup(4), **offline):
        for _ in range(4):
            train_step()
        assert inner.param_groups[0]["lr"] == approx(0.075)


def test_a_scheduler_made_in_the_block_works_after_it(offline):
    model, inner, optimizer, train_step = wrapped(Slow)
    with ts.track(model, optimizer, **offline):
        scheduler = lrs.ExponentialLR(optimizer, 0.5)
    train_step()
    scheduler.step()
    assert (optimizer.calls, inner.param_groups[0]["lr"]) == (1, 0.05)


@pytest.mark.parametrize("loop", ["epochs", "steps", "plain"])
@pytest.mark.parametrize("feature", NEED_STEPS)
def test_training_without_steps_is_an_error_at_the_first_check(offline, feature, loop):
    model, optimizer, _, _ = wrapped(lambda inner: inner)
    model(torch.ones(3)).sum().backward()
    with (
        pytest.raises(ts.TrackstopError, match="Pass the optimizer whose step"),
        ts.track(model, optimizer, **NEED_STEPS[feature](optimizer), **offline) as run,
    ):
        for _ in range(1) if loop == "plain" else getattr(run, loop)(1):
            model.weight.data -= model.weight.grad  # As the replay of a graph does.
            run.check(val_loss=1)


@pytest.mark.parametrize("feature", NEED_STEPS)
def test_checks_before_training_need_no_step(offline, feature):
    model, optimizer, _, train_step = wrapped(lambda inner: inner)
    with ts.track(model, optimizer, **NEED_STEPS[feature](optimizer), **offline) as run:
        model.reset_parameters()
        run.check(val_loss=3)
        for _ in run.epochs(2):
            run.check(val_loss=2)
            train_step()
    assert run.result.reason == "completed"
