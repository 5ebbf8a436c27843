"""Params as MLflow stores them: flat text, with secrets masked."""

import argparse
import dataclasses
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from trackstop.errors import require
from trackstop.store.changes import Changes, differing
from trackstop.store.masking import (
    MASK,
    is_distinctive,
    is_secret,
    mask_command,
    mask_known,
    mask_text,
)

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# How far the attributes of an object are searched for secrets. It may hold a whole data set.
_DEEPEST, _MOST_OBJECTS = 6, 10_000


def flatten(option: str, given: object) -> dict[str, str]:
    """Join the keys of nested mappings, dataclasses and namespaces with dots.

    >>> flatten("params", {"net": {"hidden": 256}, "hf_token": "abc", "max_tokens": 9})
    {'net.hidden': '256', 'hf_token': '***', 'max_tokens': '9'}
    """
    fields = {} if given is None else _fields(given)
    if fields is None and not (callable(given) or isinstance(given, Iterable)):
        fields = {name: item for name, item in _attributes(given).items() if name[0] != "_"} or None
    require(fields is not None, option, type(given), "a mapping, a dataclass or a namespace")
    secrets = secrets_in(fields)
    flat: dict[str, str] = {}
    for name, value in _leaves(fields or {}, ""):
        key = mask_text(name)
        while key in flat:  # {"a.b": 1} beside {"a": {"b": 2}}
            key += "_"
        text = _ADDRESS.sub("", str(_masked(name, value)))
        flat[key] = mask_text(mask_known(text, secrets))
    return flat


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> Changes:
    """Each key whose value differs, with the old and the new value, both masked."""
    return differing(flatten("params", old), flatten("params", new))


def _is_omegaconf(value: object) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and bool(omegaconf.OmegaConf.is_config(value))


def _omegaconf_items(config: Any) -> dict[Any, Any]:
    """A config's values by key or index. One that cannot be resolved stays as it was written."""
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config, resolve=False) or {}
    items = dict(written) if isinstance(written, dict) else dict(enumerate(written))
    for key in items:
        with suppress(omegaconf.errors.OmegaConfBaseException):
            items[key] = config[key]
    return items


def _attributes(value: object) -> dict[str, object]:
    """What any object holds, read without running its properties."""
    slots = [
        name
        for owner in type(value).__mro__
        if "__slots__" in vars(owner)
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return {name: getattr(value, name, None) for name in slots} | dict(
        getattr(value, "__dict__", {})
    )


def secrets_in(config: object) -> set[str]:
    """The named secrets in `config`, which an interpolation or a repr may repeat without a name."""
    secrets: set[str] = set()
    level: list[tuple[object, object]] = [("", config)]
    for _ in range(_DEEPEST):
        items = islice((item for _, each in level for item in _contents(each)), _MOST_OBJECTS)
        # A weak proxy whose object is gone raises at any touch.
        level = [item for item in items if type(item[1]) not in weakref.ProxyTypes]
        secrets |= {
            value for name, value in level if isinstance(value, str) and is_secret(str(name), value)
        }
    return set(filter(is_distinctive, secrets))


def _contents(value: object) -> Iterable[tuple[object, object]]:
    if _is_omegaconf(value):
        return _omegaconf_items(value).items()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, str | int | float | type | types.ModuleType):
        return ()
    return _attributes(value).items()


def _fields(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping) and _is_omegaconf(value):
        return _omegaconf_items(value)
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
    if is_secret(key, value):
        return MASK
    if inner := _fields(value):
        return {name: _masked(str(name), item) for name, item in inner.items()}
    if isinstance(value, set | frozenset):  # Their order changes from process to process.
        return sorted(value, key=repr)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        given = _omegaconf_items(value).values() if _is_omegaconf(value) else value
        items: list[Any] = [_masked(key, item) for item in given]
        if all(type(item) is str for item in items):
            items = mask_command(items)
        return tuple(items) if isinstance(value, tuple) else items
    if type(value) is str:  # In a list's repr, its line breaks and quotes would be escaped.
        return mask_text(value)
    return value
