"""One call of a model: named tensors, and a template of the arguments around them.

A template is plain data, ``{kind: content}``, which `loader.fill` turns back into arguments.
"""

import dataclasses
import inspect
import keyword
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from trackstop.packaging.loader import Tensors

Template = dict[str, Any]
_INPUTS = ("tensor", "array", "numbers")


@dataclass(frozen=True)
class Varying:
    """A number that changes from call to call, and so is an input rather than a setting."""

    number: float


@dataclass(frozen=True)
class Call:
    """The arguments of a forward pass.

    Attributes:
        template: Describes ``(args, kwargs)``.
        tensors: The inputs that a user of the served model gives, on the CPU.
        omitted: Arguments that are neither tensors nor plain values, and were left out.
    """

    template: Template
    tensors: Tensors
    omitted: tuple[str, ...] = ()

    def using(self, tensors: Tensors) -> "Call":
        """The same call with other values."""
        return dataclasses.replace(self, tensors=tensors)

    def without(self, name: str) -> "Call":
        """The call with one input left out, or None where its position must be kept."""
        tensors = {key: tensor for key, tensor in self.tensors.items() if key != name}
        return Call(_without(self.template, name), tensors, self.omitted)

    def adding(self, name: str, tensor: torch.Tensor) -> "Call":
        """The call with one more keyword input."""
        args, kwargs = self.template["tuple"]
        template = {"tuple": [args, {"dict": [*kwargs["dict"], [name, {"tensor": name}]]}]}
        return Call(template, {**self.tensors, name: tensor}, self.omitted)

    def flat(self) -> "Call":
        """A call that passes only the tensors: by keyword those that were, the rest in order."""
        entries = self.template["tuple"][1]["dict"]
        keywords = [
            [k, item] for k, item in entries if item == {"tensor": k} and is_parameter_name(k)
        ]
        args = [{"tensor": name} for name in self.tensors if name not in dict(keywords)]
        order = [item["tensor"] for item in (*args, *dict(keywords).values())]
        template = {"tuple": [{"tuple": args}, {"dict": keywords}]}
        return Call(template, {name: self.tensors[name] for name in order})

    def takes_one_array(self) -> bool:
        """Whether the only input is a positional one, which needs no name."""
        args = self.template["tuple"][0]["tuple"]
        return len(self.tensors) == 1 and any(next(iter(arg)) in _INPUTS for arg in args)

    def outline(self) -> dict[str, Any]:
        """The call as plain data, with each tensor's shape, type and range but not its values."""
        tensors = {name: _outline(tensor) for name, tensor in self.tensors.items()}
        return {"template": self.template, "tensors": tensors, "omitted": list(self.omitted)}


def capture(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    """Copy the arguments of a call of `forward`, naming tensors after parameters and keys."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    try:
        names = [p.name for p in inspect.signature(forward).parameters.values() if p.kind in kinds]
    except (RuntimeError, ValueError):  # A scripted module has no Python signature.
        names = []
    names += [f"input_{index}" for index in range(len(names), len(args))]
    reader = _Reader([*args, *kwargs.values()])
    positional = [reader.read(*pair) or {"value": None} for pair in zip(args, names, strict=False)]
    template = {"tuple": [{"tuple": positional}, {"dict": reader.entries(kwargs.items())}]}
    return Call(template, reader.tensors, tuple(reader.omitted))


def invent(outline: dict[str, Any], *, varied: bool = True) -> Call:
    """A call that fits `outline`, with made-up values.

    Without `varied`, whole numbers take their greatest value, which suits lengths and masks.
    """
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, spec in outline["tensors"].items():
        dtype, (low, high) = getattr(torch, spec["dtype"]), spec["range"]
        share = torch.rand(spec["shape"], generator=generator, dtype=torch.float64, device="cpu")
        if dtype.is_floating_point or dtype.is_complex:
            values = low + share * (high - low)
        else:
            values = (low + share * (high - low + 1)).floor() if varied else share.fill_(high)
        tensors[name] = values.to(dtype)
    return Call(outline["template"], tensors, tuple(outline["omitted"]))


def is_parameter_name(name: str) -> bool:
    """Whether a method can have a parameter of this name."""
    return name.isidentifier() and not keyword.iskeyword(name) and name != "self"


def dtype_name(tensor: torch.Tensor) -> str:
    """The name of the tensor's type in the `torch` namespace."""
    return str(tensor.dtype).removeprefix("torch.")


class _Reader:
    def __init__(self, values: list[Any]) -> None:
        self.tensors: Tensors = {}
        self.omitted: list[str] = []
        self._batch_sizes = {size for v in values for size in getattr(v, "shape", ())[:2]}

    def entries(self, items: Iterable[tuple[Any, Any]]) -> list[list[Any]]:
        pairs = ([key, self.read(value, str(key))] for key, value in items)
        return [pair for pair in pairs if pair[1] and isinstance(pair[0], str | int)]

    def read(self, value: Any, name: str) -> Template | None:
        if isinstance(value, Varying):
            return self._input("numbers", name, torch.from_numpy(np.array(value.number)))
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return {"value": value}
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return self._input("tensor", name, value.detach().as_subclass(torch.Tensor))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return self._input("array", name, torch.from_numpy(value.copy()))
        if isinstance(value, Mapping):
            return {"dict": self.entries(value.items())}
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {"fields": self.entries(value._asdict().items())}
        if dataclasses.is_dataclass(value):
            fields = ((f.name, getattr(value, f.name)) for f in dataclasses.fields(value))
            return {"fields": self.entries(fields)}
        # Texts in a list are the batch's own, such as file names, and no setting to keep.
        if isinstance(value, list | tuple) and not any(isinstance(v, str) for v in value):
            return self._sequence(value, name)
        self.omitted.append(f"{name} ({type(value).__name__})")
        return None

    def _sequence(self, items: list[Any] | tuple[Any, ...], name: str) -> Template:
        numbers = bool(items) and all(isinstance(item, Real) for item in items)
        sizes = isinstance(items, tuple) and len(items) <= 3  # As in ``size=(32, 32)``.
        if numbers and not sizes and len(items) in self._batch_sizes:
            return self._input("numbers", name, torch.tensor(items))  # One a row, as lengths are.
        read = [self.read(item, f"{name}_{i}") or {"value": None} for i, item in enumerate(items)]
        return {"list" if isinstance(items, list) else "tuple": read}

    def _input(self, kind: str, name: str, tensor: torch.Tensor) -> Template:
        while name in self.tensors:
            name += "_"
        self.tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {kind: name}


def _without(template: Template, name: str) -> Template:
    [(kind, content)] = template.items()
    if kind in _INPUTS and content == name:
        return {"value": None}
    if kind in ("list", "tuple"):
        return {kind: [_without(item, name) for item in content]}
    if kind in ("dict", "fields"):
        gone = [{each: name} for each in _INPUTS] if kind == "dict" else []
        kept = [pair for pair in content if pair[1] not in gone]
        return {kind: [[key, _without(item, name)] for key, item in kept]}
    return template


def _outline(tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.real.nan_to_num(0, 0, 0)
    low, high = (values.min().item(), values.max().item()) if values.numel() else (0, 0)
    if values.is_floating_point():  # Coarse, since the extremes are values of real rows.
        low, high = math.floor(low), math.ceil(high)
    return {"shape": list(tensor.shape), "dtype": dtype_name(tensor), "range": [low, high]}
