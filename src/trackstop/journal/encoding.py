"""Typed records as JSON lines.

The standard library writes and parses the text, because msgspec's JSON has no NaN or infinity.
"""

import json
from contextlib import suppress
from numbers import Integral, Real

import msgspec

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def to_line(record: msgspec.Struct) -> bytes:
    """One line of JSON, with its newline."""
    return _ENCODER.encode(msgspec.to_builtins(record, enc_hook=_built_in)).encode() + b"\n"


def numbers_to_line(record: msgspec.Struct) -> bytes:
    """The same, several times as fast for a record of many finite numbers and no None."""
    with suppress(TypeError, UnicodeError):
        if b"null" not in (text := msgspec.json.encode(record)):
            return text + b"\n"
    return to_line(record)


def _built_in(value: object) -> int | float | str:
    """Users' numbers and strings may be NumPy's."""
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, str):
        return str(value)
    raise TypeError(f"{value!r:.80} cannot be written as JSON.")
