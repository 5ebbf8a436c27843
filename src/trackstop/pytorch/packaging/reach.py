"""Which code and attributes a forward pass can reach, on any branch.

The search goes by name: an attribute counts as reached once any reached code reads that name on
anything. It errs towards keeping, and verification catches what computed names hide from it.
"""

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from trackstop.pytorch.packaging.requirements import Origins

CONSTRUCTORS = ("__init__", "__post_init__")
_NEVER_RUN = {*CONSTRUCTORS, "__init_subclass__", "__annotations__", "__del__", "__builtins__"}
_NEVER_RUN |= {"__doc__", "__spec__", "__loader__"}
_METADATA = {"shape", "size", "ndim", "dim", "dtype", "device"}


@dataclass
class Reads:
    """What a function's code names.

    Attributes:
        attributes: Attributes that it reads, and strings that could name one.
        variables: Its global and enclosing variables, and whether it uses more than their shape.
        imports: Modules that it imports as it runs.
    """

    attributes: set[str] = field(default_factory=set)
    variables: dict[str, bool] = field(default_factory=dict)
    imports: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> Reads:
    """Read the bytecode of `code` and of the functions inside it."""
    found = Reads()
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps[:-1]):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            found.attributes.add(step.argval)
        elif step.opname == "LOAD_CONST":
            constants = step.argval if isinstance(step.argval, tuple) else [step.argval]
            found.attributes.update(text for text in constants if isinstance(text, str))
        elif step.opname == "IMPORT_NAME":
            found.imports.add("." * (steps[index - 2].argval or 0) + step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            before, after = steps[index - 1], steps[index + 1]
            measured = (
                after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _METADATA
            ) or (before.argval == "len" and "CALL" in after.opname)
            found.variables[step.argval] = found.variables.get(step.argval) or not measured
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Reach:
    """Everything that calling `model` can lead to.

    Attributes:
        imports: The modules that the user's reached code imports as it runs.
    """

    def __init__(self, model: nn.Module, origins: Origins) -> None:
        self.imports: set[str] = set()
        self._origins = origins
        self._names = {"forward", "train", "extra_repr", "_load_from_state_dict"}
        self._prefixes: tuple[str, ...] = ()
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        self._built: set[type] = set()
        self._seen: dict[int, Any] = {}
        self._queue: list[Any] = [model]
        while self._queue:
            while self._queue:
                value = self._queue.pop()
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for name in [name for name in self._waiting if name in self]:
                for value in self._waiting.pop(name):
                    self._queue.append(value)
                    if isinstance(value, type) and origins.is_own(value.__module__):
                        self._build(value)

    def __contains__(self, name: str) -> bool:
        if name.startswith("__") and name.endswith("__"):
            return name not in _NEVER_RUN
        return name in self._names or name.startswith(self._prefixes)

    def builds(self, cls: type) -> bool:
        """Whether reached code may make new instances of `cls`, and so needs its `__init__`."""
        return cls in self._built

    def _visit(self, value: Any) -> None:
        if isinstance(value, str):
            self._names.add(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._names.add(value.__name__)
            self._queue += [value.__func__, value.__self__]
        elif isinstance(value, property):
            self._queue += [value.fget, value.fset]
        elif isinstance(value, staticmethod | classmethod):
            self._queue.append(value.__func__)
        elif isinstance(value, functools.partial):
            self._queue += [value.func, value.args, value.keywords]
        elif isinstance(value, ModuleType):
            self._offer(vars(value) if self._origins.is_own(value.__name__) else {})
        elif isinstance(value, type):
            self._queue += value.__bases__
            self._offer(vars(value))
        elif not isinstance(value, torch.Tensor | int | float):
            if isinstance(value, dict | list | tuple | set | frozenset):
                self._queue += value.values() if isinstance(value, dict) else value
            self._queue.append(type(value))
            self._offer(getattr(value, "__dict__", {}))

    def _visit_function(self, function: FunctionType) -> None:
        found = reads(function.__code__)
        self._names |= found.attributes
        self._queue += [c.cell_contents for c in function.__closure__ or () if c != CellType()]
        if self._origins.is_own(function.__globals__.get("__name__")):
            self.imports |= found.imports
            for name in found.variables:
                self._queue.append(value := function.__globals__.get(name))
                # A method that names its own class is calling `super(Class, self)`.
                if isinstance(value, type) and not function.__qualname__.startswith(f"{name}."):
                    self._build(value)
            self._queue += [function.__defaults__, function.__kwdefaults__]
            if "getattr" in found.variables:  # As in getattr(self, f"head_{task}").
                self._prefixes += tuple(text for text in found.attributes if text[1:].endswith("_"))

    def _build(self, cls: type) -> None:
        self._built.update(cls.__mro__)
        self._queue += [vars(base).get(name) for base in cls.__mro__ for name in CONSTRUCTORS]

    def _offer(self, namespace: Mapping[str, Any]) -> None:
        for name, value in namespace.items():
            if isinstance(name, str):
                self._waiting[name].append(value)
