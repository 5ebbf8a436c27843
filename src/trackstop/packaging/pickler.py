"""Pickling a model with the user's code by value, cut down to what `forward` can reach."""

import copyreg
import importlib
import operator
import sys
from collections import OrderedDict
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from cloudpickle import cloudpickle as by_value
from torch import nn

from trackstop.packaging.bytecode import closure, enclosed, reads
from trackstop.packaging.reach import Reach, is_attribute_dict
from trackstop.packaging.replica import TRAINING_GEAR, on_cpu
from trackstop.packaging.requirements import Origins
from trackstop.store.masking import is_secret

_PLAIN_REDUCE = {
    object.__reduce_ex__,
    *(c.__reduce__ for c in (object, OrderedDict, SimpleNamespace)),
}
_BULKY = (*TRAINING_GEAR, FunctionType, MethodType)  # A function brings its globals.


def dump(model: nn.Module, path: Path, reach: Reach, origins: Origins) -> set[str]:
    """Write `model` for `torch.load`, and return the library modules that it refers to."""
    libraries = {"cloudpickle"}
    pickler = type("Pickler", (_Pickler,), {"reach": reach, "origins": origins, "used": libraries})
    module: Any = SimpleNamespace(__name__="cloudpickle", Pickler=pickler)
    torch.save(model, path, pickle_module=module, pickle_protocol=4)
    return libraries


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    reach: Reach
    origins: Origins
    used: set[str]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if type(value) is torch.Tensor:
            return self._tensor(value)
        if isinstance(value, torch.device):
            return on_cpu(value).__reduce__()
        if hasattr(value, "cache_info") and self._is_own(getattr(value, "__module__", None)):
            return _same(value.__wrapped__)  # Without the results that it has cached.
        return self._instance(value)

    def _is_own(self, module: str | None) -> bool:
        if self.origins.is_own(module):
            return True
        self.used.add(str(module))
        return False

    def _kept(self, owner: type, namespace: dict[Any, Any]) -> dict[Any, Any]:
        own = self.reach.is_users(owner)
        return {
            name: _without_secrets(value, self.reach)
            for name, value in namespace.items()
            if not isinstance(name, str)
            or self.reach.needs(owner, name)
            or _is_harmless(value, own)
        }

    def _module(self, module: ModuleType) -> Any:
        if not self._is_own(module.__name__):
            return importlib.import_module, (module.__name__,)
        return ModuleType, (module.__name__,), self._kept(ModuleType, vars(module))

    def _function(self, function: FunctionType) -> Any:
        own = self._is_own(function.__module__)
        if own and hasattr(function, "_torchdynamo_orig_callable"):
            return _same(function._torchdynamo_orig_callable)
        if not own and super().reducer_override(function) is NotImplemented:
            return NotImplemented
        make, (code, shared, *rest), (state, slots), *more = self._dynamic_function_reduce(function)
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home and vars(home) is function.__globals__ and not self._is_own(home.__name__):
            # A library's closure, such as a hook, must go on sharing the library's state.
            slots["__globals__"] = {}
            return make, (code, _Loads(vars, home), *rest), (state, slots), *more
        shared.pop("__file__", None)

        def needed(variables: dict[str, Any]) -> dict[str, Any]:
            uses = reads(code).variables
            return {
                name: _without_secrets(on_cpu(value), self.reach)
                if uses.get(name, True)
                else _hollow(value)
                for name, value in variables.items()
            }

        imported = slots["_cloudpickle_submodules"]
        slots["_cloudpickle_submodules"] = [m for m in imported if not self._is_own(m.__name__)]
        slots["__annotations__"] = {}
        slots["__globals__"] = needed(slots["__globals__"])
        slots["__closure__"] = closure(function, needed(enclosed(function)))
        return make, (code, shared, *rest), (state, slots), *more

    def _class(self, cls: type) -> Any:
        own = self._is_own(cls.__module__)
        reduced = by_value._dynamic_class_reduce(cls) if own else super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        make, arguments, (state, slots), *more = reduced
        if own and make is by_value._make_skeleton_class and not issubclass(cls, tuple):
            state = self._kept(cls, state)
        # With its tracking id, loading in this process would rewrite the user's live class.
        return make, (*arguments[:-2], None, arguments[-1]), (state, slots), *more

    def _tensor(self, tensor: torch.Tensor) -> Any:
        whole = tensor.layout != torch.strided or tensor.untyped_storage().nbytes() <= tensor.nbytes
        if whole and tensor.is_cpu:
            return NotImplemented
        return tensor.detach().to("cpu", copy=True).__reduce_ex__(4)

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        new = copyreg.__newobj__, (cls,)  # type: ignore[attr-defined]
        if not {cls.__reduce__, cls.__reduce_ex__} <= _PLAIN_REDUCE:
            return NotImplemented
        if is_attribute_dict(cls):
            return (
                *new,
                self._kept(cls, vars(value)) or None,
                None,
                iter(self._kept(cls, value).items()),
            )
        if isinstance(value, nn.Module):
            # A parametrized module refuses to be pickled, only because of its made-up class.
            parametrized = nn.utils.parametrize.is_parametrized(value)
            state: Any = vars(value) if parametrized else value.__getstate__()
            if isinstance(state, dict):
                state = self._kept(cls, state) | _enrolment(value)
            return *new, state
        if self.reach.is_users(cls) and _is_just_attributes(cls):
            return *new, self._kept(cls, vars(value))
        return NotImplemented


