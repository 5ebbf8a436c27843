"""What a function names, read from its bytecode, since a notebook's has no source file."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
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


@lru_cache(maxsize=4096)
def reads(code: CodeType) -> Reads:
    """Read `code` and the functions inside it."""
    found = Reads()
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps[:-1]):
        before, after = steps[index - 1], steps[index + 1]
        if step.opname in _ATTRIBUTE:
            # `weight.data` must not pass for a use of `self.data`, the usual home of a data set.
            if step.argval != "data" or before.argrepr.endswith("self"):
                found.attributes.add(step.argval)
        elif step.opname == "LOAD_CONST":
            constants = step.argval if isinstance(step.argval, tuple) else [step.argval]
            found.attributes.update(text for text in constants if isinstance(text, str))
        elif step.opname == "IMPORT_NAME":
            found.imports.add("." * (steps[index - 2].argval or 0) + step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            shaped = after.opname in _ATTRIBUTE and after.argval in _METADATA
            counted = before.argval == "len" and "CALL" in after.opname
            found.variables[step.argval] = found.variables.get(step.argval) or not (
                shaped or counted
            )
    return found


def enclosed(function: FunctionType) -> dict[str, Any]:
    """The variables that `function` closes over, leaving out those that have no value yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def closure(function: FunctionType, values: dict[str, Any]) -> tuple[CellType, ...] | None:
    """The cells of `function`, with new ones for the variables in `values`."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return tuple(CellType(values[name]) if name in values else cell for name, cell in cells) or None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
