"""Pickling a model with the user's code by value, cut down to what `forward` can reach."""

import copyreg
import importlib
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, NotImplementedType, SimpleNamespace
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch
from torch import nn

from trackstop.compat import cloudpickle as cloudpickle_compat
from trackstop.compat.cloudpickle import Reduction
from trackstop.compat.torch import uncompiled
from trackstop.compat.transformers import output_registration
from trackstop.packaging.closures import closure_values, closure_with
from trackstop.packaging.formats.code.bytecode import used_names
from trackstop.packaging.formats.code.private_values import PrivateValues
from trackstop.packaging.formats.code.reachability import Reachability, is_attribute_dict
from trackstop.packaging.formats.code.stand_ins import StandIns
from trackstop.packaging.replica import TRAINING_OBJECTS, on_cpu
from trackstop.packaging.requirements import OwnCode

_PROTOCOL = 4
_DEFAULT_REDUCERS = {
    object.__reduce_ex__,
    object.__reduce__,
    OrderedDict.__reduce__,
    SimpleNamespace.__reduce__,
}
_BULKY_TYPES = (*TRAINING_OBJECTS, FunctionType, MethodType)  # A function brings its globals.


def save_model(
    model: nn.Module,
    path: Path,
    reachable: Reachability,
    own_code: OwnCode,
    stand_ins: StandIns,
    *,
    drops_unread: bool,
) -> set[str]:
    """Write `model` for `torch.load`, and return the library modules that it refers to."""
    libraries = {"cloudpickle"}
    private = PrivateValues(reachable, drops_unread=drops_unread)

    # torch.save takes a module, and subclasses its Pickler.
    class Pickler(_ModelPickler):
        def __init__(self, file: BinaryIO, protocol: int) -> None:
            super().__init__(file, protocol, reachable, private, own_code, stand_ins, libraries)

    pickle_module: Any = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    torch.save(model, path, pickle_module=pickle_module, pickle_protocol=_PROTOCOL)
    return libraries


class _ModelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores the user's code by value, and adds the modules of all other code to `libraries`."""

    def __init__(
        self,
        file: BinaryIO,
        protocol: int,
        reachable: Reachability,
        private: PrivateValues,
        own_code: OwnCode,
        stand_ins: StandIns,
        libraries: set[str],
    ) -> None:
        super().__init__(file, protocol)
        self._reachable = reachable
        self._private = private
        self._own_code = own_code
        self._stand_ins = stand_ins
        self._libraries = libraries

    def reducer_override(self, value: object) -> Reduction | NotImplementedType:
        reduction = self._reduce(value)
        return NotImplemented if reduction is None else reduction

    def _reduce(self, value: Any) -> Reduction | None:
        """How to store `value`. None leaves it to the ordinary pickler."""
        stand_in = self._stand_ins.of(value)
        if id(stand_in) != id(value):
            return _loads_as(stand_in)
        if isinstance(value, ModuleType):
            return self._reduce_module(value)
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if type(value) is partial:
            return self._reduce_partial(value)
        if type(value) is torch.Tensor:
            return _reduce_tensor(value)
        if isinstance(value, torch.device):
            return torch.device, (str(on_cpu(value)),)
        if hasattr(value, "cache_info") and self._bundles(getattr(value, "__module__", None)):
            return _loads_as(value.__wrapped__)  # Without the results that it has cached.
        return self._reduce_instance(value)

    def _bundles(self, module: str | None) -> bool:
        """Whether code of `module` is stored by value. If not, it is noted as a library."""
        if self._own_code.includes(module):
            return True
        self._libraries.add(str(module))
        return False

    def _needed(self, owner: type, namespace: dict[Any, Any]) -> dict[Any, Any]:
        """The attributes in `namespace` that are to be stored."""
        is_users = self._reachable.is_users(owner)
        return {
            name: self._stored(name, value, is_users=is_users)
            for name, value in namespace.items()
            if not isinstance(name, str)
            or self._reachable.needs(owner, name)
            or _is_kept_unread(value, is_users)
        }

    def _stored(self, name: Any, value: object, *, is_users: bool) -> object:
        """What to store for a variable or an attribute."""
        if is_users and self._reachable.only_describes(name):
            value = self._stand_ins.without_rows(value)
        return self._private.removed_from(value, name, is_users=is_users)

    def _reduce_module(self, module: ModuleType) -> Reduction:
        if not self._bundles(module.__name__):
            return importlib.import_module, (module.__name__,)
        return ModuleType, (module.__name__,), self._needed(ModuleType, vars(module))

    def _reduce_function(self, function: FunctionType) -> Reduction | None:
        if self._bundles(function.__module__):
            if uncompiled(function) is not function:
                return _loads_as(uncompiled(function))
        elif super().reducer_override(function) is NotImplemented:
            return None  # A library's function that can be imported by name.

        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home and vars(home) is function.__globals__ and not self._bundles(home.__name__):
            # A library's closure, such as a hook, must go on sharing the library's state.
            return cloudpickle_compat.function_in_namespace(self, function, _CallAtLoad(vars, home))
        select = partial(self._variables_to_store, function)
        return cloudpickle_compat.function_by_value(
            self,
            function,
            select_globals=select,
            select_defaults=self._private.masked,
            closure=closure_with(function, select(closure_values(function))),
            keep_import=lambda module: not self._bundles(module.__name__),
        )

    def _reduce_partial(self, bound: "partial[object]") -> Reduction:
        args = self._private.removed_from(bound.args, None)
        state = bound.func, args, self._private.masked(bound.keywords), vars(bound) or None
        return partial, (bound.func,), state

    def _variables_to_store(
        self, function: FunctionType, variables: dict[str, object]
    ) -> dict[str, object]:
        used = used_names(function.__code__)
        only_measured = used.variables - used.computed_with
        stored = {}
        for name, value in variables.items():
            if name in only_measured and (blank := self._blank(name, value)) is not value:
                stored[name] = blank
            else:
                stored[name] = self._stored(name, on_cpu(value), is_users=True)
        return stored

    def _blank(self, name: str, value: object) -> object:
        """Something of the size of `value`, without its content; itself if there is none such."""
        if self._stand_ins.of(value) is not value:
            return value
        if type(value) is list and not self._reachable.reads_items(name):
            return range(len(value))
        return _zeros_like(value)

    def _reduce_class(self, cls: type) -> Reduction | None:
        if self._bundles(cls.__module__):
            return cloudpickle_compat.class_by_value(cls, partial(self._needed, cls))
        reduction: Reduction = super().reducer_override(cls)
        if reduction is NotImplemented:
            return None
        has_state = len(reduction) > 2
        if has_state:  # A library made it at run time, so it cannot be imported.
            return cloudpickle_compat.class_by_value(cls, select_members=None)
        return reduction

    def _reduce_instance(self, value: Any) -> Reduction | None:
        cls = type(value)
        if not {cls.__reduce__, cls.__reduce_ex__} <= _DEFAULT_REDUCERS:
            return None
        make = copyreg.__newobj__  # type: ignore[attr-defined]
        if is_attribute_dict(cls):
            attributes = self._needed(cls, vars(value)) or None
            return make, (cls,), attributes, None, iter(self._needed(cls, value).items())
        if isinstance(value, nn.Module):
            # A parametrized module refuses to be pickled, only because of its made-up class.
            parametrized = nn.utils.parametrize.is_parametrized(value)
            state: object = vars(value) if parametrized else value.__getstate__()
            if isinstance(state, dict):
                state = self._needed(cls, state) | _transformers_state(value)
            return make, (cls,), state
        if self._reachable.is_users(cls) and _is_just_attributes(cls):
            return make, (cls,), self._needed(cls, vars(value))
        return self._reduce_without_secrets(value)

    def _reduce_without_secrets(self, value: Any) -> Reduction | None:
        """For an object that is stored whole, such as a library's configuration."""
        masked = self._private.masked
        attributes = getattr(value, "__dict__", {})
        entries = dict(value) if isinstance(value, dict) else {}
        if masked(attributes) is attributes and masked(entries) is entries:
            return None
        make, args, state, items, pairs = (*value.__reduce_ex__(_PROTOCOL), None, None, None)[:5]
        state = masked(state) if isinstance(state, dict) else state
        return make, args, state, items, iter(masked(dict(pairs)).items()) if pairs else None


