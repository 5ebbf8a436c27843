"""Which code and attributes a forward pass can reach, on any branch.

The search goes by name: an attribute is reached once reached code reads that name, on whatever
object. Libraries read thousands of names, so theirs count for the user's objects only where a
library base class knows the name. Verification catches what computed names hide from the search.
"""

import functools
import sys
from argparse import Namespace
from collections.abc import Mapping, Set
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from trackstop.compat.cloudpickle import ABC_REGISTRY
from trackstop.packaging.closures import closure_values
from trackstop.packaging.formats.code.bytecode import used_names
from trackstop.packaging.formats.code.stand_ins import StandIns
from trackstop.packaging.requirements import OwnCode

_CONSTRUCTORS = {"__init__", "__post_init__"}
_UNUSED_DUNDERS = {
    "__annotate__",
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__builtins__",
    "__cached__",
    "__del__",
    "__file__",
    "__init_subclass__",
    "__loader__",
    "__path__",
    "__repr__",
    "__spec__",
    "__static_attributes__",
    "__str__",
}
# These name every field of a dataclass, which is no reason to keep them all.
_UNSEARCHED = {
    "__eq__",
    "__hash__",
    "__match_args__",
    "__dataclass_fields__",
    "__doc__",
    "__replace__",
}
_MANY_ROWS = 16
_MODULE_STATE = frozenset(vars(nn.Module()))


class _Attribute(NamedTuple):
    owner: type
    name: str
    value: object


