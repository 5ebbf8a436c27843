"""Running the model for the outputs that a package must reproduce, and comparing with them."""

from dataclasses import dataclass

import torch
from torch import nn

from trackstop.packaging import loader
from trackstop.packaging.call import Call
from trackstop.packaging.loader import Tensors
from trackstop.packaging.runner import Outcome, run_repeatably


@dataclass(frozen=True)
class Probe:
    """Inputs that the model accepts, and its outputs for them."""

    inputs: Tensors
    outputs: Tensors


def run_model(model: nn.Module, call: Call) -> Outcome:
    """The model's named outputs, or its error in words. The model is left as it was."""

    def run(tensors: Tensors) -> Tensors:
        return dict(loader.named(loader.call(model, call.template, tensors)))

    return run_repeatably(run, model, call.tensors)


def same_tensor(actual: torch.Tensor, expected: torch.Tensor) -> bool:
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


def same_outputs(actual: Outcome, expected: Tensors) -> bool:
    """Whether a run succeeded, with the `expected` outputs."""
    if isinstance(actual, str) or actual.keys() != expected.keys():
        return False
    return all(same_tensor(actual[name], expected[name]) for name in expected)


def describe_mismatch(subject: str, actual: Outcome, probe: Probe) -> str | None:
    """A clause that says how `subject` fell short on `probe`, or None if it did not."""
    if same_outputs(actual, probe.outputs):
        return None
    fault = f"fails ({actual})" if isinstance(actual, str) else "gives other outputs than the model"
    return f"for {describe_shapes(probe.inputs)} {subject} {fault}"


def describe_shapes(tensors: Tensors) -> str:
    """The tensors' names and shapes, for a message."""
    return ", ".join(f"{name} of shape {tuple(t.shape)}" for name, t in tensors.items())
