"""Module hooks that stay out of the copies and pickles that a script makes of its model."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack

from torch.utils.hooks import RemovableHandle

from trackstop.compat.torch import hook_tables


def hide_from_copies(
    handle: RemovableHandle, undo: ExitStack, *, is_forward_hook: bool = True
) -> None:
    """Hide the hook of `handle` from `copy.deepcopy` and pickle; closing `undo` removes the hook.

    Without this, an averaged copy of the model would keep the hook for good, and
    `torch.save(model)` would fail or write a file that needs trackstop. Both ask the module's
    table of hooks for ``__reduce_ex__``, and honour one that is set on the instance.
    `torch.jit.script` asks it for `values`, whereas a call of the module asks for `items`.
    Other kinds of hook must stay among the `values`, by which torch runs them.
    """
    for table in hook_tables(handle):
        reducer = vars(table).setdefault("__reduce_ex__", _TableReducer(table))
        if is_forward_hook:
            vars(table)["values"] = reducer.visible_hooks
        undo.callback(reducer.hide(handle.id))
    undo.callback(handle.remove)


def switch_of(handle: RemovableHandle) -> Callable[[bool], None]:
    """A function that takes the hook of `handle` out of its module, or puts it in again.

    A hook that is out costs nothing. It keeps its id, so compiled code is not compiled anew.
    """
    entries = [(table, table[handle.id]) for table in hook_tables(handle)]

    def switch(is_on: bool) -> None:
        for table, hook in entries:
            if is_on:
                table[handle.id] = hook
            else:
                table.pop(handle.id, None)

    return switch


class _TableReducer:
    """The ``__reduce_ex__`` of a table of hooks, for as long as it has hidden ones."""

    def __init__(self, table: dict[int, object]) -> None:
        self._table = table
        self._hidden: set[int] = set()

    def __call__(self, protocol: int) -> tuple[object, ...]:
        visible = [(key, hook) for key, hook in self._table.items() if key not in self._hidden]
        return OrderedDict, (), None, None, iter(visible)

    def visible_hooks(self) -> list[object]:
        """The user's own hooks."""
        return [hook for key, hook in self._table.items() if key not in self._hidden]

    def hide(self, key: int) -> Callable[[], None]:
        """Leave `key` out until the returned function is called."""

        def stop_hiding() -> None:
            self._hidden.remove(key)
            if not self._hidden:
                del vars(self._table)["__reduce_ex__"]
                vars(self._table).pop("values", None)

        self._hidden.add(key)
        return stop_hiding
