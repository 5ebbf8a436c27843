"""Params as MLflow stores them: flat text, with secrets masked."""

import argparse
import dataclasses
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

from trackstop.errors import require
from trackstop.uris import redact

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|apikey)s?|pwd|secrets?|credentials?|authorization|bearer"
)
_SECRET_ENDING = re.compile(
    r"(?:^| )(?:(?:api|access|secret|private|auth|license|account|service|encryption|subscription"
    r"|ssh|wandb|openai|anthropic|hf|aws|comet|neptune) ?keys?|auth|cookie|connection string"
    r"|webhook(?: url)?|(?:db|user) pass|(?:api|auth|access|hf) ?tokens?)$"
)
# Tokens of a vocabulary, and counts of them.
_TEXT_TOKEN = re.compile(
    r"(?:^| )(?:pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop|special|blank|image|class"
    r"|per|max|min|first|last|next|prefix|suffix|placeholder|eot|sos|oov) token$"
)
_SECRET_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|AKIA[A-Z0-9]{16}"
    r"|xox[abps]-[\w-]{10,}|dapi[0-9a-f]{32})"
)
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
        flat[key] = _SECRET_VALUE.sub(MASK, redact(text))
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
    return None


def _leaves(fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if inner := _fields(value):
            yield from _leaves(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _masked(key: str, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if _is_secret(key, value):
        return MASK
    if inner := _fields(value):
        return {name: _masked(str(name), item) for name, item in inner.items()}
    if isinstance(value, set | frozenset):  # Their order changes from process to process.
        return sorted(value, key=repr)
    if type(value) in (list, tuple):
        return type(value)(_masked("", item) for item in value)
    return value


def _is_secret(key: str, value: Any) -> bool:
    words = [word.lower() for word in _WORDS.findall(key)]
    phrase = " ".join(words)
    if any(map(_SECRET_WORD.fullmatch, words)) or _SECRET_ENDING.search(phrase):
        return True
    is_token = words[-1:] == ["token"] and not isinstance(value, int | float)
    return is_token and not _TEXT_TOKEN.search(phrase)
