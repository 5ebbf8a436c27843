"""cloudpickle's private names, and the layout of its reductions.

Its public `register_pickle_by_value` stores a class with all of its methods, and a function with
all the globals that it names. Users would upload their training data and tokens with the model.

Only the code format uses this module. If a name is gone, the error is reported as the reason why
the model is not registered, and the best weights are kept.
"""

from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle

Reduction = tuple[Any, ...]
"""What `__reduce__` returns: the function that makes an object, its arguments, its state, ..."""

Selector = Callable[[dict[str, Any]], dict[str, Any]]

ABC_REGISTRY = "_abc_impl"
"""The entry of a class's state that lists its virtual subclasses."""


def function_by_value(
    pickler: cloudpickle.Pickler,
    function: FunctionType,
    *,
    select_globals: Selector,
    select_defaults: Selector,
    closure: tuple[CellType, ...] | None,
    keep_import: Callable[[ModuleType], bool],
) -> Reduction:
    """Reduce `function` to its code, without its annotations and the path of its file.

    Args:
        pickler: The pickler at work.
        function: The function.
        select_globals: Given the globals that the code names, returns those to store.
        select_defaults: The same for the default values of its parameters.
        closure: The cells to store in place of its own.
        keep_import: Whether a submodule that the code may use is imported at load.
    """
    reduction: Reduction = pickler._dynamic_function_reduce(function)
    module_globals, slots = reduction[1][1], reduction[2][1]
    module_globals.pop("__file__", None)
    slots["_cloudpickle_submodules"] = list(filter(keep_import, slots["_cloudpickle_submodules"]))
    slots["__annotations__"] = {}
    slots["__globals__"] = select_globals(slots["__globals__"])
    slots["__closure__"] = closure
    if defaults := function.__defaults__:
        code = function.__code__
        names = code.co_varnames[: code.co_argcount][-len(defaults) :]
        stored = select_defaults(dict(zip(names, defaults[-len(names) :], strict=False)))
        slots["__defaults__"] = tuple(stored.values())
    if function.__kwdefaults__:
        slots["__kwdefaults__"] = select_defaults(function.__kwdefaults__)
    return reduction


def function_in_namespace(
    pickler: cloudpickle.Pickler, function: FunctionType, namespace: object
) -> Reduction:
    """Reduce `function` to its code, with whatever `namespace` loads as for its globals."""
    make, (code, _, *arguments), (state, slots), *rest = pickler._dynamic_function_reduce(function)
    slots["__globals__"] = {}
    return make, (code, namespace, *arguments), (state, slots), *rest


def class_by_value(cls: type, select_members: Selector | None) -> Reduction:
    """Reduce `cls` to its members. An enum or a named tuple keeps them all."""
    internals = cloudpickle.cloudpickle
    make, arguments, (members, slots), *rest = internals._dynamic_class_reduce(cls)
    if select_members and make is internals._make_skeleton_class and not issubclass(cls, tuple):
        members = select_members(members)
    # With its tracking id, loading in this process would rewrite the user's live class.
    *definition, _tracking_id, extra = arguments
    return make, (*definition, None, extra), (members, slots), *rest
