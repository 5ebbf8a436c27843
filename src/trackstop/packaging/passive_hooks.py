"""Removing the user's forward hooks that only watch, such as a logger's.

Left in place, one that calls `item()` would rule out a graph, and a bundle would hold its logger.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from trackstop.compat.torch import HookTable, computes_weights, forward_hook_tables
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import run_model, same_outputs
from trackstop.packaging.outline import made_up
from trackstop.packaging.runner import Outcome


@dataclass
class _Hook:
    """One of the user's hooks, and its place in a module's table."""

    table: HookTable
    key: int
    function: Callable[..., object]
    returned_something: bool = False

    def call_and_note(self, *args: object) -> object:
        result = self.function(*args)
        if result is not None:
            self.returned_something = True
        return result


def remove_passive_hooks(
    model: nn.Module, find_call: Callable[[], tuple[Call, Outcome]]
) -> tuple[Call, Outcome]:
    """Remove the hooks that return nothing, unless the outputs depend on them.

    Args:
        model: The model, which is changed.
        find_call: Runs the model, and returns the call that it made and the outcome.

    Returns:
        That call, and its outcome with the hooks that are left.
    """
    hooks = _users_hooks(model)
    if not hooks:
        return find_call()
    for hook in hooks:
        hook.table[hook.key] = hook.call_and_note
    call, with_hooks = find_call()
    # Overwrite what the hooks have stored, which could otherwise stand in for them below.
    run_model(model, made_up(call))

    # Entries are replaced rather than deleted, so that the hooks keep their order.
    for hook in hooks:
        hook.table[hook.key] = hook.function if hook.returned_something else _do_nothing
    if isinstance(with_hooks, str):
        call, without_hooks = find_call()
        needed = False
    else:
        without_hooks = run_model(model, call)
        needed = not same_outputs(without_hooks, with_hooks)

    for hook in hooks:
        if needed or hook.returned_something:
            hook.table[hook.key] = hook.function
        else:
            del hook.table[hook.key]
    return call, with_hooks if needed else without_hooks


def _users_hooks(model: nn.Module) -> list[_Hook]:
    # torch's own hooks, for weight norm and pruning, return nothing but compute the weights.
    return [
        _Hook(table, key, function)
        for module in model.modules()
        for table in forward_hook_tables(module)
        for key, function in table.items()
        if not computes_weights(function)
    ]


def _do_nothing(*args: object) -> None:
    return None
