"""Module hooks that stay out of the copies and pickles that a script makes of its model."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.hooks import RemovableHandle

_PRIVATE = "_trackstop_hook_ids"


def keep_private(handle: RemovableHandle, undo: ExitStack) -> None:
    """Hide the hook of `handle` from `copy.deepcopy` and pickle; closing `undo` removes it.

    An averaged copy would otherwise keep the hook for good, and `torch.save(model)` would fail.
    Both ask the module's table of hooks for ``__reduce_ex__``, and honour one on the instance.
    """
    hooks: Any = handle.hooks_dict_ref()
    private: set[int] = vars(hooks).setdefault(_PRIVATE, set())
    private.add(handle.id)

    def reduce(_protocol: int) -> tuple[Callable[..., Any], tuple[Any, ...], None, None, Any]:
        return (
            OrderedDict,
            (),
            None,
            None,
            (pair for pair in hooks.items() if pair[0] not in private),
        )

    def remove() -> None:
        handle.remove()
        private.remove(handle.id)
        if not private:
            del hooks.__reduce_ex__, vars(hooks)[_PRIVATE]

    hooks.__reduce_ex__ = reduce
    undo.callback(remove)
