"""The rates that optimizers really step with."""

import functools

import pytest
import torch
from pytest import approx
from support.scripted import assert_same, play, small_model, warnings_in, weights_at
from torch.optim import lr_scheduler as lrs

import trackstop as ts
from trackstop.events import Checked, RateChanged


def sgd(lr=0.1):
    model = small_model()
    return model, torch.optim.SGD(model.parameters(), lr=lr)


def train(model, optimizer, values, options, *, steps=1, each_step=None, each_epoch=None, **more):
    """Return the rate of each step, and the events."""
    used, heard = [], []
    with ts.track(model, optimizer, listeners=heard.append, **options, **more) as run:
        for epoch in run.epochs(len(values)):
            for _ in range(steps):
                used.append(float(optimizer.param_groups[0]["lr"]))
                optimizer.step()
                each_step and each_step()
            each_epoch and each_epoch()
            if values[epoch] is not None:
                run.check(val_loss=values[epoch])
    return used, heard


def logged(heard):
    return [event.rates[0] for event in heard if isinstance(event, Checked)]


def test_plateau_cuts_at_the_nth_miss(offline):
    used, heard = train(*sgd(), [0.5] * 5, offline, decay=ts.PlateauDecay(0.1, patience=2))
    assert used == logged(heard) == approx([0.1, 0.1, 0.1, 0.01, 0.01])
    assert [e.cause for e in heard if isinstance(e, RateChanged)] == ["plateau"] * 2


def test_rewind_keeps_the_cut(offline):
    model, optimizer = sgd()

    def after(run, epoch):
        if epoch == 2:
            assert_same(model, weights_at(0))

    decay = ts.PlateauDecay(0.5, patience=2, rewind=True)
    play([0.5, 0.6, 0.7], model, optimizer, decay=decay, after=after, **offline)
    assert optimizer.param_groups[0]["lr"] == 0.05


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_a_cut_after_warm_up_lasts(offline, lr):
    model, optimizer = sgd(lr)
    decay = [ts.LinearWarmup(5), ts.PlateauDecay(0.5, patience=1)]
    used, _ = train(model, optimizer, [1.0, 1.0, 0.5, 0.4], offline, steps=3, decay=decay)
    assert used == approx([0.02, 0.04, 0.06, 0.08, 0.1, 0.1] + [0.05] * 6)
    assert type(optimizer.param_groups[0]["lr"]) is type(lr)


def test_a_cut_during_warm_up_lasts(offline):
    decay = [ts.LinearWarmup(4), ts.ExponentialDecay(0.5, min_lr=0.04)]
    used, _ = train(*sgd(), [1.0] * 3, offline, steps=2, decay=decay)
    assert used == approx([0.025, 0.05, 0.0375, 0.05, 0.04, 0.04])


def test_decay_ticks_each_epoch_between_sparse_checks(offline):
    values = [0.5 if epoch % 5 == 4 else None for epoch in range(30)]
    options = {"decay": ts.ExponentialDecay(0.9), "stop": ts.EarlyStopping(2)}
    used, heard = train(*sgd(), values, offline, **options)
    assert used == approx([0.1 * 0.9**epoch for epoch in range(15)])
    assert [event.epoch for event in heard if isinstance(event, Checked)] == [4, 9, 14]


def test_in_a_plain_loop_each_check_is_an_epoch(offline):
    model, optimizer = sgd()
    with ts.track(model, optimizer, decay=ts.ExponentialDecay(0.5), **offline) as run:
        for value in (0.5, 0.4, 0.6):
            run.check(val_loss=value)
    assert (optimizer.param_groups[0]["lr"], run.result.best_epoch) == (0.0125, 1)


def test_a_baseline_check_before_the_loop_is_no_epoch(offline):
    model, optimizer = sgd()
    with ts.track(model, optimizer, decay=ts.ExponentialDecay(0.5), **offline) as run:
        run.check(val_loss=2.0)
        seen = [(epoch, optimizer.param_groups[0]["lr"]) for epoch in run.epochs(2)]
    assert seen == [(0, 0.1), (1, 0.05)]


