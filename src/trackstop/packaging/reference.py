"""The model with its best weights, whose outputs a package must reproduce."""

from dataclasses import dataclass

import torch
from torch import nn

from trackstop.packaging import loader
from trackstop.packaging.call import Call
from trackstop.packaging.loader import Tensors
from trackstop.packaging.trial import attempt


class Unfit(Exception):
    """A format cannot represent the model. The message is a clause that says why."""


@dataclass(frozen=True)
class Probe:
    """Inputs that the model accepts, and its outputs for them."""

    inputs: Tensors
    outputs: Tensors


def outcome(model: nn.Module, call: Call) -> Tensors | str:
    """The model's named outputs, or its error in words."""

    def run(tensors: Tensors) -> Tensors:
        return dict(loader.named(loader.call(model, call.template, tensors)))

    return attempt(run, model, call.tensors)


def same(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two outputs agree up to rounding; NaN agrees with NaN."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if torch.equal(actual, expected):
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    tolerance = max(1e-4, 2 * torch.finfo(expected.dtype).eps)
    # The median, since one masked logit of -1e9 would otherwise excuse any error.
    scale = float(expected.abs().nan_to_num(0, 0).median())
    return torch.allclose(actual, expected, tolerance, tolerance * scale + 1e-7, equal_nan=True)


def difference(actual: Tensors | str, expected: Tensors) -> str | None:
    """How `actual` falls short, as a verb phrase; None if it does not."""
    if isinstance(actual, str):
        return f"fails ({actual})"
    if actual.keys() == expected.keys() and all(same(actual[k], expected[k]) for k in expected):
        return None
    return "gives other outputs than the model"


def require_same(subject: str, actual: Tensors | str, probe: Probe) -> None:
    """Raise `Unfit` unless `actual` is what the model gave for `probe`."""
    if fault := difference(actual, probe.outputs):
        raise Unfit(f"for {shapes(probe.inputs)} {subject} {fault}")


def shapes(tensors: Tensors) -> str:
    """The tensors' names and shapes, for a message."""
    return ", ".join(f"{name} of shape {tuple(t.shape)}" for name, t in tensors.items())