class _CallAtLoad:
    """Loads as the result of a call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduction = (function, args)

    def __reduce__(self) -> Reduction:
        return self._reduction


def _loads_as(value: object) -> Reduction:
    """A reduction that stores `value` in the place of the object that is being pickled."""
    return operator.getitem, ([value], 0)


def _reduce_tensor(tensor: torch.Tensor) -> Reduction | None:
    """Store a view without the rest of its storage, and any tensor on the CPU."""
    is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    if tensor.is_cpu and not is_view:
        return None
    reduction: Reduction = tensor.detach().to("cpu", copy=True).__reduce_ex__(_PROTOCOL)
    return reduction


def _transformers_state(module: nn.Module) -> dict[str, object]:
    """State whose loading enters a Transformers model in that library's table of outputs."""
    registration = output_registration(module)
    if registration is None:
        return {}
    table = _CallAtLoad(getattr, registration.home, registration.table)
    return {"_enrolled": _CallAtLoad(operator.setitem, table, module, registration.outputs)}


def _is_just_attributes(cls: type) -> bool:
    """Whether the ``__dict__`` of an instance is all of its state."""
    if cls is SimpleNamespace:
        return True
    methods = ("__new__", "__getstate__")
    has_defaults = all(getattr(cls, name) is getattr(object, name) for name in methods)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    has_dict = cls.__dictoffset__ != 0
    return has_defaults and has_dict and not has_slots


def _zeros_like(value: Any) -> object:
    """Zeros for an array that code only measures, as in ``view(-1, X.shape[1])``."""
    if isinstance(value, torch.Tensor):
        return torch.zeros((), dtype=value.dtype).expand(value.shape)
    if isinstance(value, np.ndarray) or type(value).__name__ == "DataFrame":
        zero = np.zeros((), getattr(value, "dtype", float))
        return _CallAtLoad(np.broadcast_to, zero, value.shape)
    return value


def _is_kept_unread(value: object, owner_is_users: bool) -> bool:
    """Whether to store an attribute that no reached code names.

    Numbers are always stored. A library's object also keeps whatever is small, because libraries
    read their attributes in ways that the search cannot follow.
    """
    if value is None or isinstance(value, int | float):
        return True
    if owner_is_users:
        return False
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return not any(hasattr(item, "__array__") or isinstance(item, _BULKY_TYPES) for item in items)
