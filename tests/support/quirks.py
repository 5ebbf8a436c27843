"""Models and loops in which the validated model is easily mistaken for another."""

import copy
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

from trackstop.packaging import loader


def package_of(run):
    """The package of an offline run."""
    return Path(run.result.checkpoint).parents[1] / "model"


def predict(run, inputs):
    return loader.Model(package_of(run) / "data").predict(inputs)


def body(kind):
    """A network from 4 features to 3."""
    if kind == "linear":
        return nn.Linear(4, 3)
    if kind == "normed":
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Linear(4, 3))


class Quirky(nn.Module):
    """Its output depends on plain attributes of each kind, and on a cache of its weights."""

    def __init__(self, kind="linear"):
        super().__init__()
        self.body, self.head = body(kind), nn.Linear(3, 3)
        self.temperature, self.activation = 1.0, "tanh"
        self.offset, self.settings = np.zeros(3, "float32"), {"gain": 1.0}
        self.register_buffer("mask", torch.ones(3), persistent=False)
        self.caches, self.cache = False, None

    def forward(self, x, features=False):
        hidden = getattr(torch, self.activation)(self.body(x))
        if features:
            return hidden[:, :2]
        y = self.head(hidden) / self.temperature * self.settings["gain"] * self.mask
        if self.training:
            self.cache = None
        elif self.caches:
            if self.cache is None:
                self.cache = list(self.head.modules())[-1].bias.detach().sum()
            y = y + self.cache
        return y + torch.from_numpy(self.offset)


@contextmanager
def halved(model, how):
    """Other weights for the block, swapped in as EMA code does it."""
    parameters = list(model.parameters())
    before = [each.detach().clone() for each in parameters]

    def put(values):
        for parameter, value in zip(parameters, values, strict=True):
            if how == "rebind":
                parameter.data = value
            else:
                parameter.data.copy_(value)

    put([each / 2 for each in before])
    yield
    put(before)


@contextmanager
def other_head(model):
    """A frozen copy with other weights in the place of a layer."""
    head = model.head
    model.head = copy.deepcopy(head).requires_grad_(False) if not prune.is_pruned(head) else head
    if model.head is not head:
        next(model.head.parameters()).mul_(0.5)
    yield
    model.head = head


def _prune(model, epoch):
    if epoch == 2 and isinstance(model.head, nn.Linear):
        prune.l1_unstructured(model.head, "weight", 0.5)


def _new_head(model, epoch):
    if epoch == 2:
        model.head = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3))


def _feature_bank(model, epoch):
    with torch.no_grad():
        model(torch.randn(5, 4), features=True)


AT_EACH_EPOCH = {
    "number": lambda model, epoch: setattr(model, "temperature", 0.6**epoch),
    "string": lambda model, epoch: setattr(model, "activation", ("tanh", "sin")[epoch % 2]),
    "array": lambda model, epoch: model.offset.fill(epoch),
    "dict": lambda model, epoch: model.settings.update(gain=1.0 + epoch),
    "unsaved buffer": lambda model, epoch: model.mask.mul_(1.5),
    "cache": lambda model, epoch: setattr(model, "caches", True),
    "prune": _prune,
    "new head": _new_head,
    "feature bank": _feature_bank,
}
AROUND_VALIDATION = {
    "copied average": lambda model: halved(model, "copy"),
    "rebound average": lambda model: halved(model, "rebind"),
    "swapped layer": other_head,
    "inference mode": lambda model: torch.inference_mode(),
    "plain": lambda model: nullcontext(),
}
X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))


def train(
    run,
    model,
    optimizer,
    *,
    best,
    quirks=(),
    around="plain",
    epochs=4,
    crash_at=None,
    training=True,
):
    """Train with a scripted score, and return the outputs on `X` at the best check."""
    seen = None
    for epoch in run.epochs(epochs):
        if epoch == crash_at:
            raise RuntimeError("crash", seen)
        model.train(training)
        for quirk in quirks:
            AT_EACH_EPOCH[quirk](model, epoch)
        optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()
        model.eval()
        with AROUND_VALIDATION[around](model), torch.no_grad():
            outputs = torch.cat([model(rows) for rows in X.split(6)])
        if run.check(val_loss=abs(epoch - best)).is_best:
            seen = outputs
    return seen
