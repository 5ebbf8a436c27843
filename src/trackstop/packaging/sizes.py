"""Finding which sizes of its inputs a model lets vary, by trying them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from trackstop.packaging.call import Call
from trackstop.packaging.loader import Tensors
from trackstop.packaging.reference import Probe, outcome

Axis = tuple[str, int]
Axes = tuple[Axis, ...]  # Axes that change together, such as the length of ids and of their mask.
_ROWS = 3  # Small, yet not 0 or 1, which export treats as constants.
_STEPS = 11


@dataclass
class Survey:
    """What a model accepts.

    Attributes:
        model: The model.
        call: A small call that it accepts, with no free size below 2.
        free: The groups of axes whose size may vary.
        probes: Inputs of various sizes with their outputs; the first is `call`.
    """

    model: nn.Module
    call: Call
    free: list[Axes] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)

    def size(self, axes: Axes) -> int:
        """The size of `axes` in `call`."""
        return self.call.tensors[axes[0][0]].shape[axes[0][1]]

    def probe(self, axes: Axes, size: int) -> Probe | None:
        """Run the model with `axes` at `size`; None if it does not accept that."""
        inputs = resized(self.call.tensors, axes, size)
        outputs = outcome(self.model, self.call.using(inputs))
        if isinstance(outputs, str):
            return None
        if self.free and axes != self.free[0]:
            # `view(-1, 784)` takes a larger image too, and makes more rows of it.
            rows = (self.size(self.free[0]),)
            for name, before in self.probes[0].outputs.items():
                if before.shape[:1] == rows and outputs.get(name, before).shape[:1] != rows:
                    return None
        return Probe(inputs, outputs)


def shrunk(model: nn.Module, call: Call) -> tuple[Call, Tensors | str]:
    """`call` cut to a few rows if the model accepts that, and the outcome of the result."""
    first = next(((name, 0) for name, tensor in call.tensors.items() if tensor.ndim), None)
    for axes in _companions(call.tensors, first, set()) if first else ():
        small = call.using(resized(call.tensors, axes, _ROWS))
        if not isinstance(outputs := outcome(model, small), str):
            return small, outputs
    return call, outcome(model, call)


def survey(model: nn.Module, call: Call, outputs: Tensors) -> Survey:
    """Try each axis of `call` at other sizes, alone and with those of the same size."""
    found = Survey(model, call, probes=[Probe(call.tensors, outputs)])
    taken: set[Axis] = set()
    for axis in [(name, dim) for name, t in call.tensors.items() for dim in range(t.ndim)]:
        if axis not in taken:
            groups = _companions(found.call.tensors, axis, taken)
            taken.update(next((axes for axes in groups if _explore(found, axes)), ()))
    if len(found.free) > 1:
        least = found.call.tensors
        for axes in found.free:
            least = resized(least, axes, 1)
        if not isinstance(answer := outcome(model, found.call.using(least)), str):
            found.probes.append(Probe(least, answer))
    return found


def resized(tensors: Tensors, axes: Axes, size: int) -> Tensors:
    """`tensors` with `axes` cut or repeated to `size`."""
    result = dict(tensors)
    old = tensors[axes[0][0]].shape[axes[0][1]]
    for name, dim in axes:
        result[name] = result[name].index_select(dim, torch.arange(size) % old)
    moved = dict(axes)
    for name, tensor in tensors.items():
        whole = tensor.dtype in (torch.int32, torch.int64) and tensor.ndim == 1 and len(tensor)
        if whole and name not in moved and tensor.min() > 0 and tensor.max() <= old:
            # These may be the lengths of sequences along the axis, so they must still fit it.
            result[name] = torch.where(tensor == old, size, tensor.clamp(max=size))
    return result


def _explore(found: Survey, axes: Axes) -> bool:
    """Add `axes` to the survey if they are free.

    A size nearby proves nothing, since pooling rounds it away before a fixed layer.
    """
    size = found.size(axes)
    far = [size // 2, 2 * size] if size > 2 * _ROWS else [2 * size + 1, 2 * size]
    # Export unrolls a recurrent layer step by step, so a long sequence gives way to a short one.
    long = size > 3 * _STEPS and all(found.call.tensors[name].ndim <= 3 for name, _ in axes)
    for other in [_STEPS, *far] if long else far:
        if proof := found.probe(axes, other):
            break
    else:
        return False
    if size == 1 or (long and other == _STEPS):
        found.call = found.call.using(proof.inputs)
        found.probes.insert(0, proof)
    else:
        found.probes.append(proof)
    found.free.append(axes)
    now = found.size(axes)
    others = {1, now + 1} if now > 2 * _ROWS else {1}
    found.probes += filter(None, (found.probe(axes, each) for each in sorted(others - {size})))
    return True


def _companions(tensors: Tensors, axis: Axis, taken: set[Axis]) -> Iterator[Axes]:
    """The groups that `axis` may have to change with, likeliest first."""
    size = tensors[axis[0]].shape[axis[1]]
    alike = [axis] + [
        (name, dim)
        for name, tensor in tensors.items()
        for dim in range(tensor.ndim)
        if tensor.shape[dim] == size and (name, dim) not in (axis, *taken)
    ]
    in_step = tuple(other for other in alike if other[1] == axis[1])
    one_each = tuple(dict(reversed(alike)).items())[::-1]
    groups = {frozenset(g): g for g in (in_step, one_each, (axis,), tuple(alike))}
    yield from groups.values() if size else ()
