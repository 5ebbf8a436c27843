"""The plain arguments of a call, such as a task's name, and which of them differ."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from trackstop.model.attributes import ABSENT
from trackstop.packaging.call import Alternative, Call, Place, Template, parameter_names
from trackstop.store.masking import MASK, is_secret, mask_text

_PLAIN = (type(None), bool, int, float, str)
_MOST_VALUES = 6
_MOST_STORED_VALUES = 32
_LONGEST_STORED_TEXT = 64
_NOT_PLAIN = object()


class Arguments(NamedTuple):
    """A glance at one call.

    Attributes:
        settings: Each argument and each entry of a dict among them, with defaults filled in.
        objects: How many arguments cannot be served, such as the cache that `generate` passes.
        tensors: How many are tensors.
    """

    settings: dict[Place, Any]
    objects: int
    tensors: int

    def is_fuller_than(self, other: "Arguments") -> bool:
        """Whether this is the better call to serve."""
        return (-self.objects, self.tensors) > (-other.objects, other.tensors)


class ArgumentWatch:
    """Notes which plain arguments of `forward` differ between validation calls."""

    def __init__(self, forward: Callable[..., object]) -> None:
        self._names = parameter_names(forward)
        self._defaults = _defaults(forward)
        self._first_numbers: dict[Place, float] = {}
        self._varying_numbers: set[Place] = set()
        self.begin_pass()

    def glance(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        """Look at a call, without copying anything."""
        extra = {f"input_{at}": args[at] for at in range(len(self._names), len(args))}
        given = {**dict(zip(self._names, args, strict=False)), **extra, **kwargs}
        values: dict[Place, Any] = {(name,): value for name, value in given.items()}
        for name, value in given.items():
            if isinstance(value, Mapping):
                values |= {(name, key): item for key, item in value.items()}
        settings = {place: _plain(value) for place, value in values.items()}
        objects = sum(map(_is_object, given.values()))
        tensors = sum(isinstance(value, torch.Tensor) for value in values.values())
        return Arguments(self._defaults | settings, objects, tensors)

    def begin_pass(self) -> None:
        """Forget the calls so far."""
        self._values: dict[Place, list[Any]] = {}
        self._counts: Counter[Place] = Counter()
        self._calls = 0

    def add(self, arguments: Arguments) -> None:
        """Count a call of the pass."""
        self._calls += 1
        for place, value in arguments.settings.items():
            self._counts[place] += 1
            seen = self._values.setdefault(place, [])
            if value is not _NOT_PLAIN and len(seen) < _MOST_VALUES and value not in seen:
                seen.append(value)

    def end_pass(self, served: Arguments) -> tuple[Alternative, ...]:
        """The other values that the settings of the `served` call had in this pass.

        A number that differs, here or from an earlier pass, is not among them: it is an input.
        """
        alternatives = []
        for place, values in self._values.items():
            own = served.settings.get(place, ABSENT)
            if self._counts[place] < self._calls:
                values = [*values, ABSENT]
            if len(place) == 1 and values and all(type(each) in (int, float) for each in values):
                if values != [self._first_numbers.setdefault(place, values[0])]:
                    self._varying_numbers.add(place)
            elif own is not _NOT_PLAIN:
                alternatives += [Alternative(place, each) for each in values if each != own]
        return tuple(alternatives)

    def with_number_inputs(self, call: Call, served: Arguments) -> Call:
        """`call` with each number that has differed, such as the epoch, as an input."""
        for place in sorted(self._varying_numbers):
            if type(number := served.settings.get(place)) in (int, float):
                call = call.adding(place[0], torch.from_numpy(np.array(number)), "numbers")
        return call


def without_secrets(call: Call) -> Call:
    """`call` with a mask in place of each fixed argument that is a secret."""
    masked = []

    def mask(template: Template, name: str) -> Template:
        [(kind, content)] = template.items()
        if kind == "value" and isinstance(content, str):
            shown = MASK if is_secret(name, content) else mask_text(content)
            if shown != content:
                masked.append(f"{name} (a secret)")
            return {kind: shown}
        if kind in ("list", "tuple"):
            return {kind: [mask(item, name) for item in content]}
        if kind in ("dict", "fields"):
            return {kind: [[key, mask(item, str(key))] for key, item in content]}
        return template

    safe = call
    for name, template in call.arguments().items():
        safe = safe.with_argument((name,), mask(template, name))
    return dataclasses.replace(safe, omitted=(*call.omitted, *masked))


def holds_only_settings(call: Call) -> bool:
    """Whether the fixed arguments are too few and too short to be data."""
    values = _fixed_values(call.template)
    texts = [value for value in values if isinstance(value, str)]
    is_short = all(len(text) <= _LONGEST_STORED_TEXT for text in texts)
    return is_short and len(values) <= _MOST_STORED_VALUES


def describe_call(name: str, call: Call) -> str:
    """The call as a user would write it, as in ``Net(x, mask=mask, task='rank')``."""
    shown = []
    for at, (key, template) in enumerate(call.arguments().items()):
        text = _describe(template)
        is_named = at >= call.positional_count() or "value" in template
        shown.append(f"{key}={text}" if is_named else text)
    return f"{name}({', '.join(shown)})"[:1000]


def _describe(template: Template) -> str:
    [(kind, content)] = template.items()
    if kind == "value":
        return f"{content!r:.60}"
    if kind in ("list", "tuple"):
        items = ", ".join(map(_describe, content))
        return f"[{items}]" if kind == "list" else f"({items})"
    if kind in ("dict", "fields"):
        return "{" + ", ".join(f"{key!r}: {_describe(item)}" for key, item in content) + "}"
    return str(content)


def _fixed_values(template: Template) -> list[object]:
    [(kind, content)] = template.items()
    if kind in ("dict", "fields"):
        content = [item for _, item in content]
    elif kind not in ("list", "tuple"):
        return [content] if kind == "value" else []
    return [value for item in content for value in _fixed_values(item)]


def _defaults(forward: Callable[..., object]) -> dict[Place, Any]:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except (RuntimeError, ValueError):  # A scripted module has no Python signature.
        return {}
    return {(p.name,): _plain(p.default) for p in parameters if p.default is not p.empty}


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, _PLAIN) and value == value else _NOT_PLAIN


def _is_object(value: object) -> bool:
    servable = (*_PLAIN, torch.Tensor, np.ndarray, np.generic, Mapping, list, tuple)
    return not (isinstance(value, servable) or dataclasses.is_dataclass(value))
