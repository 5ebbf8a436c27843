"""Finding which sizes of its inputs a model lets vary, by trying them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from trackstop.packaging.call import Call
from trackstop.packaging.comparison import Probe, run_model
from trackstop.packaging.loader import Tensors

if TYPE_CHECKING:
    from trackstop.packaging.raw.path import RawPath

Axis = tuple[str, int]
"""An input's name, and one of its dimensions."""

AxisGroup = tuple[Axis, ...]
"""Axes that change together, such as the length of ids and of their mask."""

_FEW_ROWS = 3  # Small, yet not 0 or 1, which export treats as constants.
_SHORT_SEQUENCE = 11


@dataclass
class ProbedModel:
    """A model, with what it has been found to accept. This is what a format is given.

    Attributes:
        model: A CPU copy in eval mode, with the weights to package.
        call: A small call that it accepts, with no free size below 2.
        free_groups: The groups of axes whose size may vary. The first is usually the batch.
        probes: Inputs of various sizes with their outputs; the first is `call`.
        raw: The way from raw input to an answer, if the package is to serve that.
        copies: The modules of `model`, by the ids of those of the live model.
    """

    model: nn.Module
    call: Call
    free_groups: list[AxisGroup] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    raw: "RawPath | None" = None
    copies: dict[int, object] = field(default_factory=dict)

    def free_axes(self) -> set[Axis]:
        """Every axis whose size may vary."""
        return {axis for group in self.free_groups for axis in group}

    def size(self, group: AxisGroup) -> int:
        """The size of `group` in `call`."""
        return _size(self.call.tensors, group[0])

    def probe(self, group: AxisGroup, size: int) -> Probe | None:
        """Run the model with `group` at `size`; None if it does not accept that."""
        inputs = _resized(self.call.tensors, group, size)
        outputs = run_model(self.model, self.call.using(inputs))
        if isinstance(outputs, str):
            return None
        if self.free_groups and group != self.free_groups[0]:
            # `view(-1, 784)` takes a larger image too, and makes more rows of it.
            rows = (self.size(self.free_groups[0]),)
            for name, before in self.probes[0].outputs.items():
                if before.shape[:1] == rows and outputs.get(name, before).shape[:1] != rows:
                    return None
        return Probe(inputs, outputs)


def probe_sizes(model: nn.Module, whole: Call, outputs: Tensors) -> ProbedModel:
    """Try each axis of a few rows of `whole` at other sizes, alone and with those of its size.

    The whole call, with its `outputs`, is among the probes as well.
    """
    call, few_outputs = _cut_to_few_rows(model, whole) or (whole, outputs)
    probed = ProbedModel(model, call, probes=[Probe(call.tensors, few_outputs)])
    for axis in _all_axes(call.tensors):
        taken = probed.free_axes()
        if axis in taken:
            continue
        for group in _possible_groups(probed.call.tensors, axis, taken):
            if _add_if_free(probed, group):
                break
    if len(probed.free_groups) > 1:
        smallest = probed.call.tensors
        for group in probed.free_groups:
            smallest = _resized(smallest, group, 1)
        outcome = run_model(model, probed.call.using(smallest))
        if not isinstance(outcome, str):
            probed.probes.append(Probe(smallest, outcome))
    if call is not whole:
        probed.probes.append(Probe(whole.tensors, outputs))
    if any(isinstance(module, nn.TransformerEncoder) for module in model.modules()):
        probed.probes += _padded_probes(probed)
    return probed


def _cut_to_few_rows(model: nn.Module, call: Call) -> tuple[Call, Tensors] | None:
    axes = _all_axes(call.tensors)
    for group in _possible_groups(call.tensors, axes[0], taken=set()) if axes else []:
        small = call.using(_resized(call.tensors, group, _FEW_ROWS))
        outputs = run_model(model, small)
        if not isinstance(outputs, str):
            return small, outputs
    return None


