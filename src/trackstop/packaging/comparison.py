"""Running the model for the outputs that a package must reproduce, and comparing with them."""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from trackstop.packaging import loader
from trackstop.packaging.call import Call, Template
from trackstop.packaging.loader import Tensors
from trackstop.packaging.runner import Outcome, run_repeatably


@dataclass(frozen=True)
class Probe:
    """Inputs that the model accepts, and its outputs for them.

    Attributes:
        template: The arguments around the inputs, if they are not those of the served call.
    """

    inputs: Tensors
    outputs: Tensors
    template: Template | None = None


def run_model(model: nn.Module, call: Call, seed: int | None = None) -> Outcome:
    """The model's named outputs, or its error in words. The model is left as it was."""

    def run(tensors: Tensors) -> Tensors:
        return dict(loader.named(call.make(model, tensors)))

    return run_repeatably(run, model, call.tensors, seed)


def in_model_precision(model: nn.Module, call: Call) -> Call:
    """`call` with its floats in the model's type, which autocast may have bridged."""
    tensors = chain(model.parameters(), model.buffers())
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    others = {k: t for k, t in call.tensors.items() if t.is_floating_point() and t.dtype != dtype}
    if dtype is None or not others:
        return call
    return call.using(call.tensors | {name: tensor.to(dtype) for name, tensor in others.items()})


def same_tensor(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two outputs agree up to rounding; NaN agrees with NaN."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    actual, expected = actual.to_dense(), expected.to_dense()
    if torch.equal(actual, expected):
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    tolerance = max(1e-4, 2 * torch.finfo(expected.dtype).eps)
    # The median, since one masked logit of -1e9 would otherwise excuse any error.
    scale = float(expected.abs().nan_to_num(0, 0).median())
    return torch.allclose(actual, expected, tolerance, tolerance * scale + 1e-7, equal_nan=True)


def same_outputs(actual: Outcome, expected: Tensors) -> bool:
    """Whether a run succeeded, with the `expected` outputs."""
    if isinstance(actual, str) or actual.keys() != expected.keys():
        return False
    return all(same_tensor(actual[name], expected[name]) for name in expected)


def describe_mismatch(subject: str, actual: Outcome, probe: Probe) -> str | None:
    """A clause that says how `subject` fell short on `probe`, or None if it did not."""
    if same_outputs(actual, probe.outputs):
        return None
    if isinstance(actual, str):
        fault = f"fails ({actual})"
    else:
        fault = f"gives other outputs than the model{_by_how_much(actual, probe.outputs)}"
    return f"for {describe_shapes(probe.inputs)} {subject} {fault}"


def describe_shapes(tensors: Tensors) -> str:
    """The tensors' names and shapes, for a message."""
    return ", ".join(f"{name} of shape {tuple(t.shape)}" for name, t in tensors.items())


def _by_how_much(actual: Tensors, expected: Tensors) -> str:
    for name, tensor in expected.items():
        if name in actual and not same_tensor(actual[name], tensor):
            if actual[name].shape != tensor.shape:
                return f" (of shape {tuple(actual[name].shape)} instead of {tuple(tensor.shape)})"
            gap = (actual[name].to(torch.complex128) - tensor).abs().nan_to_num(0).max()
            return f" (by up to {gap:.3g})"
    return ""
