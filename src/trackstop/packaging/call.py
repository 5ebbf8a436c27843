"""One call of a model: named tensors, and a template of the arguments around them.

A template is plain data, ``{kind: content}``, which `loader.fill` turns back into arguments:

- ``value``: None, a number or a string, as it is.
- ``tensor``, ``array``, ``numbers``: the name of an input, passed as a tensor, a NumPy array, or
  Python numbers.
- ``list``, ``tuple``: a list of templates.
- ``dict``, ``fields``: a list of ``[key, template]``, passed as a dict or a named tuple.
- ``object``: a function that builds any other argument around the inputs. It is never stored, and
  only a model with `preprocess` may have one.
"""

import dataclasses
import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from trackstop.packaging import loader
from trackstop.packaging.loader import Tensors
from trackstop.packaging.objects import CopiedObject
from trackstop.packaging.raw.serving import as_arguments

Template = dict[str, Any]
Place = tuple[Any, ...]
"""The name of an argument and, if it is a dict, perhaps one of its keys."""

_INPUT_KINDS = ("tensor", "array", "numbers")


class Alternative(NamedTuple):
    """Another value that a fixed argument had in validation. It may be `ABSENT`."""

    place: Place
    value: object


@dataclass(frozen=True)
class Call:
    """The arguments of a forward pass.

    Attributes:
        template: Describes ``(args, kwargs)``.
        tensors: The inputs that a user of the served model gives.
        omitted: Arguments that are neither tensors nor plain values, and were left out.
        names: Those of the positional arguments.
        alternatives: Other values that the fixed arguments had in the same validation.
        from_example: Whether the user gave it, perhaps on another device than the model's.
        gradients: Whether the model needs them enabled.
        redirected: Whether the model names an accelerator, in whose place the CPU is used.
    """

    template: Template
    tensors: Tensors
    omitted: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    from_example: bool = False
    gradients: bool = False
    redirected: bool = False

    def make(self, model: Callable[..., object], tensors: Tensors) -> Any:
        """Call `model` with `tensors` as the inputs, and return its plain outputs."""
        device = torch.device("cpu") if self.redirected else None
        return loader.plain(
            loader.invoke(model, self.template, tensors, gradients=self.gradients, device=device)
        )

    def has_objects(self) -> bool:
        """Whether any argument is an object, such as a batch of graphs."""
        return self.stored_template() != self.template

    def stored_template(self) -> Template:
        """The template as plain data, with None for each object."""
        return _without_objects(self.template)

    def using(self, tensors: Tensors) -> "Call":
        """The same call with other values."""
        return replace(self, tensors=tensors)

    def to(self, device: torch.device) -> "Call":
        """The same call on another device."""
        return self.using({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def without(self, name: str) -> "Call":
        """The call with one input left out, or None where its position must be kept."""
        tensors = {key: tensor for key, tensor in self.tensors.items() if key != name}
        return replace(self, template=_without(self.template, name), tensors=tensors)

    def adding(self, name: str, tensor: torch.Tensor, kind: str = "tensor") -> "Call":
        """The call with the argument `name` as one more input."""
        return self.with_argument((name,), {kind: name}).using({**self.tensors, name: tensor})

    def arguments(self) -> dict[str, Template]:
        """The template of each argument by name, the positional ones first."""
        positional = self._positional()
        names = [*self.names, *(f"input_{at}" for at in range(len(self.names), len(positional)))]
        return {**dict(zip(names, positional, strict=False)), **dict(self._keywords())}

    def positional_count(self) -> int:
        """How many of the arguments are positional."""
        return len(self._positional())

    def with_argument(self, place: Place, template: Template | None) -> "Call":
        """The call with another argument or entry of one. None leaves it out."""
        arguments, count = self.arguments(), self.positional_count()
        name, *keys = place
        if keys:
            entries = {**dict(arguments.get(name, {}).get("dict", [])), keys[0]: template}
            template = {"dict": [[key, item] for key, item in entries.items() if item]}
        pairs = list({**arguments, name: template}.items())
        positional = [item or {"value": None} for _, item in pairs[:count]]
        keywords = [[key, item] for key, item in pairs[count:] if item]
        return replace(self, template=_call_template(positional, keywords))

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

    def passes_only_tensors(self) -> bool:
        """Whether each argument is one tensor."""
        return all("tensor" in template for template in self.arguments().values())

    def takes_one_array(self) -> bool:
        """Whether the only input is a positional one, which needs no name."""
        kinds = [kind for template in self._positional() for kind in template]
        return len(self.tensors) == 1 and any(kind in _INPUT_KINDS for kind in kinds)

    def _positional(self) -> list[Template]:
        args, _ = self.template["tuple"]
        return list(args["tuple"])

    def _keywords(self) -> list[list[Any]]:
        _, kwargs = self.template["tuple"]
        return list(kwargs["dict"])


def capture(
    forward: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    *,
    keeps_objects: bool = False,
) -> Call:
    """Copy the arguments of a call of `forward`, naming tensors after parameters and keys.

    With `keeps_objects`, an argument that is no tensor or plain value is copied as what it is.
    """
    names = list(parameter_names(forward))
    names += [f"input_{index}" for index in range(len(names), len(args))]
    reader = _ArgumentReader([*args, *kwargs.values()], keeps_objects)
    positional = [
        reader.read(value, name) or {"value": None}
        for value, name in zip(args, names, strict=False)
    ]
    template = _call_template(positional, reader.entries(kwargs.items()))
    return Call(template, reader.tensors, tuple(reader.omitted), tuple(names[: len(args)]))


def from_example(forward: Callable[..., object], example: object) -> Call:
    """The call that `Register.example` stands for, with its arrays as tensors."""
    return replace(capture(forward, *as_arguments(example, spread=True)), from_example=True)


def parameter_names(forward: Callable[..., object]) -> tuple[str, ...]:
    """The names of the parameters that can be given by position."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    try:
        return tuple(
            p.name for p in inspect.signature(forward).parameters.values() if p.kind in kinds
        )
    except (RuntimeError, ValueError):  # A scripted module has no Python signature.
        return ()


def is_parameter_name(name: str) -> bool:
    """Whether a method can have a parameter of this name."""
    return name.isidentifier() and not keyword.iskeyword(name) and name != "self"


def dtype_name(tensor: torch.Tensor) -> str:
    """The name of the tensor's type in the `torch` namespace."""
    return str(tensor.dtype).removeprefix("torch.")


def _call_template(positional: list[Template], keywords: list[list[Any]]) -> Template:
    return {"tuple": [{"tuple": positional}, {"dict": keywords}]}


class _ArgumentReader:
    """Makes templates of a call's arguments, and collects copies of the tensors in them."""

    def __init__(self, values: list[object], keeps_objects: bool) -> None:
        self._keeps_objects = keeps_objects
        self.tensors: Tensors = {}
        self.omitted: list[str] = []
        self._batch_sizes = {size for v in values for size in getattr(v, "shape", ())[:2]}

    def entries(self, items: Iterable[tuple[object, object]]) -> list[list[Any]]:
        pairs = [(key, self.read(value, str(key))) for key, value in items]
        return [[key, item] for key, item in pairs if item and isinstance(key, str | int)]

    def read(self, value: object, name: str) -> Template | None:
        """The template of `value`, or None if it is left out."""
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return {"value": value}
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return self._input("tensor", name, value.detach().as_subclass(torch.Tensor))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return self._input("array", name, torch.from_numpy(value.copy()))
        if self._keeps_objects and not _is_plain_container(value):
            return self._object(value, name)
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

    def _object(self, value: object, name: str) -> Template:
        def add_input(tensor: torch.Tensor) -> str:
            added: str = self._input("tensor", f"{name}_{len(self.tensors)}", tensor)["tensor"]
            return added

        return {"object": CopiedObject(value, name, add_input)}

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
        if tensor.layout == torch.strided:
            self.tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        else:
            self.tensors[name] = tensor.clone()
        return {kind: name}


def _is_plain_container(value: Any) -> bool:
    if type(value) is dict:
        return all(isinstance(key, str | int) for key in value)
    return type(value) in (list, tuple) and not any(isinstance(item, str) for item in value)


def _without_objects(template: Template) -> Template:
    [(kind, content)] = template.items()
    if kind in ("list", "tuple"):
        return {kind: [_without_objects(item) for item in content]}
    if kind in ("dict", "fields"):
        return {kind: [[key, _without_objects(item)] for key, item in content]}
    return {"value": None} if kind == "object" else template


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
