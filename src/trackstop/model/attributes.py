"""What modules hold outside their state dict: numbers, strings, arrays, settings and caches."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Collection, Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trackstop.compat import torch as torch_compat
from trackstop.compat.accelerate import WRAPPED_FORWARD
from trackstop.compat.lightning import BOOKKEEPING
from trackstop.model.unwrap import plain_modules

Path = tuple[Any, ...]
"""A module's name, one of its attributes, and any keys or fields within that."""

Values = dict[Path, Any]

SMALL = 2**16
"""Arrays of up to so many elements are copied. Of a larger one, only the reference is kept."""

_SCALARS = frozenset({type(None), bool, int, float, str})
_PLAIN = (tuple, list, set, dict, Enum, FunctionType, BuiltinFunctionType, torch.Tensor)
_NOT_THE_MODELS = frozenset({*vars(nn.Module()), "forward", WRAPPED_FORWARD, *BOOKKEEPING})
_LONGEST_PATH = 4
_MOST_ENTRIES = 256


class _Absent(Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT
"""The value of an attribute that does not exist."""


class _Copied(NamedTuple):
    """An object that can change in place, and its content at the time."""

    original: Any
    content: Any
    writes: int | None = None


class Attributes:
    """The attributes of a model's modules as they are now, with the buffers that are not saved.

    Args:
        model: The model, wrapped or not.
        all_buffers: Include the buffers of the state dict as well.

    Attributes:
        kept: Each value by its path, in a form that only this module reads.
        activations: The paths of those that a training step has computed and left there.
    """

    def __init__(self, model: nn.Module, *, all_buffers: bool = False) -> None:
        self.kept: Values = {}
        self.activations: set[Path] = set()
        self._cleared: set[Path] = set()  # Caches that did not exist before they were filled.
        modules = plain_modules(model)
        self._namespaces = [vars(module) for _, module in modules]
        self._copies = [each.copy() for each in self._namespaces]
        self._can_change_in_place = False
        for name, module in modules:
            if type(module).__module__.startswith("torchmetrics."):
                continue
            own = vars(module)
            for key in own.keys() - _NOT_THE_MODELS:
                if type(value := own[key]) in _SCALARS:
                    self.kept[name, key] = value
                elif not torch_compat.is_added_by_wrapper(key):
                    self._keep((name, key), value)
            for key, buffer in torch_compat.own_buffers(module, saved=all_buffers).items():
                self._keep((name, key), buffer)

    def __getitem__(self, path: Path) -> Any:
        kept = self.kept.get(path, ABSENT)
        return kept.content if type(kept) is _Copied else kept

    def is_surely_current(self) -> bool:
        """Whether the same modules hold the same values, where that is quick to tell."""
        try:
            return not self._can_change_in_place and self._namespaces == self._copies
        except (RuntimeError, ValueError):  # An array has taken the place of a number.
            return False

    def unlike(self, other: "Attributes") -> Values:
        """The values here that are different in `other`, containers before their entries."""
        own, others = self.kept, other.kept
        paths = [
            path
            for path, kept in own.items()
            if kept is not (theirs := others.get(path, ABSENT)) and not _same(kept, theirs)
        ]
        return {path: self[path] for path in sorted([*paths, *others.keys() - own.keys()], key=len)}

    def override(self, values: Mapping[Path, Any]) -> None:
        """Take `values` in place of what the model had."""
        for path in [path for path in self.kept if path[:-1] in values]:
            del self.kept[path]
        for path, value in values.items():
            if value is ABSENT:
                self.kept.pop(path, None)
                self._cleared = self._cleared | {path}
            else:
                self._keep(path, value)

    def with_values(self, values: Mapping[Path, Any]) -> "Attributes":
        """A copy in which `values` override these."""
        duplicate = copy.copy(self)
        duplicate.kept = dict(self.kept)
        duplicate.override(values)
        return duplicate

    def restore(
        self, model: nn.Module, *, exactly: bool = False, keeping: Collection[Path] = ()
    ) -> None:
        """Put them back.

        Args:
            model: The model that they were taken from.
            exactly: Also remove what has only been added since, which is mostly a script's notes.
            keeping: Paths to leave as they are.
        """
        for _ in range(2):  # A container that is put back may itself have changed.
            now = Attributes(model)
            modules = dict(plain_modules(model))
            values = {
                path: value
                for path, value in self.unlike(now).items()
                if path not in keeping and (_is_plain(value) or _is_plain(now[path]))
                if exactly
                or path in self._cleared
                or not _is_addition(modules.get(path[0]), path, value, now[path])
            }
            if not values:
                return
            put(model, values)

    def _keep(self, path: Path, value: Any) -> None:
        self.kept[path] = value
        self._can_change_in_place |= type(value) is not tuple
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            self.kept[path] = value.detach()  # Its graph must not be kept alive.
            self.activations.add(path)
        elif is_array(value):
            self.kept[path] = _copied_array(value)
        elif type(value) in (list, set) and len(value) <= SMALL:
            self.kept[path] = _Copied(value, value.copy())
        elif len(path) < _LONGEST_PATH and len(entries := _entries(value)) <= _MOST_ENTRIES:
            for key, item in entries.items():
                self._keep((*path, key), item)


def put(model: nn.Module, values: Mapping[Path, Any]) -> None:
    """Set attributes. Those whose module or container the model does not have are passed over."""
    modules = dict(plain_modules(model))
    for (name, *keys), value in values.items():
        if (module := modules.get(name)) is None:
            continue
        buffers = torch_compat.own_buffers(module, saved=True)
        if keys[0] in torch_compat.parameters_and_children(module):
            continue
        holder: dict[Any, Any] = buffers if keys[0] in buffers else vars(module)
        for key in keys[:-1]:
            holder = _entries(holder.get(key))
        if value is ABSENT:
            holder.pop(keys[-1], None)
        else:
            holder[keys[-1]] = _in_place_of(holder.get(keys[-1]), value)


def is_array(value: object) -> bool:
    """Whether `value` is a tensor or a NumPy array, other than a parameter."""
    return isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, nn.Parameter)


