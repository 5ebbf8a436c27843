"""What a function names, read from its bytecode, since a notebook's has no source file."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_MEASURES = {"shape", "size", "ndim", "dim", "dtype", "device"}


@dataclass
class UsedNames:
    """What a function's code names.

    Attributes:
        attributes: Attributes that it reads, and strings that could name one.
        variables: Its global and enclosing variables.
        computed_with: Those of `variables` of which it uses more than the shape or length.
        imports: Modules that it imports as it runs.
    """

    attributes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    computed_with: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def used_names(code: CodeType) -> UsedNames:
    """Read `code` and the functions inside it."""
    used = UsedNames()
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps[:-1]):
        before, after = steps[index - 1], steps[index + 1]
        if step.opname in _ATTRIBUTE_LOADS:
            # `weight.data` must not pass for a use of `self.data`, the usual home of a data set.
            if step.argval != "data" or before.argrepr.endswith("self"):
                used.attributes.add(step.argval)
        elif step.opname == "LOAD_CONST":
            constants = step.argval if isinstance(step.argval, tuple) else [step.argval]
            used.attributes.update(text for text in constants if isinstance(text, str))
        elif step.opname == "IMPORT_NAME":
            leading_dots = steps[index - 2].argval or 0
            used.imports.add("." * leading_dots + step.argval)
        elif step.opname in _VARIABLE_LOADS:
            used.variables.add(step.argval)
            measured = after.opname in _ATTRIBUTE_LOADS and after.argval in _MEASURES
            counted = before.argval == "len" and "CALL" in after.opname
            if not (measured or counted):
                used.computed_with.add(step.argval)
    return used


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
