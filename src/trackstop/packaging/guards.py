"""The conditions on input sizes that export attaches to a graph.

Export follows one side of each branch on a size, and records a guard that refuses the other.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from trackstop.packaging.loader import Tensors
from trackstop.packaging.sizes import Axes, Survey

_SWEEP = [*range(1, 64), *(2**power for power in range(6, 17))]
_MAX_ELEMENTS = 2**22
_MAX_LENGTH = 2**12 + 1  # Attention takes the square of it.
_TRIES = 4


@dataclass(frozen=True)
class _Shell:
    """As much of a tensor as a guard looks at."""

    shape: list[int]

    def size(self) -> list[int]:
        return self.shape


def allow_size_one(program: torch.export.ExportedProgram, inputs: Tensors, survey: Survey) -> None:
    """Drop the guards that refuse only sizes of 1.

    Most come from torch's own reasoning about strides. One that stood for a real branch shows
    as a wrong output on the probes of size 1.
    """
    labels = program.module_call_graph[0].signature.forward_arg_names
    axes = tuple(axis for group in survey.free for axis in group)

    def holds(guard: Any, size: int) -> bool:
        shells = dict(zip(labels or (), _shells(inputs, axes, size), strict=False))
        try:
            return bool(eval(guard, {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": shells}))
        except (ArithmeticError, AttributeError, KeyError):
            return False

    compiled = {text: compile(text, "<guard>", "eval") for text in program._guards_code}
    program._guards_code = [
        text
        for text, guard in compiled.items()
        if holds(guard, 1) or not all(holds(guard, size) for size in _SWEEP[1:])
    ]


def refused_sizes(graph: Any, inputs: Tensors, survey: Survey, axes: Axes) -> list[int]:
    """Some sizes of `axes` that `graph` refuses: those likeliest to suit the model."""

    def refuses(size: int) -> bool:
        try:
            graph._guards_fn.forward(*_shells(inputs, axes, size))
        except (AssertionError, ArithmeticError):
            return True
        return False

    def affordable(size: int) -> bool:
        elements = sum(math.prod(shell.shape) for shell in _shells(inputs, axes, size))
        small = elements <= _MAX_ELEMENTS and (size <= _MAX_LENGTH or len(survey.free) == 1)
        return small or size <= 2 * survey.size(axes)

    # Multiples of the known size suit a model that halves its input several times.
    multiples = filter(refuses, (survey.size(axes) * factor for factor in (2, 4, 8, 16)))
    edges = sorted(_edges(refuses), key=lambda size: abs(size - survey.size(axes)))
    return list(filter(affordable, dict.fromkeys([*edges[:_TRIES], *multiples])))


def _edges(refuses: Callable[[int], bool]) -> Iterator[int]:
    """The refused sizes that lie next to an accepted one."""
    for (low, low_refused), (high, high_refused) in pairwise((n, refuses(n)) for n in _SWEEP):
        if low_refused != high_refused:
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if refuses(middle) == low_refused else (low, middle)
            yield low if low_refused else high


def _shells(inputs: Tensors, axes: Axes, size: int) -> list[_Shell]:
    return [
        _Shell([size if (name, dim) in axes else n for dim, n in enumerate(tensor.shape)])
        for name, tensor in inputs.items()
    ]
