"""A call without the values of its tensors, as it is stored with the best weights."""

import json
import math
from typing import NotRequired, TypedDict

import torch

from trackstop.model.attributes import describe
from trackstop.packaging.call import Call, Template, dtype_name


class TensorOutline(TypedDict):
    """A tensor without its values. `range` is the least and the greatest, rounded outwards."""

    shape: list[int]
    dtype: str
    range: list[int]


class CallOutline(TypedDict):
    """The fields of a `Call`. `unsettled` names the arguments that have alternatives."""

    template: Template
    tensors: dict[str, TensorOutline]
    omitted: list[str]
    names: NotRequired[list[str]]
    unsettled: NotRequired[list[str]]


def outline_of(call: Call) -> CallOutline:
    """The call as plain data, with each tensor's shape, type and range but not its values."""
    return CallOutline(
        # An enum becomes its number or string.
        template=json.loads(json.dumps(call.stored_template())),
        tensors={name: _outline(tensor) for name, tensor in call.tensors.items()},
        omitted=list(call.omitted),
        names=list(call.names),
        unsettled=sorted({describe(each.place) for each in call.alternatives}),
    )


def from_outline(outline: CallOutline, *, random_integers: bool = True) -> Call:
    """A call that fits `outline`, with made-up values.

    Without `random_integers`, they take their greatest value, which suits lengths and masks.
    """
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, spec in outline["tensors"].items():
        dtype = getattr(torch, spec["dtype"])
        low, high = spec["range"]
        share = torch.rand(spec["shape"], generator=generator, dtype=torch.float64, device="cpu")
        if dtype.is_floating_point or dtype.is_complex:
            values = low + share * (high - low)
        elif random_integers:
            values = (low + share * (high - low + 1)).floor()
        else:
            values = torch.full_like(share, high)
        tensors[name] = values.to(dtype)
    names = tuple(outline.get("names", ()))
    return Call(outline["template"], tensors, tuple(outline["omitted"]), names)


def made_up(call: Call, *, random_integers: bool = True) -> Call:
    """`call` with made-up values."""
    return call.using(from_outline(outline_of(call), random_integers=random_integers).tensors)


def _outline(tensor: torch.Tensor) -> TensorOutline:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    dense = tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
    values = dense.real.float().nan_to_num(0, 0, 0)  # Some types have no `min` of their own.
    if values.numel() == 0:
        low, high = 0, 0
    else:  # Rounded, since the extremes are values of real rows.
        low, high = math.floor(values.min().item()), math.ceil(values.max().item())
    return TensorOutline(shape=list(tensor.shape), dtype=dtype_name(tensor), range=[low, high])
