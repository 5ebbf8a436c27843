"""Params as MLflow stores them: flat text, with secrets masked."""

import argparse
import dataclasses
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trackstop.errors import require
from trackstop.store.masking import MASK, is_secret, mask_text

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# Settings that only decide when training ends, so a resume may change them.
_LIMIT = re.compile(
    r"^stop\b|^register\b|patience$"
    r"|(^|\.)((n|num|max|total)_?)?(train_)?epochs?$|(^|\.)(max_steps|time_limit)$"
)


def flatten(option: str, given: object) -> dict[str, str]:
    """Join the keys of nested mappings, dataclasses and namespaces with dots.

    >>> flatten("params", {"net": {"hidden": 256}, "hf_token": "abc", "max_tokens": 9})
    {'net.hidden': '256', 'hf_token': '***', 'max_tokens': '9'}
    """
    fields = {} if given is None else _fields(given)
    require(fields is not None, option, type(given), "a mapping, a dataclass or a namespace")
    flat: dict[str, str] = {}
    for key, value in _leaves(fields or {}, ""):
        while key in flat:  # {"a.b": 1} beside {"a": {"b": 2}}
            key += "_"
        text = _ADDRESS.sub("", str(_masked(key, value)))
        flat[key] = mask_text(text)
    return flat


def differences(
    old: Mapping[str, str], new: Mapping[str, str]
) -> dict[str, tuple[str | None, str | None]]:
    """Each key whose value differs, with the old and the new value."""
    pairs = {key: (old.get(key), new.get(key)) for key in {**old, **new}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def is_limit(key: str) -> bool:
    """Whether a resume may change this param."""
    return bool(_LIMIT.search(key.lower()))


def _fields(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    for method in ("model_dump", "_asdict"):  # pydantic's models, and named tuples
        if callable(getattr(type(value), method, None)):
            return dict(getattr(value, method)())
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return {each.name: getattr(value, each.name) for each in attributes}
    return None


def _leaves(fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if inner := _fields(value):
            yield from _leaves(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _masked(key: str, value: object) -> object:
    if value is None or isinstance(value, bool):
        return value
    if is_secret(key, value):
        return MASK
    if inner := _fields(value):
        return {name: _masked(str(name), item) for name, item in inner.items()}
    if isinstance(value, set | frozenset):  # Their order changes from process to process.
        return sorted(value, key=repr)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        items = [_masked("", item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value