def _same(value: Any) -> Any:
    """A reduction that loads as `value`."""
    return list.pop, ([value],)


def _enrolment(module: nn.Module) -> dict[str, Any]:
    """State whose loading repeats what a Transformers model's constructor does to a global.

    Without that entry, the model returns no hidden states or attentions in a new process.
    """
    capturing, name = sys.modules.get("transformers.utils.output_capturing"), "_CAN_RECORD_REGISTRY"
    recordable = getattr(module, "_can_record_outputs", None)
    if not recordable or not hasattr(capturing, name):
        return {}
    return {
        "_enrolled": _Loads(operator.setitem, _Loads(getattr, capturing, name), module, recordable)
    }


def _is_just_attributes(cls: type) -> bool:
    hooks = ("__new__", "__getstate__")
    plain = all(getattr(cls, hook) is getattr(object, hook) for hook in hooks)
    slotted = any(vars(base).get("__slots__") for base in cls.__mro__)
    return cls is SimpleNamespace or (plain and cls.__dictoffset__ != 0 and not slotted)


def _hollow(value: Any) -> Any:
    """Zeros for an array that code only measures, as in ``view(-1, X.shape[1])``."""
    if isinstance(value, torch.Tensor):
        return torch.zeros((), dtype=value.dtype).expand(value.shape)
    if isinstance(value, np.ndarray) or type(value).__name__ == "DataFrame":
        return _Loads(np.broadcast_to, np.zeros((), getattr(value, "dtype", float)), value.shape)
    return value


class _Loads:
    """Loads as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = (function, args)

    def __reduce__(self) -> Any:
        return self._call


def _without_secrets(value: Any, reach: Reach) -> Any:
    """A dict of settings without the secrets that no reached code asks for."""
    if type(value) is not dict:
        return value
    kept = {
        key: _without_secrets(item, reach)
        for key, item in value.items()
        if not (isinstance(key, str) and isinstance(item, str) and is_secret(key, item))
        or reach.needs(dict, key)
    }
    # Otherwise the very object, which other code may share and write to.
    changed = len(kept) < len(value) or any(kept[key] is not value[key] for key in kept)
    return kept if changed else value


def _is_harmless(value: Any, own: bool) -> bool:
    """Whether to keep an attribute that no reached code names. Libraries read theirs from afar."""
    if value is None or isinstance(value, int | float):
        return True
    items = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else [value]
    )
    return not own and not any(
        hasattr(item, "__array__") or isinstance(item, _BULKY) for item in items
    )
