"""Optimizers as they come: wrapped by a framework, or subclassed."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def bare(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning; anything else as it is."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def is_built_in(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own, rather than a subclass or a library's."""
    return type(optimizer).__module__.startswith("torch.optim.")


def overrides_step(optimizer: Optimizer) -> bool:
    """Whether its class replaces the `step` of another optimizer, which it may then call."""
    classes = [kind for kind in type(optimizer).__mro__ if kind is not Optimizer]
    return len([kind for kind in classes if "step" in vars(kind)]) > 1


def is_inner_step(optimizer: Optimizer) -> bool:
    """Whether a step hook was called for ``super().step()``. Ask only if `overrides_step`.

    torch runs the hooks for that call too, with the same arguments. Without this test, such an
    optimizer would get its penalty twice, and its warm-up and schedule at twice the speed. Only
    the stack can tell: torch runs no hook after a step that raised, so a count of nested calls
    would be wrong from then on.
    """
    own_step = inspect.unwrap(type(optimizer).step, stop=_is_outside_torch).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not own_step:
        frame = frame.f_back
    return frame is not None


def _is_outside_torch(function: Callable[..., object]) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")
