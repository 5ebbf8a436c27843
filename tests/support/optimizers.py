"""Optimizers of the shapes that people write and publish."""

import torch
from torch.optim import Optimizer


def weights(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Slow(Optimizer):
    """Lookahead without `Optimizer.__init__`, and so without a state dict that works."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.anchors, self.calls = [w.detach().clone() for w in weights(inner)], 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step(closure)
        self.calls += 1
        if self.calls % 3 == 0:
            for weight, anchor in zip(weights(self), self.anchors, strict=True):
                weight.data.copy_(anchor.lerp_(weight.data, 0.5))


class SlowWithState(Slow):
    """The same with a state dict of its own shape."""

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": (self.calls, self.anchors)}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.calls, self.anchors = state["slow"]


class TwoPhase(Optimizer):
    """As SAM: its `step` is never called, and its state dict lacks that of the inner one."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.base_optimizer, self.param_groups = inner, inner.param_groups

    def second_step(self):
        self.base_optimizer.step()


class Counting:
    """As the Noam wrapper: no `Optimizer`, and no groups of its own."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self):
        self.calls += 1
        for weight in weights(self.optimizer):
            weight.grad /= self.calls
        self.optimizer.step()


class FromScratch(Optimizer):
    """Momentum without `Optimizer.__init__`, which wraps nothing."""

    def __init__(self, like):
        self.param_groups = like.param_groups
        self.velocity = {weight: torch.zeros_like(weight) for weight in weights(self)}

    def step(self):
        for weight, velocity in self.velocity.items():
            weight.data -= self.param_groups[0]["lr"] * velocity.mul_(0.9).add_(weight.grad)


def accelerated(inner):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(SlowWithState(inner))


WRAPPERS = [Slow, SlowWithState, TwoPhase, Counting, FromScratch, accelerated]


def wrapped(wrap, lr=0.1):
    """A model, its plain optimizer, that one wrapped, and a function that trains one step."""
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(3, 2), torch.randn(8, 3)
    inner = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    optimizer = wrap(inner)

    def train_step():
        model.zero_grad()
        (model(inputs) - 3).square().mean().backward()
        optimizer.second_step() if wrap is TwoPhase else optimizer.step()

    return model, inner, optimizer, train_step
