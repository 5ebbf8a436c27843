"""What a function names, read from its bytecode, since a notebook's has no source file."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_FILLERS = ("EXTENDED_ARG", "PUSH_NULL")
_STATISTICS = {
    *("mean", "nanmean", "std", "nanstd", "var", "std_mean", "var_mean", "median", "quantile"),
    *("min", "max", "amin", "amax", "sum", "norm", "percentile", "cov"),
}
_MEASURES = {"shape", "size", "ndim", "dim", "dtype", "device"}

DESCRIPTIONS = ("columns", "dtypes", "dtype", "name", "shape", "ndim")
"""The attributes of a table or an array that say nothing of its rows."""


@dataclass
class UsedNames:
    """What a function's code names.

    Attributes:
        attributes: Attributes that it reads, and strings that could name one.
        variables: Its global and enclosing variables.
        computed_with: Those of `variables` of which it uses more than the shape or length.
        imports: Modules that it imports as it runs.
        summarised: Variables and attributes that it takes a statistic of, as in ``X.mean(0)``.
        used_whole: Those that it computes with in any other way.
        described: Variables and attributes of which it reads one of `DESCRIPTIONS`.
        not_just_described: Those of which it reads anything else.
    """

    attributes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    computed_with: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    summarised: set[str] = field(default_factory=set)
    used_whole: set[str] = field(default_factory=set)
    described: set[str] = field(default_factory=set)
    not_just_described: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def used_names(code: CodeType) -> UsedNames:
    """Read `code` and the functions inside it."""
    used = UsedNames()
    steps = [step for step in _instructions(code) if step.opname not in _FILLERS]
    for index, step in enumerate(steps[:-1]):
        before, after = steps[index - 1], steps[index + 1]
        if step.opname in (*_ATTRIBUTE_LOADS, *_VARIABLE_LOADS):
            is_described = after.opname in _ATTRIBUTE_LOADS and after.argval in DESCRIPTIONS
            (used.described if is_described else used.not_just_described).add(step.argval)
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
    _find_statistics(steps, used)
    return used


def _find_statistics(steps: list[dis.Instruction], used: UsedNames) -> None:
    for index, step in enumerate(steps[:-1]):
        if step.opname not in (*_ATTRIBUTE_LOADS, *_VARIABLE_LOADS):
            continue
        after = steps[index + 1]
        is_measured = after.argval in _MEASURES if after.opname in _ATTRIBUTE_LOADS else False
        if is_measured or steps[index - 1].argval == "len":
            continue
        is_summarised = _heads_statistic(steps, index) or _is_argument_of_statistic(steps, index)
        (used.summarised if is_summarised else used.used_whole).add(step.argval)


def _heads_statistic(steps: list[dis.Instruction], index: int) -> bool:
    """Whether only constants and methods lead from this name to one: ``X[:, 1:].float().std``."""
    for step in steps[index + 1 :]:
        if step.opname in _ATTRIBUTE_LOADS and step.argval in _STATISTICS:
            return True
        is_operator = step.opname == "BINARY_OP" and step.argrepr != "[]"
        is_other_name = step.opname in _VARIABLE_LOADS or "FAST" in step.opname
        if is_operator or is_other_name or step.opname.startswith(("STORE", "RETURN")):
            return False
        if step.opname.startswith("CALL") and not _same_start(step, steps[index]):
            return False  # The name was an argument.
    return False


def _same_start(one: dis.Instruction, other: dis.Instruction) -> bool:
    return bool(one.positions and other.positions) and all(
        getattr(one.positions, part) == getattr(other.positions, part)
        for part in ("lineno", "col_offset")
    )


def _is_argument_of_statistic(steps: list[dis.Instruction], index: int) -> bool:
    """As in ``np.mean(X)`` and ``torch.std(self.X)``."""
    before = steps[index - 1 - (steps[index].opname in _ATTRIBUTE_LOADS)]
    return before.opname in _ATTRIBUTE_LOADS and before.argval in _STATISTICS


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