def is_empty(value: object) -> bool:
    """Whether `value` is what a cache holds before it is filled."""
    return value is None or value is ABSENT or (isinstance(value, list | dict) and not value)


def describe(path: Path) -> str:
    """The attribute as a user would write it."""
    return ".".join(str(part) for part in path if part != "")


def _entries(value: Any) -> dict[Any, Any]:
    """The live entries of a dict or a holder of settings; of anything else, none."""
    if isinstance(value, dict):
        return value
    is_settings = isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(value)
    return getattr(value, "__dict__", {}) if is_settings and not isinstance(value, type) else {}


def _copied_array(array: Any) -> object:
    if isinstance(array, np.ndarray):
        return _Copied(array, array.copy()) if array.size <= SMALL else array
    ordinary = type(array) is torch.Tensor and array.layout == torch.strided and not array.is_meta
    if not ordinary or array.is_nested or array.numel() > SMALL:
        return array
    writes = None if array.is_cpu or array.is_inference() else torch_compat.write_count(array)
    with torch.inference_mode(False):
        return _Copied(array, array.detach().clone().requires_grad_(array.requires_grad), writes)


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_same, one, other))
    if type(one) is not _Copied:
        return type(one) in _SCALARS and bool(one == other)
    first, second = one.content, other.content
    if type(first) is not type(second):
        return False
    if isinstance(first, list):
        return _same(tuple(first), tuple(second))
    if isinstance(first, set):
        return bool(first == second)
    if one.original is not other.original:
        return False
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    if first.is_cpu and second.is_cpu:
        return torch.equal(first, second)
    return bool(one.writes == other.writes)  # Comparing values would wait for the device.


def _is_plain(value: object) -> bool:
    """Others, such as a file or a logger, are no part of what a model computes."""
    return type(value) in _SCALARS or isinstance(value, (*_PLAIN, np.ndarray, np.generic))


def _is_addition(module: nn.Module | None, path: Path, before: Any, now: Any) -> bool:
    """Whether `now` only adds to `before`, as a history of losses does."""
    if isinstance(before, list) and isinstance(now, list):
        return len(now) > len(before) and _same(tuple(before), tuple(now[: len(before)]))
    if before is not ABSENT:
        return False
    if len(path) == 2:  # It may hide an attribute of the class, or be a cached property.
        return not hasattr(type(module), path[1])
    return not is_array(now)


def _in_place_of(current: Any, value: Any) -> Any:
    """`value` as it is to be set: apart from the kept copy, and where the model has been moved."""
    if type(value) in (list, set):
        return value.copy()
    if isinstance(value, np.ndarray):
        return value.copy() if value.size <= SMALL else value
    if isinstance(value, torch.Tensor) and is_array(value):
        device = current.device if isinstance(current, torch.Tensor) else value.device
        if _is_equal_dense(current, value):  # It may be a view of a weight, and should stay one.
            return current
        with torch.inference_mode(False):
            return value.to(device, copy=value.numel() <= SMALL and not value.requires_grad)
    return value


def _is_equal_dense(current: object, value: torch.Tensor) -> bool:
    if type(current) is not torch.Tensor or current.is_meta or current.is_nested:
        return False
    forms = [(each.dtype, each.device, each.layout) for each in (current, value)]
    return forms == [(value.dtype, value.device, torch.strided)] * 2 and current.equal(value)
