"""A small real training with an average, and the same average worked out by hand."""

import contextlib
import types

import torch
from support.scripted import small_model

import trackstop as ts

_data = torch.Generator().manual_seed(0)
X, Y = torch.randn(16, 3, generator=_data), torch.randn(16, 2, generator=_data)


def copy_of(model):
    return {name: each.clone() for name, each in model.state_dict().items()}


def loss_of(model):
    dtype = next(model.parameters()).dtype
    return (model(X.to(dtype)).float() - Y).square().mean()


def step(model, optimizer, times=1):
    for _ in range(times):
        optimizer.zero_grad()
        loss_of(model.train()).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model):
    return loss_of(model.eval())


def build(make=small_model, rate=0.05):
    torch.manual_seed(0)
    model = make()
    return model, torch.optim.Adam(model.parameters(), rate)


def average_in(run, model):
    with run.averaged():
        return copy_of(model)


def ema_of(history, decay):
    """The exponential average of a list of state dicts, in double precision."""
    average = {name: each.double() for name, each in history[0].items()}
    for state in history[1:]:
        average = {k: decay * each + (1 - decay) * state[k].double() for k, each in average.items()}
    return average


def assert_near(actual, expected, **tolerance):
    """Compare all but counters, which are not averaged."""
    for name, each in actual.items():
        if each.is_floating_point():
            torch.testing.assert_close(each, expected[name].to(each.dtype), **tolerance)


def train(make=small_model, steps=18, epochs=5, at=None, options=lambda optimizer: {}, **others):
    """Train, and note the weights before, at and after each check.

    `at(seen, epoch, moment)` is called at "start", "before" the check and "after" it.
    """
    model, optimizer = build(make)
    others = {"average": ts.Average(), **options(optimizer), **others}
    seen = types.SimpleNamespace(model=model, optimizer=optimizer, trained={}, validated={})
    at = at or (lambda *_: None)
    with ts.track(model, optimizer, **others) as seen.run:
        run = seen.run
        for epoch in run.epochs(epochs):
            at(seen, epoch, "start")
            step(model, optimizer, steps)
            with run.averaged() if others["average"] else contextlib.nullcontext():
                seen.validated[epoch] = copy_of(model.eval())
                at(seen, epoch, "before")
                run.check(val_loss=evaluate(model))
                at(seen, epoch, "after")
            seen.trained[epoch] = copy_of(model)
    return seen
