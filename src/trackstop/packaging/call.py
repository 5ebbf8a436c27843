"""One call of a model: named tensors, and a template of the arguments around them.

A template is plain data, ``{kind: content}``, which `loader.fill` turns back into arguments:

- ``value``: None, a number or a string, as it is.
- ``tensor``, ``array``, ``numbers``: the name of an input, passed as a tensor, a NumPy array, or
  Python numbers.
- ``list``, ``tuple``: a list of templates.
- ``dict``, ``fields``: a list of ``[key, template]``, passed as a dict or a named tuple.
"""

import dataclasses
import inspect
import keyword
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict

import numpy as np
import torch

from trackstop.packaging.loader import Tensors
from trackstop.packaging.options import Example

Template = dict[str, Any]
_INPUT_KINDS = ("tensor", "array", "numbers")


class TensorOutline(TypedDict):
    """A tensor without its values. `range` is the least and the greatest, rounded outwards."""

    shape: list[int]
    dtype: str
    range: list[int]


class CallOutline(TypedDict):
    """A `Call` without the values of its tensors, as a resume state stores it."""

    template: Template
    tensors: dict[str, TensorOutline]
    omitted: list[str]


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
        template = _call_template(self._positional(), [*self._keywords(), [name, {"tensor": name}]])
        return Call(template, {**self.tensors, name: tensor}, self.omitted)

    def tensors_only(self) -> "Call":
        """A call that passes only the tensors: by keyword those that were, the rest in order."""
        by_keyword = [
            key
            for key, item in self._keywords()
            if item == {"tensor": key} and is_parameter_name(key)
        ]
        by_position = [name for name in self.tensors if name not in by_keyword]
        template = _call_template(
            [{"tensor": name} for name in by_position],
            [[name, {"tensor": name}] for name in by_keyword],
        )
        return Call(template, {name: self.tensors[name] for name in [*by_position, *by_keyword]})

    def takes_one_array(self) -> bool:
        """Whether the only input is a positional one, which needs no name."""
        kinds = [kind for template in self._positional() for kind in template]
        return len(self.tensors) == 1 and any(kind in _INPUT_KINDS for kind in kinds)

    def outline(self) -> CallOutline:
        """The call as plain data, with each tensor's shape, type and range but not its values."""
        tensors = {name: _outline(tensor) for name, tensor in self.tensors.items()}
        return CallOutline(template=self.template, tensors=tensors, omitted=list(self.omitted))

    def _positional(self) -> list[Template]:
        args, _ = self.template["tuple"]
        return list(args["tuple"])

    def _keywords(self) -> list[list[Any]]:
        _, kwargs = self.template["tuple"]
        return list(kwargs["dict"])


def capture(
    forward: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Call:
    """Copy the arguments of a call of `forward`, naming tensors after parameters and keys."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    try:
        names = [p.name for p in inspect.signature(forward).parameters.values() if p.kind in kinds]
    except (RuntimeError, ValueError):  # A scripted module has no Python signature.
        names = []
    names += [f"input_{index}" for index in range(len(names), len(args))]
    reader = _ArgumentReader([*args, *kwargs.values()])
    positional = [
        reader.read(value, name) or {"value": None}
        for value, name in zip(args, names, strict=False)
    ]
    template = _call_template(positional, reader.entries(kwargs.items()))
    return Call(template, reader.tensors, tuple(reader.omitted))


def from_example(forward: Callable[..., object], example: Example) -> Call:
    """The call that `Register.example` stands for, with its arrays as tensors."""
    if isinstance(example, Mapping):
        return capture(forward, (), {name: _as_tensor(value) for name, value in example.items()})
    args = example if isinstance(example, tuple) else (example,)
    return capture(forward, tuple(_as_tensor(value) for value in args), {})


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
    return Call(outline["template"], tensors, tuple(outline["omitted"]))


def is_parameter_name(name: str) -> bool:
    """Whether a method can have a parameter of this name."""
    return name.isidentifier() and not keyword.iskeyword(name) and name != "self"


def dtype_name(tensor: torch.Tensor) -> str:
    """The name of the tensor's type in the `torch` namespace."""
    return str(tensor.dtype).removeprefix("torch.")


def _call_template(positional: list[Template], keywords: list[list[Any]]) -> Template:
    return {"tuple": [{"tuple": positional}, {"dict": keywords}]}


def _as_tensor(value: object) -> object:
    if hasattr(value, "__array__") and not isinstance(value, torch.Tensor):
        return torch.from_numpy(value.__array__().copy())
    return value


class _ArgumentReader:
    """Makes templates of a call's arguments, and collects copies of the tensors in them."""

    def __init__(self, values: list[object]) -> None:
        self.tensors: Tensors = {}
        self.omitted: list[str] = []
        self._batch_sizes = {size for v in values for size in getattr(v, "shape", ())[:2]}

    def entries(self, items: Iterable[tuple[object, object]]) -> list[list[Any]]:
        pairs = [(key, self.read(value, str(key))) for key, value in items]
        return [[key, item] for key, item in pairs if item and isinstance(key, str | int)]

    def read(self, value: object, name: str) -> Template | None:
        """The template of `value`, or None if it is left out."""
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
        are_numbers = bool(items) and all(isinstance(item, Real) for item in items)
        are_sizes = isinstance(items, tuple) and len(items) <= 3  # As in ``size=(32, 32)``.
        if are_numbers and not are_sizes and len(items) in self._batch_sizes:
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
    if kind in _INPUT_KINDS and content == name:
        return {"value": None}
    if kind in ("list", "tuple"):
        return {kind: [_without(item, name) for item in content]}
    if kind in ("dict", "fields"):
        gone = [{each: name} for each in _INPUT_KINDS] if kind == "dict" else []
        kept = [pair for pair in content if pair[1] not in gone]
        return {kind: [[key, _without(item, name)] for key, item in kept]}
    return template


def _outline(tensor: torch.Tensor) -> TensorOutline:
    values = tensor.real.nan_to_num(0, 0, 0)
    if values.numel() == 0:
        low, high = 0, 0
    else:  # Rounded, since the extremes are values of real rows.
        low, high = math.floor(values.min().item()), math.ceil(values.max().item())
    return TensorOutline(shape=list(tensor.shape), dtype=dtype_name(tensor), range=[low, high])
