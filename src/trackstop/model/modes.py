"""Putting a model into training or eval mode for a while."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import nn


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Be in training or eval mode for the block, and give each module its own mode back."""
    modes = {id(module): module.training for module in model.modules()}
    try:
        _set_mode(model, training)
        yield
    finally:
        _set_mode(model, modes[id(model)])
        for module in model.modules():
            module.training = modes.get(id(module), module.training)


def _set_mode(model: nn.Module, training: bool) -> None:
    """Some models have a training loop under the name `train`, and exported ones refuse it."""
    parameters = list(inspect.signature(type(model).train).parameters)
    is_a_switch = parameters[1:2] in (["mode"], ["args"], ["training"]) and "train" not in vars(
        model
    )
    with suppress(NotImplementedError):
        (type(model) if is_a_switch else nn.Module).train(model, training)
