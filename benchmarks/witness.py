"""What watching the model costs: a training step, a validation pass, and a check without calls.

    python benchmarks/witness.py

A pass takes seconds and varies by more than the cost, so the time inside trackstop's hooks and in
the watching part of the check is measured directly.
"""

import time
import timeit
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import measure

import torch
import transformers
from torch import nn

import trackstop as ts
from trackstop.model.observer import CallObserver
from trackstop.run.best_state import BestState
from trackstop.run.validation import ValidationWatch

LOCAL = {"offline": True, "progress": False}


class Empty(nn.Linear):
    def forward(self, x):
        return x


def least_seconds(work, number=2000):
    return min(timeit.repeat(work, number=number, repeat=40)) / number


def training_step():
    model, x = Empty(1, 1), torch.ones(2, 1)
    bare = least_seconds(lambda: model(x))
    for register in (None, "model"):
        with ts.track(model, register=register, **LOCAL) as run:
            model(x)
            run.check(val_loss=1)
            added = least_seconds(lambda: model(x)) - bare
        measure.report(f"Added to a training step, register={register!r}", added)


@contextmanager
def timing(spent, *methods):
    """Add the processor time of each call of the methods to `spent`."""

    def timed(original):
        def call(*args):
            began = time.thread_time()
            try:
                return original(*args)
            finally:
                spent.append(time.thread_time() - began)

        return call

    with ExitStack() as patches:
        for cls, name in methods:
            patches.enter_context(mock.patch.object(cls, name, timed(getattr(cls, name))))
        yield


def validation_pass(name, model, batches):
    spent = []
    watching = [
        (CallObserver, "_begin_call"),
        (CallObserver, "_end_call"),
        (ValidationWatch, "end_pass"),
    ]
    watching += [(BestState, "keep"), (BestState, "entries")]
    with (
        suppress(InterruptedError),
        timing(spent, *watching),
        ts.track(model.eval(), register="model", **LOCAL) as run,
    ):
        for label, loss in (("first", 2), ("later", 1)):
            spent.clear()
            began = time.thread_time()
            with torch.no_grad():
                for batch in batches:
                    model(batch)
            whole = time.thread_time() - began
            run.check(val_loss=loss)
            share = f"{sum(spent) / whole:.2%} of {measure.shown(whole)}"
            print(f"{name}, {label} pass: {measure.shown(sum(spent))}, {share}", flush=True)
        raise InterruptedError  # Packaging is not what is measured.


def checks_without_calls():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    with ts.track(model, **LOCAL) as run:
        losses = iter(range(0, -(10**9), -1))
        best = least_seconds(lambda: run.check(val_loss=next(losses)), 50)
        measure.report("A check that is the best", best)
        measure.report("A check that is not", least_seconds(lambda: run.check(val_loss=1), 100))
        measure.report("log", least_seconds(lambda: run.log(loss=1.0)))


def main():
    torch.set_num_threads(1)
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    bert = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    with measure.scratch():
        training_step()
        checks_without_calls()
        validation_pass("ResNet-18, 128 images of 224", resnet, torch.randn(8, 16, 3, 224, 224))
        validation_pass("DistilBERT, 128 texts of 64", bert, torch.randint(999, (8, 16, 64)))


if __name__ == "__main__":
    main()