SCHEDULERS = {
    "step": (lambda o: lrs.StepLR(o, 2, 0.5), "epoch"),
    "cosine": (lambda o: lrs.CosineAnnealingLR(o, 4), "epoch"),
    "lambda from zero": (lambda o: lrs.LambdaLR(o, lambda e: e / 5), "epoch"),
    "restarts": (lambda o: lrs.CosineAnnealingWarmRestarts(o, 2), "epoch"),
    "sequential": (
        lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 1)], [3]),
        "epoch",
    ),
    "chained": (
        lambda o: lrs.ChainedScheduler([lrs.ExponentialLR(o, 0.9), lrs.StepLR(o, 2)]),
        "epoch",
    ),
    "one cycle": (lambda o: lrs.OneCycleLR(o, 1.0, total_steps=18), "step"),
    "cyclic": (lambda o: lrs.CyclicLR(o, 0.1, 1.0, step_size_up=4), "step"),
}


@pytest.mark.parametrize("who", ["trackstop", "user", "both"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_gives_its_own_rates_whoever_steps_it(offline, caplog, kind, who):
    make, every = SCHEDULERS[kind]
    _, optimizer = sgd()
    scheduler, expected = make(optimizer), []
    for step in range(18):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if every == "step" or step % 3 == 2:
            scheduler.step()
    model, optimizer = sgd()
    scheduler = make(optimizer)
    options = {} if who == "user" else {"decay": scheduler}
    options |= {} if who == "trackstop" else {f"each_{every}": scheduler.step}
    used, heard = train(model, optimizer, [1.0] * 6, offline, steps=3, **options)
    if who == "both" and every == "step":  # It is noticed as the second step begins.
        used[1] = expected[1]
    assert used == expected
    assert logged(heard) == expected[2::3]
    assert set(expected[1:]) - {expected[0]} <= {
        e.new[0] for e in heard if isinstance(e, RateChanged)
    }
    idle = kind == "lambda from zero" and who != "user"
    assert len(warnings_in(caplog)) == (who == "both") + idle


def test_any_scheduler_can_be_stepped_at_each_step(offline):
    model, optimizer = sgd()
    decay = ts.Schedule(lrs.LambdaLR(optimizer, lambda step: 1 / (step + 1)), every="step")
    used, _ = train(model, optimizer, [1.0] * 2, offline, steps=2, decay=decay)
    assert used == approx([0.1, 0.05, 0.1 / 3, 0.025])


def test_torchs_plateau_scheduler_gets_the_monitor(offline):
    model, optimizer = sgd()
    used, _ = train(
        model, optimizer, [0.5] * 5, offline, decay=lrs.ReduceLROnPlateau(optimizer, patience=2)
    )
    assert used == approx([0.1] * 4 + [0.01])


def test_a_held_scheduler_cannot_undo_a_cut(offline):
    model, optimizer = sgd()
    decay = [lrs.LambdaLR(optimizer, lambda epoch: 1.0 + epoch), ts.PlateauDecay(0.1, patience=1)]
    used, _ = train(model, optimizer, [0.5, 0.6, 0.4, 0.3], offline, decay=decay)
    assert used == approx([0.1, 0.2, 0.03, 0.04])


@pytest.mark.parametrize(
    ("make", "warned"),
    [(lambda o: lrs.LambdaLR(o, lambda e: 0.5**e), 1), (lambda o: lrs.ExponentialLR(o, 0.5), 0)],
)
def test_a_scheduler_that_overwrites_our_decay_is_reported(offline, caplog, make, warned):
    model, optimizer = sgd()
    step = make(optimizer).step
    train(model, optimizer, [1.0] * 4, offline, decay=ts.ExponentialDecay(0.9), each_epoch=step)
    assert ["LambdaLR overwrites" in warning for warning in warnings_in(caplog)] == [True] * warned


def test_a_loop_that_overwrites_our_decay_is_reported(offline, caplog):
    model, optimizer = sgd()
    reset = lambda: optimizer.param_groups[0].update(lr=0.1)  # noqa: E731
    train(model, optimizer, [1.0] * 4, offline, decay=ts.ExponentialDecay(0.9), each_step=reset)
    (warning,) = warnings_in(caplog)
    assert "your loop overwrites" in warning


@pytest.mark.parametrize(
    ("make", "epochs", "wait", "checks"),
    [
        (lambda o: lrs.MultiStepLR(o, [10, 20]), 40, True, 13),
        (lambda o: lrs.MultiStepLR(o, [10, 50]), 40, True, 13),
        (lambda o: lrs.StepLR(o, 10), 100, True, 13),
        (lambda o: lrs.StepLR(o, 2, 0.9), 100, True, 5),
        (
            lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.MultiStepLR(o, [10])], [5]),
            40,
            True,
            18,
        ),
        (lambda o: lrs.MultiStepLR(o, [10, 20]), 40, False, 4),
        (lambda o: lrs.CosineAnnealingLR(o, 40), 40, True, 4),
    ],
)
def test_a_plateau_waits_for_the_drops_that_are_to_come(offline, make, epochs, wait, checks):
    model, optimizer = sgd()
    options = {"decay": make(optimizer), "stop": ts.EarlyStopping(3, wait_for_schedule=wait)}
    used, _ = train(model, optimizer, [0.5] * epochs, offline, **options)
    assert len(used) == checks


