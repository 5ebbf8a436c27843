"""Optimizers as they come: wrapped, subclassed, or written from scratch."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def is_optimizer(value: object) -> bool:
    """Whether it can be stepped and has parameter groups. It need not be an `Optimizer`."""
    if isinstance(value, type) or not callable(getattr(value, "step", None)):
        return False
    return isinstance(getattr(value, "param_groups", None), list | tuple)


def without_framework(optimizer: Any) -> Any:
    """The user's own object: the wrappers of Accelerate and Lightning add no state to it."""
    while type(optimizer).__module__.partition(".")[0] in _FRAMEWORKS:
        if not is_optimizer(inner := getattr(optimizer, "optimizer", None)):
            break
        optimizer = inner
    return optimizer


def layers(optimizer: Any) -> list[Any]:
    """The user's object, and then each optimizer that the one before it wraps.

    An object wraps an optimizer if that is the only one among its attributes, and trains the same
    parameters. One that divides the parameters among several counts as the innermost.
    """
    found = [without_framework(optimizer)]
    while True:
        outer = found[-1]
        values = getattr(outer, "__dict__", {}).values()
        held = {id(each): each for each in map(without_framework, filter(is_optimizer, values))}
        inner = [each for each in held.values() if each not in found]
        if len(inner) != 1 or (is_optimizer(outer) and _trained(outer) != _trained(inner[0])):
            return found
        found += inner


def with_groups(optimizer: Any) -> Any:
    """The outermost layer that has parameter groups; `optimizer` itself if none has."""
    return next(filter(is_optimizer, layers(optimizer)), optimizer)


def are_same(one: object, other: object) -> bool:
    """Whether the two are one optimizer, or wrappers of one."""
    return layers(one)[-1] is layers(other)[-1]


def _trained(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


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