def _padded_probes(probed: ProbedModel) -> list[Probe]:
    """Probes whose last row ends in padding, in case the validated batch had none.

    torch's encoder answers with zeros for padding, and its graph does not.
    """
    probes = []
    for padding in (0, 1):
        inputs = {name: tensor.clone() for name, tensor in probed.call.tensors.items()}
        for tensor in inputs.values():
            if tensor.ndim > 1:
                tensor[-1:, (tensor.shape[1] + 1) // 2 :] = padding
            elif tensor.ndim == 1 and not tensor.is_floating_point():
                tensor[-1:] = (tensor[-1:] + 1) // 2
        outputs = run_model(probed.model, probed.call.using(inputs))
        if not isinstance(outputs, str):
            probes.append(Probe(inputs, outputs))
    return probes


def _add_if_free(probed: ProbedModel, group: AxisGroup) -> bool:
    """Add `group`, and probes of it, if the model accepts it at a very different size.

    A size nearby proves nothing, since pooling rounds it away before a fixed layer.
    """
    size = probed.size(group)
    others = [size // 2, 2 * size] if size > 2 * _FEW_ROWS else [2 * size + 1, 2 * size]
    # Export unrolls a recurrent layer step by step, so a long sequence gives way to a short one.
    is_sequence = all(probed.call.tensors[name].ndim <= 3 for name, _ in group)
    is_long = is_sequence and size > 3 * _SHORT_SEQUENCE
    if is_long:
        others.insert(0, _SHORT_SEQUENCE)
    for other in others:
        if proof := probed.probe(group, other):
            break
    else:
        return False

    if size == 1 or (is_long and other == _SHORT_SEQUENCE):
        probed.call = probed.call.using(proof.inputs)
        probed.probes.insert(0, proof)
    else:
        probed.probes.append(proof)
    probed.free_groups.append(group)

    further = [1]
    if probed.size(group) > 2 * _FEW_ROWS:
        further.append(probed.size(group) + 1)
    for other in further:
        if other != size and (probe := probed.probe(group, other)):
            probed.probes.append(probe)
    return True


def _possible_groups(tensors: Tensors, axis: Axis, taken: set[Axis]) -> list[AxisGroup]:
    """The groups that `axis` may have to change with, likeliest first."""
    size = _size(tensors, axis)
    if size == 0:
        return []
    same_size = [axis] + [
        other
        for other in _all_axes(tensors)
        if _size(tensors, other) == size and other != axis and other not in taken
    ]
    same_dim = [(name, dim) for name, dim in same_size if dim == axis[1]]
    first_of_each_input: dict[str, int] = {}
    for name, dim in same_size:
        first_of_each_input.setdefault(name, dim)
    groups = [same_dim, list(first_of_each_input.items()), [axis], same_size]
    distinct = {frozenset(group): tuple(group) for group in groups}
    return list(distinct.values())


def _resized(tensors: Tensors, group: AxisGroup, size: int) -> Tensors:
    """`tensors` with the axes of `group` cut or repeated to `size`."""
    result = dict(tensors)
    old_size = _size(tensors, group[0])
    for name, dim in group:
        result[name] = result[name].index_select(dim, torch.arange(size) % old_size)
    resized_names = {name for name, _ in group}
    for name, tensor in tensors.items():
        if name not in resized_names and _could_be_lengths(tensor, old_size):
            result[name] = torch.where(tensor == old_size, size, tensor.clamp(max=size))
    return result


def _could_be_lengths(tensor: torch.Tensor, size: int) -> bool:
    """Whether these may be the lengths of sequences along an axis, which they must go on to fit."""
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.ndim != 1 or len(tensor) == 0:
        return False
    return bool(tensor.min() > 0 and tensor.max() <= size)


def _all_axes(tensors: Tensors) -> list[Axis]:
    return [(name, dim) for name, tensor in tensors.items() for dim in range(tensor.ndim)]


def _size(tensors: Tensors, axis: Axis) -> int:
    name, dim = axis
    return tensors[name].shape[dim]
