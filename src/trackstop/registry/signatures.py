"""Whether the clients of one model signature can use a model with another."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# What MLflow converts a column to without loss. A tensor's type has to match.
_WIDER = {"integer": ("long", "double"), "float": ("double",)}
_DESCRIPTIVE = ("name", "required", "default")


@dataclass(frozen=True)
class _Field:
    """A tensor, or a column or param, which has no shape."""

    type: str
    shape: tuple[int, ...] | None
    required: bool

    def fits(self, other: "_Field") -> bool:
        """Whether every value of this field is a value of `other`."""
        if self.shape is None or other.shape is None:
            types = (self.type, *_WIDER.get(self.type, ()))
            return self.shape == other.shape and other.type in types
        if self.type != other.type or len(self.shape) != len(other.shape):
            return False
        return all(
            theirs in (-1, mine) for mine, theirs in zip(self.shape, other.shape, strict=True)
        )

    def __str__(self) -> str:
        return self.type if self.shape is None else f"{self.type} {list(self.shape)}"


_Fields = dict[str | int, _Field]  # By name, or by position if they have none.


def breaking_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """What would break a client of `old`, if anything. Both are as an MLmodel file holds them.

    A model may take more than before, and return more named outputs.
    """
    return (
        _in_inputs(_fields(old, "inputs"), _fields(new, "inputs"))
        or _in_outputs(_fields(old, "outputs"), _fields(new, "outputs"))
        or _in_types("param", _fields(old, "params"), _fields(new, "params"))
    )


def _in_inputs(old: _Fields, new: _Fields) -> str | None:
    if not old or not new:
        return None
    if list(old) == [0] and len(new) == 1 and old[0].shape is not None:
        old = dict.fromkeys(new, old[0])  # MLflow gives a bare array to a lone named input.
    for key, field in new.items():
        if field.required and not (key in old and old[key].required):
            return f"it needs the {_label('input', key)}, which they do not send"
    if 0 in new and len(old) > len(new):
        return f"it takes {len(new)} unnamed inputs instead of {len(old)}"
    return _in_types("input", old, new)


def _in_types(kind: str, old: _Fields, new: _Fields) -> str | None:
    for key, field in old.items():
        if key in new and not field.fits(new[key]):
            return f"its {_label(kind, key)} is {new[key]} instead of {field}"
    return None


def _in_outputs(old: _Fields, new: _Fields) -> str | None:
    if not old or not new:
        return None
    for key, field in old.items():
        if key not in new:
            return f"it lacks the {_label('output', key)}"
        if not _is_same_output(field, new[key]):
            return f"its {_label('output', key)} is {new[key]} instead of {field}"
    if 0 in old and len(new) > len(old):
        return f"it returns {len(new)} unnamed outputs instead of {len(old)}"
    return None


def _is_same_output(old: _Field, new: _Field) -> bool:
    """A size that is free on either side follows the input's, so it is no change to a client."""
    if old.shape is None or new.shape is None or len(old.shape) != len(new.shape):
        return new.fits(old)
    sizes = zip(old.shape, new.shape, strict=True)
    return old.type == new.type and all(a == b or -1 in (a, b) for a, b in sizes)


def _fields(signature: Mapping[str, Any], part: str) -> _Fields:
    fields: _Fields = {}
    for position, spec in enumerate(json.loads(signature.get(part) or "[]")):
        if tensor := spec.get("tensor-spec"):
            kind, shape = tensor["dtype"], tuple(tensor["shape"])
        else:
            details = {k: v for k, v in spec.items() if k not in _DESCRIPTIVE and v is not None}
            kind = spec["type"] if len(details) == 1 else json.dumps(details, sort_keys=True)
            shape = None
        fields[spec.get("name") or position] = _Field(kind, shape, spec.get("required", True))
    return fields


def _label(kind: str, key: str | int) -> str:
    if isinstance(key, str):
        return f"{kind} {key!r}"
    return f"unnamed {kind} {key + 1}" if key else f"unnamed {kind}"
