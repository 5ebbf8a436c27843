"""Finding sizes that the model accepts and its exported graph refuses.

Export follows one side of each branch on a size, and records a guard that refuses the other.
Without this search, users would first meet such a guard as an error from their served model.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from torch.export import ExportedProgram

from trackstop.compat.torch import GuardTest, drop_guards, failed_guard_finder
from trackstop.packaging.call import Call
from trackstop.packaging.sizes import AxisGroup, ProbedModel

_SIZES_TO_SCAN = [*range(1, 64), *(2**power for power in range(6, 17))]
_EDGES_TO_TRY = 4
_MAX_ELEMENTS = 2**22
_MAX_LENGTH = 2**12 + 1  # Attention takes the square of it.

Shapes = Mapping[str, tuple[int, ...]]


def fixed_size(program: ExportedProgram, probed: ProbedModel, call: Call) -> str | None:
    """The condition by which export made a constant of a free size, if it did."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = dict(zip(call.tensors, program.graph_signature.user_inputs, strict=True))
    for name, dim in sorted(probed.free_axes()):
        size = nodes[inputs[name]].meta["val"].shape[dim]
        if str(size).isdigit():  # A size that is still free prints as a symbol.
            return f"{name}.size()[{dim}] == {size}"
    return None


def allow_size_one(program: ExportedProgram, probed: ProbedModel, call: Call) -> None:
    """Drop the guards that refuse only sizes of 1.

    One that stood for a real branch shows as a wrong output on the probes of size 1.
    """
    every_axis = tuple(probed.free_axes())

    def holds(guard: GuardTest, size: int) -> bool:
        try:
            return bool(guard(_stand_ins(call, _shapes(probed, every_axis, size))))
        except (ArithmeticError, AttributeError, KeyError):
            return False

    def refuses_only_one(guard: GuardTest) -> bool:
        return not holds(guard, 1) and all(holds(guard, size) for size in _SIZES_TO_SCAN[1:])

    drop_guards(program, refuses_only_one)


def needless_limit(program: ExportedProgram, probed: ProbedModel, call: Call) -> str | None:
    """A condition of the graph that refuses a size that the model accepts, if one is found."""
    find_failed_guard = failed_guard_finder(program)

    def failed_guard(shapes: Shapes) -> str | None:
        return find_failed_guard(_stand_ins(call, shapes))

    for probe in probed.probes:
        if guard := failed_guard({name: tuple(t.shape) for name, t in probe.inputs.items()}):
            return guard
    for group in probed.free_groups:
        for size in _refused_sizes(probed, group, failed_guard):
            if _is_affordable(probed, group, size) and probed.probe(group, size):
                return failed_guard(_shapes(probed, group, size))
    return None


@dataclass(frozen=True)
class _ShapeOnly:
    """As much of a tensor as a guard looks at."""

    shape: tuple[int, ...]

    def size(self) -> tuple[int, ...]:
        return self.shape


def _stand_ins(call: Call, shapes: Shapes) -> list[_ShapeOnly]:
    return [_ShapeOnly(shapes[name]) for name in call.tensors]


def _refused_sizes(
    probed: ProbedModel, group: AxisGroup, failed_guard: Callable[[Shapes], str | None]
) -> list[int]:
    """Some sizes of `group` that the graph refuses: those likeliest to suit the model."""

    def is_refused(size: int) -> bool:
        return failed_guard(_shapes(probed, group, size)) is not None

    known = probed.size(group)
    edges = sorted(_edges(is_refused), key=lambda size: abs(size - known))
    # Multiples of the known size suit a model that halves its input several times.
    multiples = [known * factor for factor in (2, 4, 8, 16) if is_refused(known * factor)]
    return list(dict.fromkeys([*edges[:_EDGES_TO_TRY], *multiples]))


def _edges(is_refused: Callable[[int], bool]) -> Iterator[int]:
    """The refused sizes that lie next to an accepted one."""
    refused = {size: is_refused(size) for size in _SIZES_TO_SCAN}
    for low, high in pairwise(_SIZES_TO_SCAN):
        low_is_refused = refused[low]
        if low_is_refused == refused[high]:
            continue
        while high - low > 1:
            middle = (low + high) // 2
            if is_refused(middle) == low_is_refused:
                low = middle
            else:
                high = middle
        yield low if low_is_refused else high


def _is_affordable(probed: ProbedModel, group: AxisGroup, size: int) -> bool:
    """Whether running the model with `group` at `size` takes little enough time and memory."""
    if size <= 2 * probed.size(group):
        return True
    if size > _MAX_LENGTH and len(probed.free_groups) > 1:
        return False
    return sum(map(math.prod, _shapes(probed, group, size).values())) <= _MAX_ELEMENTS


def _shapes(probed: ProbedModel, group: AxisGroup, size: int) -> Shapes:
    return {
        name: tuple(size if (name, dim) in group else n for dim, n in enumerate(tensor.shape))
        for name, tensor in probed.call.tensors.items()
    }
