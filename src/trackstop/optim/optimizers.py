"""Optimizers as they come: wrapped by a framework, or subclassed."""

import inspect
from typing import Any

from torch.optim import Optimizer


def bare(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def is_built_in(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own, rather than a subclass or a library's."""
    return type(optimizer).__module__.startswith("torch.optim.")


def is_inner_step(optimizer: Optimizer) -> bool:
    """Whether this is ``super().step()`` in a subclass, for which torch runs hooks again.

    The stack is asked because a depth counter would go wrong after a step that raised.
    """
    if is_built_in(optimizer):
        return False
    depth, frame = 0, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname.startswith("Optimizer.profile_hook_step."):
            depth += frame.f_locals.get("self") is optimizer
    return depth > 1
