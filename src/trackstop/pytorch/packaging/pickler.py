"""Pickling a model with the user's code by value, cut down to what `forward` can reach."""

import copyreg
import importlib
from argparse import Namespace
from pathlib import Path
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from cloudpickle import cloudpickle as by_value
from torch import nn

from trackstop.pytorch.packaging.reach import CONSTRUCTORS, Reach, reads
from trackstop.pytorch.packaging.replica import on_cpu
from trackstop.pytorch.packaging.requirements import Origins

_MODULE_STATE = frozenset(vars(nn.Module()))
_CLASS_STATE = ("_abc_impl",)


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

    def _reached(self, namespace: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in namespace.items() if name in self.reach}

    def _module(self, module: ModuleType) -> Any:
        if not self._is_own(module.__name__):
            return importlib.import_module, (module.__name__,)
        state = {k: v for k, v in self._reached(vars(module)).items() if not k.startswith("__")}
        return ModuleType, (module.__name__,), state

    def _function(self, function: FunctionType) -> Any:
        if hasattr(function, "_torchdynamo_orig_callable") and self._is_own(function.__module__):
            return _same(function._torchdynamo_orig_callable)
        if not self._is_own(function.__module__):
            return super().reducer_override(function)
        make, (code, shared, *rest), (state, slots), *more = self._dynamic_function_reduce(function)
        shared.pop("__file__", None)
        uses = reads(code).variables
        slots["__annotations__"] = {}
        slots["__globals__"] = {
            name: _needed(value, uses.get(name, True))
            for name, value in slots["__globals__"].items()
        }
        if function.__closure__:
            slots["__closure__"] = tuple(
                cell
                if cell == CellType()
                else CellType(_needed(cell.cell_contents, uses.get(name, True)))
                for name, cell in zip(code.co_freevars, function.__closure__, strict=True)
            )
        slots["_cloudpickle_submodules"] = [
            module
            for module in slots["_cloudpickle_submodules"]
            if not self._is_own(module.__name__)
        ]
        return make, (code, shared, *rest), (state, slots), *more

    def _class(self, cls: type) -> Any:
        own = self._is_own(cls.__module__)
        reduced = by_value._dynamic_class_reduce(cls) if own else super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        make, arguments, (state, slots), *more = reduced
        if own and make is by_value._make_skeleton_class and not issubclass(cls, tuple):
            kept = _CLASS_STATE + (CONSTRUCTORS if self.reach.builds(cls) else ())
            state = {k: v for k, v in state.items() if k in self.reach or k in kept}
        # With its tracking id, loading in this process would rewrite the user's live class.
        return make, (*arguments[:-2], None, arguments[-1]), (state, slots), *more

    def _tensor(self, tensor: torch.Tensor) -> Any:
        whole = tensor.layout != torch.strided or tensor.untyped_storage().nbytes() <= tensor.nbytes
        if whole and tensor.is_cpu:
            return NotImplemented
        return tensor.detach().to("cpu", copy=True).__reduce_ex__(4)

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        own = self._is_own(cls.__module__) or cls in (Namespace, SimpleNamespace)
        if isinstance(value, nn.Module):
            # A parametrized module refuses to be pickled, only because of its made-up class.
            parametrized = nn.utils.parametrize.is_parametrized(value)
            state: Any = dict(vars(value)) if parametrized else value.__getstate__()
            own = any(self.origins.is_own(base.__module__) for base in cls.__mro__)
        elif own and not isinstance(value, dict | list | tuple | set) and _pickles_plainly(cls):
            state = vars(value)
        else:
            return NotImplemented
        if isinstance(state, dict):
            state = {
                name: item
                for name, item in state.items()
                if name in self.reach or name in _MODULE_STATE or _is_harmless(item, own)
            }
        return copyreg.__newobj__, (cls,), state  # type: ignore[attr-defined]


def _same(value: Any) -> Any:
    """A reduction that loads as `value`."""
    return list.pop, ([value],)


def _pickles_plainly(cls: type) -> bool:
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__")
    plain = all(getattr(cls, hook) is getattr(object, hook) for hook in hooks)
    return cls is SimpleNamespace or (
        plain and cls.__dictoffset__ != 0 and not hasattr(cls, "__slots__")
    )


def _needed(value: Any, for_values: bool) -> Any:
    """`value`, or zeros where code only measures it, as in ``view(-1, X.shape[1])``."""
    if not for_values and isinstance(value, torch.Tensor):
        return torch.zeros((), dtype=value.dtype).expand(value.shape)
    if not for_values and isinstance(value, np.ndarray):
        return _Zeros(value.shape, value.dtype)
    return on_cpu(value)


class _Zeros:
    """Loads as an array of zeros that takes no space."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._arguments = (np.zeros((), dtype), shape)

    def __reduce__(self) -> Any:
        return np.broadcast_to, self._arguments


def _is_harmless(value: Any, own: bool) -> bool:
    """Whether to keep an attribute that no reached code names. Libraries read theirs from afar."""
    if value is None or isinstance(value, int | float):
        return True
    if isinstance(value, list | tuple) and any(hasattr(item, "__array__") for item in value):
        return False
    return not own and not hasattr(value, "__array__")
