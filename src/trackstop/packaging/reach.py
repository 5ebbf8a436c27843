"""Which code and attributes a forward pass can reach, on any branch.

The search goes by name: an attribute is reached once reached code reads that name, on whatever
object. Libraries read thousands of names, so theirs count for the user's objects only where a
library base class knows the name. Verification catches what computed names hide from the search.
"""

import functools
from argparse import Namespace
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from trackstop.packaging.bytecode import enclosed, reads
from trackstop.packaging.requirements import Origins

_CONSTRUCTORS = {"__init__", "__post_init__"}
_UNUSED = {"__init_subclass__", "__annotations__", "__del__", "__builtins__", "__repr__", "__str__"}
_UNUSED |= {"__spec__", "__loader__", "__file__", "__cached__", "__path__"}
# These name every field of a dataclass, which is no reason to keep them all.
_UNSEARCHED = {"__eq__", "__hash__", "__match_args__", "__dataclass_fields__", "__doc__"}
_MODULE_STATE = frozenset(vars(nn.Module()))


class Reach:
    """Everything that calling `model` can lead to.

    Attributes:
        imports: The modules that the user's reached code imports as it runs.
    """

    def __init__(self, model: nn.Module, origins: Origins) -> None:
        self.imports: set[str] = set()
        self._origins = origins
        self._own_names = {"forward", "_abc_impl"}
        self._library_names = {"train"}
        self._texts: set[str] = set()
        self._prefixes: tuple[str, ...] | None = None  # None unless the user's code computes names.
        self._built: set[type] = set()
        self._interfaces: dict[type, set[str]] = {}
        self._waiting: list[tuple[type, str, Any]] = []
        self._queue: list[Any] = [model]
        seen: dict[int, Any] = {}
        while self._queue:
            value = self._queue.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
            if not self._queue:
                self._admit()

    def needs(self, owner: type, name: str) -> bool:
        """Whether attribute `name` of `owner`, or of an instance of it, may be used."""
        if name in _CONSTRUCTORS:
            return owner in self._built
        if name.startswith("__") and name.endswith("__"):
            return name not in _UNUSED
        if name in self._own_names or name in _MODULE_STATE:
            return True
        if self._prefixes is not None and (name in self._texts or name.startswith(self._prefixes)):
            return True
        return name in self._library_names and name in self._interface(owner)

    def is_users(self, cls: type) -> bool:
        """Whether the user's code decides which attributes an instance of `cls` has."""
        bag = cls in (Namespace, SimpleNamespace, ModuleType) or is_attribute_dict(cls)
        return bag or any(self._origins.is_own(base.__module__) for base in cls.__mro__)

    def _admit(self) -> None:
        waiting, self._waiting = self._waiting, []
        is_users = functools.cache(self.is_users)
        for entry in waiting:
            owner, name, value = entry
            if self.needs(owner, name) or (name in self._library_names and not is_users(owner)):
                self._queue.append(value)
                self._build(value)
            else:
                self._waiting.append(entry)

    def _visit(self, value: Any) -> None:
        if isinstance(value, str):
            self._texts.add(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._queue += [value.__func__, value.__self__]
        elif isinstance(value, property):
            self._queue += [value.fget, value.fset]
        elif isinstance(value, staticmethod | classmethod):
            self._queue.append(value.__func__)
        elif isinstance(value, functools.partial):
            self._queue += [value.func, value.args, value.keywords]
        elif isinstance(value, ModuleType):
            self._offer(ModuleType, vars(value) if self._origins.is_own(value.__name__) else {})
        elif isinstance(value, type):
            self._queue += value.__bases__
            self._offer(value, vars(value))
        elif not isinstance(value, torch.Tensor | int | float):
            self._queue.append(type(value))
            self._offer(type(value), getattr(value, "__dict__", {}))
            if is_attribute_dict(type(value)):
                self._offer(type(value), value)
            elif isinstance(value, dict | list | tuple | set | frozenset):
                self._queue += value.values() if isinstance(value, dict) else value

    def _visit_function(self, function: FunctionType) -> None:
        found, cells = reads(function.__code__), enclosed(function)
        self._queue += cells.values()
        if not self._origins.is_own(function.__globals__.get("__name__")):
            self._library_names |= found.attributes
            return
        self._own_names |= found.attributes
        self.imports |= found.imports
        self._queue += [function.__defaults__, function.__kwdefaults__]
        for name in found.variables:
            self._queue.append(value := cells.get(name, function.__globals__.get(name)))
            # A method that names its own class is calling `super(Class, self)`.
            if name != "__class__" and name not in function.__qualname__.split("."):
                self._build(value)
        if "getattr" in found.variables:  # As in getattr(self, f"head_{task}").
            starts = tuple(text for text in found.attributes if text[1:].endswith("_"))
            self._prefixes = (self._prefixes or ()) + starts

    def _build(self, value: Any) -> None:
        """Note that code may make new instances of `value`, if it is one of the user's classes."""
        if isinstance(value, type) and self._origins.is_own(value.__module__):
            self._built.update(value.__mro__)

    def _offer(self, owner: type, namespace: Mapping[Any, Any]) -> None:
        names = (name for name in namespace if isinstance(name, str) and name not in _UNSEARCHED)
        self._waiting += [(owner, name, namespace[name]) for name in names]

    def _interface(self, cls: type) -> set[str]:
        """The names that library code in the bases of `cls` defines or reads."""
        if cls not in self._interfaces:
            names = self._interfaces[cls] = set()
            for base in cls.__mro__:
                if not self._origins.is_own(base.__module__):
                    names.update(vars(base))
                    for member in vars(base).values() if base is not nn.Module else ():
                        while hasattr(member, "__wrapped__") or isinstance(member, property):
                            member = getattr(member, "fget", None) or member.__wrapped__
                        if isinstance(member, FunctionType):
                            names |= reads(member.__code__).attributes
        return self._interfaces[cls]


def is_attribute_dict(cls: type) -> bool:
    """Whether `cls` is a dict whose keys are read as attributes, as Lightning's `hparams` are."""
    return issubclass(cls, dict) and hasattr(cls, "__getattr__")
