"""The witness: one whole call of a check's validation, and what the model answered."""

import random
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trackstop.compat.accelerate import WRAPPED_FORWARD
from trackstop.compat.lightning import FABRIC_CHILD
from trackstop.compat.torch import child_named, may_have_fused_kernels
from trackstop.model.attributes import Values
from trackstop.model.unwrap import plain_modules, served_module
from trackstop.packaging import loader
from trackstop.packaging.call import Call
from trackstop.packaging.runner import seed_generators

_SAMPLED_VALUES = 2**18  # Of all outputs together.
_LEAST_VALUES_EACH = 256
_PRIME = 1_000_003


class Sample(NamedTuple):
    """An output's shape, and its values, or a bounded number of them from all over it."""

    shape: tuple[int, ...]
    values: torch.Tensor


Samples = dict[str, Sample]


class RandomState(NamedTuple):
    """The global generators, with that of the model's device if it is not the CPU."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    device: torch.Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        """Their present state."""
        on_device = None
        if device.type not in ("cpu", "meta"):
            on_device = torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device)

    @staticmethod
    def seed(seed: int, device: torch.device) -> None:
        """Seed the same generators."""
        seed_generators(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)

    def restore(self, device: torch.device) -> None:
        """Go back to this state."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.device is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.device, device)

    def differs_from(self, other: "RandomState") -> bool:
        """Whether any generator has been drawn from between the two."""
        if self.python != other.python or not torch.equal(self.cpu, other.cpu):
            return True
        if self.device is not None and other.device is not None:
            return not torch.equal(self.device, other.device)
        return self.numpy[2] != other.numpy[2] or not np.array_equal(self.numpy[1], other.numpy[1])


@dataclass(frozen=True)
class Conditions:
    """Whatever a call's outputs depend on, beside its arguments and the model's state.

    Attributes:
        device: Where the model was.
        autocast: The type that it was cast to, if any.
        gradients: Whether they were enabled.
        left_training: The submodules that were in training mode, as for Monte Carlo dropout.
        casts_itself: Whether the autocast of Accelerate or Fabric lay inside the call.
        may_be_fused: Whether compiled kernels may have computed it.
    """

    device: torch.device
    autocast: torch.dtype | None
    random: RandomState
    gradients: bool
    left_training: tuple[str, ...]
    casts_itself: bool
    may_be_fused: bool

    @classmethod
    def now(cls, model: nn.Module) -> "Conditions":
        """Those of a call that is about to be made."""
        module, device = served_module(model), device_of(model)
        is_cast = torch.amp.is_autocast_available(device.type)
        is_cast = is_cast and torch.is_autocast_enabled(device.type)
        return cls(
            device=device,
            autocast=torch.get_autocast_dtype(device.type) if is_cast else None,
            random=RandomState.now(device),
            gradients=torch.is_grad_enabled(),
            left_training=modules_in_training(module),
            casts_itself=any(map(_casts_itself, (model, module))),
            may_be_fused=may_have_fused_kernels(),
        )


@dataclass(frozen=True)
class Witness:
    """What the restored model, and through it the package, must reproduce. It is never stored.

    Attributes:
        call: A copy of the inputs, on their own device.
        outputs: What the model answered.
        random_after: The state in which the call left the global generators.
        state: What the call wrote to attributes and buffers, as it was before the call.
    """

    call: Call
    conditions: Conditions
    outputs: Samples
    random_after: RandomState
    state: Values = field(default_factory=dict)


def sample_outputs(output: object) -> Samples:
    """Copy a bounded part of what `forward` returned, without waiting for its device."""
    tensors = dict(loader.named(loader.plain(output)))
    limit = max(_LEAST_VALUES_EACH, _SAMPLED_VALUES // max(1, len(tensors)))
    with torch.inference_mode(False), torch.no_grad():
        return {name: Sample(tuple(t.shape), _spread(t, limit)) for name, t in tensors.items()}


def device_of(model: nn.Module) -> torch.device:
    """Where the model's first tensor is."""
    first = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def modules_in_training(module: nn.Module) -> tuple[str, ...]:
    """The plain names of the submodules that are in training mode."""
    return tuple(name for name, each in plain_modules(module) if each.training)


def _casts_itself(module: nn.Module) -> bool:
    return WRAPPED_FORWARD in vars(module) or child_named(module, FABRIC_CHILD) is not None


def _spread(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    if tensor.numel() <= limit:
        return tensor.detach().flatten().clone()
    counter = torch.arange(limit, device=tensor.device)
    # One value from each stretch, at a varying place, so that no column is passed over.
    offsets = counter * counter % _PRIME % (tensor.numel() // limit)
    places = counter * tensor.numel() // limit + offsets
    return tensor.detach().take(places)