def test_a_group_added_on_the_way_decays_too(offline):
    model = small_model()
    optimizer = torch.optim.SGD(model[3].parameters(), lr=0.1)

    def unfreeze(run, epoch):
        if epoch == 1:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 1.0})

    play([0.5] * 3, model, optimizer, decay=ts.ExponentialDecay(0.5), after=unfreeze, **offline)
    assert [group["lr"] for group in optimizer.param_groups] == [0.0125, 0.25]
    assert not optimizer._optimizer_step_pre_hooks


def test_a_schedule_whose_drops_bring_gains_is_followed_to_its_last(offline):
    model, optimizer = sgd()
    values = [1 / (1 + epoch // 30) for epoch in range(120)]
    options = {"decay": lrs.MultiStepLR(optimizer, [30, 60, 90]), "stop": ts.EarlyStopping(3)}
    used, _ = train(model, optimizer, values, offline, **options)
    assert len(used) == 94


def test_a_compiled_optimizer_step_is_warmed_up(offline):
    model, optimizer = sgd(torch.tensor(0.1))
    model(torch.ones(2, 3)).sum().backward()
    step, used = torch.compile(lambda: optimizer.step(), backend="eager"), []
    with ts.track(model, optimizer, decay=ts.LinearWarmup(4), **offline):
        for _ in range(5):
            used.append(float(optimizer.param_groups[0]["lr"]))
            step()
    assert used == approx([0.025, 0.05, 0.075, 0.1, 0.1])


def test_a_subclass_that_calls_its_parents_step_is_warmed_up_once_a_step(offline):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model, _ = sgd()
    optimizer = Subclass(model.parameters(), lr=0.1)
    used, _ = train(model, optimizer, [1.0], offline, steps=4, decay=ts.LinearWarmup(4))
    assert used == approx([0.025, 0.05, 0.075, 0.1])


def test_a_step_that_wraps_its_parents_is_warmed_up_once_a_step(offline):
    class Parent(torch.optim.SGD):
        def step(self, closure=None):
            return None

    class Child(Parent):
        @functools.wraps(Parent.step)
        def step(self, closure=None):
            return super().step(closure)

    model, _ = sgd()
    Parent(model.parameters(), lr=0.1)  # torch now runs hooks for its step too.
    optimizer = Child(model.parameters(), lr=0.1)
    used, _ = train(model, optimizer, [1.0], offline, steps=4, decay=ts.LinearWarmup(4))
    assert used == approx([0.025, 0.05, 0.075, 0.1])


def test_a_scheduler_of_an_optimizer_that_accelerate_prepared_is_stepped(offline):
    from accelerate import Accelerator

    model, optimizer = Accelerator(cpu=True).prepare(*sgd())
    decay = ts.Schedule(lrs.ExponentialLR(optimizer, 0.5), every="step")
    used, _ = train(model, optimizer, [1.0], offline, steps=3, decay=decay)
    assert used == [0.1, 0.05, 0.025]


def test_a_subclass_is_still_warmed_up_after_a_step_that_raised(offline):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model, _ = sgd()
    optimizer, used = Subclass(model.parameters(), lr=0.1), []
    with ts.track(model, optimizer, decay=ts.LinearWarmup(4), **offline):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(3):
            optimizer.step()
            used.append(optimizer.param_groups[0]["lr"])
    assert used == approx([0.05, 0.075, 0.1])
