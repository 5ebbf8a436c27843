"""Turns a request into the kind of value that the example was, whichever way it was sent.

trackstop copies this file into a model that takes raw input, so it imports nothing of trackstop's.
A *form* describes a value: a dict with its ``type``, and the forms of its parts.
"""

import base64
import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch

Form = dict[str, Any]

SINGLE_ITEMS = ("text", "bytes", "image")


def read_request(data: Any, form: Form) -> Any:
    """The raw input in `data`, which MLflow has made of JSON, CSV or a Python value.

    Raises:
        ValueError: It is not like the example.
    """
    if form["type"] == "table":
        return _read_table(pd.DataFrame(data), form["columns"])
    if isinstance(data, pd.DataFrame):
        if form["type"] == "dict":
            data = data.to_dict("list")
        elif form.get("item", {}).get("type") == "dict":
            data = data.to_dict("records")
        elif form["type"] != "array":
            if data.shape[1] != 1:
                raise ValueError(f"The input must have one column, but has {data.shape[1]}.")
            data = data.iloc[:, 0]
    return _read(data, form, "The input")


def _read(value: Any, form: Form, name: str) -> Any:
    kind = form["type"]
    if isinstance(value, np.generic):
        value = value.item()
    if kind == "any" or (form.get("optional") and _is_missing(value)):
        return value
    if kind == "text" and isinstance(value, str):
        return value
    if kind in ("integer", "float", "boolean") and isinstance(value, int | float):
        return value
    if kind in ("bytes", "image") and isinstance(value, str | bytes):
        content = _decoded(value) if form["base64"] else value
        content = content.encode() if isinstance(content, str) else content
        return _open_image(content, form["mode"], name) if kind == "image" else content
    if kind == "array":
        array = _numbers(np.asarray(value), form["dtype"], name)
        return torch.from_numpy(array) if form["tensor"] else array
    if kind == "dict" and isinstance(value, Mapping):
        return _read_fields(value, form["fields"], name)
    if kind in ("list", "tuple") and isinstance(value, list | tuple | np.ndarray | pd.Series):
        return _read_items(list(value), form, name)
    raise ValueError(f"{name} must be {kind}, as in the example, but is {value!r:.60}.")


def _read_fields(value: Mapping[str, Any], fields: dict[str, Form], name: str) -> dict[str, Any]:
    if lacking := [key for key in fields if key not in value and not fields[key].get("optional")]:
        raise ValueError(f"{name} lacks {lacking}.")
    given = {key: form for key, form in fields.items() if key in value}
    return {key: _read(value[key], form, f"{name}[{key!r}]") for key, form in given.items()}


def _read_items(values: list[Any], form: Form, name: str) -> Any:
    forms = form["items"] if form["type"] == "tuple" else [form["item"]] * len(values)
    if len(forms) != len(values):
        raise ValueError(f"{name} must have {len(forms)} items, but has {len(values)}.")
    items = [_read(value, forms[at], f"{name}[{at}]") for at, value in enumerate(values)]
    if form.get("container") == "series":
        return pd.Series(items)
    if form.get("container") == "array":
        return np.array(items, dtype=object)
    return tuple(items) if form["type"] == "tuple" else items


def _is_missing(value: object) -> bool:
    return value is None or value is pd.NA or (isinstance(value, float) and np.isnan(value))


def _decoded(value: str | bytes) -> str | bytes:
    """MLflow decodes base64 for some kinds of request, and not for others."""
    text = value.encode() if isinstance(value, str) else value
    with suppress(ValueError):
        return base64.b64decode(b"".join(text.split()), validate=True)
    return value


def _open_image(content: bytes, mode: str, name: str) -> Any:
    from PIL import Image

    try:
        return Image.open(io.BytesIO(content)).convert(mode)
    except OSError:
        raise ValueError(f"{name} must be the content of an image file, or its base64.") from None


def _numbers(values: Any, dtype: str, name: str) -> Any:
    """A copy of `values` in the example's type, unless that would change whole numbers."""
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold only numbers.")
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    return cast if cast.dtype.kind == "f" or np.array_equal(cast, values) else values.copy()


def _read_table(table: pd.DataFrame, columns: dict[str, Form]) -> pd.DataFrame:
    """The example's columns, in its order and with its types."""
    if lacking := [name for name in columns if name not in table]:
        raise ValueError(f"The input lacks the columns {lacking}.")
    table = table[list(columns)]
    are_scalars = all(form["type"] in ("text", "category") for form in columns.values())
    if are_scalars and len(table) == 1 and isinstance(table.iloc[0, 0], list):
        table = table.explode(list(columns))  # MLflow makes one row of a dict of lists of strings.
    table = table.reset_index(drop=True)
    return pd.DataFrame({name: _read_column(table[name], form) for name, form in columns.items()})


def _read_column(values: "pd.Series[Any]", form: Form) -> Any:
    kind, name = form["type"], f"The column {values.name!r}"
    if kind == "category":
        return _read_categories(values, form)
    if kind == "datetime":
        times = pd.to_datetime(values, utc=form["zone"] is not None, format="mixed")
        return (times.dt.tz_convert(form["zone"]) if form["zone"] else times).dt.as_unit(
            form["unit"]
        )
    if kind == "text":
        # JSON's null arrives as None or as NaN, and an imputer knows only the one of training.
        missing = None if form.get("missing") == "None" else np.nan
        texts = [missing if _is_missing(value) else value for value in values]
        return pd.Series(texts, dtype=form["dtype"])
    if kind != "numbers":
        cell = form | {"optional": True}
        return pd.Series([_read(value, cell, name) for value in values], dtype=object)
    try:
        numbers = pd.to_numeric(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers. {error}") from None
    array = numbers.to_numpy(float, na_value=np.nan) if numbers.hasnans else numbers.to_numpy()
    return _numbers(array, form["dtype"], name)


def _read_categories(values: "pd.Series[Any]", form: Form) -> Any:
    """New categories come last, so that the known ones keep their codes."""
    known = form["categories"]
    spellings = {str(category): category for category in known}
    for category in known:  # CSV reads the postcode "01234" as a number.
        with suppress(ValueError):
            spellings.setdefault(float(category), category)  # type: ignore[call-overload]
    items = [spellings.get(value, value) for value in values]
    new = dict.fromkeys(item for item in items if not _is_missing(item) and item not in known)
    return pd.Categorical(items, [*known, *new], ordered=form["ordered"])