class Reachability:
    """Everything that calling `model` can lead to.

    Args:
        model: The model.
        own_code: Tells the user's code from that of libraries.
        entries: The attributes that are used from outside, beside `forward`.
        stand_ins: What is stored, and so searched, in place of some values.

    Attributes:
        imports: The modules that the user's reached code imports as it runs.
    """

    def __init__(
        self, model: nn.Module, own_code: OwnCode, entries: Set[str], stand_ins: StandIns
    ) -> None:
        self.imports: set[str] = set()
        self._own_code = own_code
        # The attribute names that the user's reached code reads, and those that libraries read.
        self._own_names = {"forward", ABC_REGISTRY, *entries}
        self._library_names = {"train"}
        self._texts: set[str] = set()
        self._tables: set[str] = set()
        self._summarised: set[str] = set()
        self._used_whole: set[str] = set()
        self._described: set[str] = set()
        self._not_just_described: set[str] = set()
        self._computes_names = False
        self._name_prefixes: tuple[str, ...] = ()
        self._constructible: set[type] = set()
        self._base_names: dict[type, set[str]] = {}
        self._waiting: list[_Attribute] = []
        self._queue: list[object] = [model]
        self._seen: dict[int, object] = {}  # Holds the values, so that no id is used twice.
        while self._queue:
            value = stand_ins.of(self._queue.pop())
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
            if not self._queue:
                self._queue_needed_attributes()

    def needs(self, owner: type, name: str) -> bool:
        """Whether attribute `name` of `owner`, or of an instance of it, may be used."""
        if name in _CONSTRUCTORS:
            return owner in self._constructible
        if name.startswith("__") and name.endswith("__"):
            return name not in _UNUSED_DUNDERS
        if name in self._own_names or name in _MODULE_STATE:
            return True
        if self._computes_names and (name in self._texts or name.startswith(self._name_prefixes)):
            return True
        return name in self._library_names and name in self._names_of_library_bases(owner)

    def has_met(self, value: object) -> bool:
        """Whether the search has come to this very object."""
        return id(value) in self._seen

    def has_text(self, text: str) -> bool:
        """Whether reached code can get hold of this string, and so use it as a key."""
        return text in self._texts

    def reads_items(self, name: str) -> bool:
        """Whether any reached code uses more of `name` than its length or shape."""
        return name in self._used_whole or name in self._summarised

    def only_describes(self, name: str) -> bool:
        """Whether reached code reads no more of `name` than ``name.columns`` and the like."""
        return name in self._described and name not in self._not_just_described

    def summarised_arrays(self) -> list[str]:
        """The names of the arrays of many rows, of which reached code only takes statistics."""
        only_summarised = self._summarised - self._used_whole
        return sorted(name for name in only_summarised if name in self._tables)

    def _note_table(self, name: str, value: Any) -> None:
        is_array = hasattr(type(value), "__array__") and not isinstance(value, nn.Parameter)
        if is_array and getattr(value, "shape", ())[:1] >= (_MANY_ROWS,):
            self._tables.add(name)

    def is_users(self, cls: type) -> bool:
        """Whether the user's code decides which attributes an instance of `cls` has."""
        if cls in (Namespace, SimpleNamespace, ModuleType) or is_attribute_dict(cls):
            return True
        return any(self._own_code.includes(base.__module__) for base in cls.__mro__)

    def _queue_needed_attributes(self) -> None:
        """Go on with the attributes that the code visited so far may read."""
        waiting, self._waiting = self._waiting, []
        is_users = functools.cache(self.is_users)
        for attribute in waiting:
            owner, name, value = attribute
            if self.needs(owner, name) or (name in self._library_names and not is_users(owner)):
                self._queue.append(value)
                self._note_constructible(value)
                self._note_table(name, value)
            else:
                self._waiting.append(attribute)

    def _visit(self, value: object) -> None:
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
            if self._own_code.includes(value.__name__):
                self._add_waiting(ModuleType, vars(value))
        elif isinstance(value, type):
            self._queue += value.__bases__
            self._add_waiting(value, vars(value))
        elif not isinstance(value, torch.Tensor | int | float):
            self._queue.append(type(value))
            self._add_waiting(type(value), getattr(value, "__dict__", {}))
            if isinstance(value, dict) and is_attribute_dict(type(value)):
                self._add_waiting(type(value), value)
            elif isinstance(value, dict):
                self._queue += value.values()
            elif isinstance(value, list | tuple | set | frozenset):
                self._queue += value

    def _visit_function(self, function: FunctionType) -> None:
        used = used_names(function.__code__)
        enclosed = closure_values(function)
        self._queue += enclosed.values()
        home = function.__globals__.get("__name__")
        # A script that was run by its path is in no module, and so in no library.
        if home in sys.modules and not self._own_code.includes(home):
            self._library_names |= used.attributes
            return
        self._own_names |= used.attributes
        self.imports |= used.imports
        self._summarised |= used.summarised
        self._used_whole |= used.used_whole
        self._described |= used.described
        self._not_just_described |= used.not_just_described
        self._queue += [function.__defaults__, function.__kwdefaults__]
        for name in used.variables:
            value = enclosed.get(name, function.__globals__.get(name))
            self._queue.append(value)
            self._note_table(name, value)
            # A method that names its own class is calling `super(Class, self)`.
            if name != "__class__" and name not in function.__qualname__.split("."):
                self._note_constructible(value)
        if "getattr" in used.variables:  # As in getattr(self, f"head_{task}").
            self._computes_names = True
            self._name_prefixes += tuple(
                text for text in used.attributes if len(text) > 1 and text.endswith("_")
            )

    def _note_constructible(self, value: object) -> None:
        """Note that code may make new instances of `value`, if it is one of the user's classes."""
        if isinstance(value, type) and self._own_code.includes(value.__module__):
            self._constructible.update(value.__mro__)

    def _add_waiting(self, owner: type, namespace: Mapping[Any, object]) -> None:
        """Hold these attributes until some reached code reads their names."""
        for name, value in namespace.items():
            if isinstance(name, str) and name not in _UNSEARCHED:
                self._waiting.append(_Attribute(owner, name, value))

    def _names_of_library_bases(self, cls: type) -> set[str]:
        if cls not in self._base_names:
            bases = [base for base in cls.__mro__ if not self._own_code.includes(base.__module__)]
            self._base_names[cls] = {name for base in bases for name in _names_in_class(base)}
        return self._base_names[cls]


def _names_in_class(cls: type) -> set[str]:
    """The names that `cls` defines, and those that its methods read."""
    names = set(vars(cls))
    if cls is nn.Module:  # Its methods read common names such as `data`, on other objects.
        return names
    for member in vars(cls).values():
        while hasattr(member, "__wrapped__") or isinstance(member, property):
            member = getattr(member, "fget", None) or member.__wrapped__
        if isinstance(member, FunctionType):
            names |= used_names(member.__code__).attributes
    return names


def is_attribute_dict(cls: type) -> bool:
    """Whether `cls` is a dict whose keys are read as attributes, as Lightning's `hparams` are."""
    return issubclass(cls, dict) and hasattr(cls, "__getattr__")
