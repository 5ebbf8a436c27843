"""Schedulers whose groups or length change on the way."""

import contextlib
from functools import partial

import pytest
import torch
from pytest import approx
from torch.optim import lr_scheduler as lrs

import trackstop as ts


def rates(offline, make, epochs, *, option, key=None, crash_at=None, add_at=None):
    """The rates of each epoch that is trained."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([model.bias], lr=0.1, momentum=0.9)
    scheduler, used = make(optimizer, epochs), []
    given = {option: ts.Schedule(scheduler, every="epoch") if option == "decay" else scheduler}
    with (
        contextlib.suppress(KeyError),
        ts.track(model, optimizer, resume=key, **given, **offline) as run,
    ):
        for epoch in run.epochs(epochs):
            if epoch == crash_at:
                raise KeyError
            if epoch == add_at:
                optimizer.add_param_group({"params": [model.weight], "lr": 0.01})
            used.append([group["lr"] for group in optimizer.param_groups])
            optimizer.step()
            if option == "state":
                scheduler.step()
            run.check(val_loss=1)
    return used


WITH_LENGTH = {
    "one cycle": lambda o, n: lrs.OneCycleLR(o, 0.1, total_steps=n),
    "cosine": lrs.CosineAnnealingLR,
    "warm cosine": lambda o, n: lrs.SequentialLR(
        o, [lrs.LinearLR(o, total_iters=2), lrs.CosineAnnealingLR(o, n - 2)], [2]
    ),
}
FOR_EACH_GROUP = WITH_LENGTH | {
    "lambda": lambda o, n: lrs.LambdaLR(o, partial(pow, 0.5)),
    "cyclic": lambda o, n: lrs.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "restarts": lambda o, n: lrs.CosineAnnealingWarmRestarts(o, 4),
}


@pytest.mark.parametrize("option", ["state", "decay"])
@pytest.mark.parametrize("kind", WITH_LENGTH)
def test_a_resume_follows_the_longer_schedule(offline, kind, option):
    train = partial(rates, offline, WITH_LENGTH[kind], option=option)
    train(5, key="longer", crash_at=3)
    assert train(10, key="longer") == train(10)[3:]


@pytest.mark.parametrize("option", ["state", "decay"])
def test_a_finished_run_is_extended_only_with_a_longer_schedule(offline, option):
    train = partial(rates, offline, option=option, key=ts.Resume("more", extend=True))
    train(lrs.CosineAnnealingLR, 4)
    with pytest.raises(ts.TrackstopError, match="with a length of 8"):
        train(lambda optimizer, _: lrs.CosineAnnealingLR(optimizer, 4), 8)
    assert train(lrs.CosineAnnealingLR, 8) == train(lrs.CosineAnnealingLR, 8, key=None)[4:]


def test_a_schedule_that_is_already_over_is_refused(offline):
    train = partial(rates, offline, option="state", key="shorter")
    train(lrs.CosineAnnealingLR, 9, crash_at=5)
    with pytest.raises(ts.TrackstopError, match="Put the length back"):
        train(lambda optimizer, _: lrs.CosineAnnealingLR(optimizer, 3), 9)


@pytest.mark.parametrize("kind", FOR_EACH_GROUP)
def test_a_group_added_on_the_way_is_scheduled_and_resumed(offline, kind):
    train = partial(rates, offline, FOR_EACH_GROUP[kind], 6, option="decay", add_at=1)
    whole = train()
    if "cosine" not in kind:  # A cosine goes on from whatever rate it finds.
        assert [added for _, added in whole[2:]] == approx([first / 10 for first, _ in whole[2:]])
    train(key="added", crash_at=3)
    assert train(key="added") == whole[3:]


def test_a_one_cycle_that_runs_out_names_the_fix(offline):
    with pytest.raises(ts.TrackstopError, match="number of optimizer steps of the whole run"):
        rates(offline, lambda o, _: lrs.OneCycleLR(o, 0.1, total_steps=2), 5, option="decay")


def test_a_scheduler_that_needs_arguments_is_refused_when_given():
    class ByEpoch(lrs.StepLR):
        def step(self, epoch):
            pass

    model, scheduler = torch.nn.Linear(1, 1), ByEpoch.__new__(ByEpoch)
    scheduler.optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match=r"cannot step a ByEpoch.*'epoch'.*state="):
        ts.track(model, scheduler.optimizer, decay=scheduler)
