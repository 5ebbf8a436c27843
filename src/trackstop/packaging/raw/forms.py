"""Describing raw input and answers without their values, and writing them as a client would."""

import base64
import io
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from trackstop.packaging import loader
from trackstop.packaging.raw.reading import Form

_SCALARS = {bool: "boolean", int: "integer", float: "float", str: "text"}


def describe(value: Any) -> Form:
    """The form of `value`.

    Raises:
        TypeError: It holds something that cannot be sent as JSON. The message names that.

    >>> describe([["a", "b"], []])
    {'type': 'list', 'item': {'type': 'list', 'item': {'type': 'text'}}}
    """
    if isinstance(value, pd.DataFrame):
        return {"type": "table", "columns": {name: _column(value[name]) for name in value}}
    return _describe_all([value])


def as_request(value: Any) -> Any:
    """`value` as a client would send it: plain data and arrays, with a table as its records."""
    if isinstance(value, pd.DataFrame):
        return as_request(value.to_dict("records"))
    if isinstance(value, torch.Tensor):
        return loader.to_numpy(value)
    if is_image(value):
        value.save(file := io.BytesIO(), "TIFF" if value.mode in ("CMYK", "F", "I") else "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):
        return value.decode() if _is_base64(value) else base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {key: as_request(item) for key, item in value.items()}
    if _kind(value) in ("list", "tuple"):
        return [as_request(item) for item in value]
    if value is pd.NA or value is pd.NaT:
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


def row_count(value: Any) -> int | None:
    """How many rows a batch of raw input has; None if it is not made of rows."""
    is_array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0
    return len(value) if is_array or isinstance(value, pd.DataFrame | pd.Series | list) else None


def first_rows(value: Any, count: int) -> Any:
    """The start of a batch; anything else as it is."""
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.iloc[:count]
    return value if row_count(value) is None else value[:count]


def row(value: Any, index: int) -> Any:
    """One row of a batch, as a batch that has come alone."""
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.iloc[[index]].reset_index(drop=True)
    return value[index : index + 1]


def is_image(value: object) -> bool:
    """Whether it is one of PIL's."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def _is_base64(content: bytes) -> bool:
    return re.fullmatch(rb"[\w+/=\s]*", content) is not None


def _kind(value: object) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    for cls, kind in _SCALARS.items():
        if isinstance(value, cls):
            return kind
    if isinstance(value, torch.Tensor):
        return "array"
    if isinstance(value, np.ndarray):
        return "array" if value.dtype.kind in "biuf" else "list"
    if isinstance(value, list | pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return "list"
    if isinstance(value, Mapping):
        return "dict"
    if isinstance(value, bytes | tuple):
        return "bytes" if isinstance(value, bytes) else "tuple"
    return "image" if is_image(value) else "other"


def _describe_all(values: Sequence[Any]) -> Form:
    """The form that all of `values` have."""
    present = [value for value in values if value is not None and value is not pd.NA]
    kinds = {_kind(value) for value in present}
    if others := [value for value in present if _kind(value) == "other"]:
        if hasattr(others[0], "isoformat"):  # A date, which travels as text.
            return {"type": "any"}
        raise TypeError(f"a {type(others[0]).__name__}")
    if kinds == {"integer", "float"}:
        kinds = {"float"}
    if len(kinds) != 1:
        return {"type": "any"}
    [kind] = kinds
    optional = {"optional": True} if len(present) < len(values) else {}
    return {"type": kind, **_details(kind, present), **optional}


def _details(kind: str, values: list[Any]) -> Form:
    first = values[0]
    if kind == "bytes":
        return {"base64": not all(map(_is_base64, values))}
    if kind == "image":
        modes = {image.mode for image in values}
        return {"base64": True, "mode": first.mode if len(modes) == 1 else "RGB"}
    if kind == "array":
        array = as_request(first)
        is_tensor = isinstance(first, torch.Tensor)
        return {"dtype": array.dtype.name, "shape": list(array.shape), "tensor": is_tensor}
    if kind == "dict":
        keys = dict.fromkeys(key for value in values for key in value)
        if not all(isinstance(key, str) for key in keys):
            raise TypeError("a dict whose keys are not strings")
        return {"fields": {key: _describe_all([v.get(key) for v in values]) for key in keys}}
    if kind == "tuple":
        if any(len(value) != len(first) for value in values):
            return {"type": "list", **_details("list", values)}
        return {"items": [_describe_all(items) for items in zip(*values, strict=True)]}
    if kind == "list":
        form: Form = {"item": _describe_all([item for value in values for item in value])}
        if isinstance(first, pd.Series | np.ndarray):
            form["container"] = "series" if isinstance(first, pd.Series) else "array"
        return form
    return {}


def _column(values: "pd.Series[Any]") -> Form:
    dtype: Any = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = as_request(list(dtype.categories))
        describe(categories)
        return {"type": "category", "categories": categories, "ordered": bool(dtype.ordered)}
    if pd.api.types.is_datetime64_any_dtype(dtype):
        zone = values.dt.tz
        return {"type": "datetime", "zone": zone and str(zone), "unit": values.dt.unit}
    if pd.api.types.is_numeric_dtype(dtype):
        return {"type": "numbers", "dtype": np.dtype(getattr(dtype, "numpy_dtype", dtype)).name}
    form = _describe_all(values.dropna().tolist())
    if form["type"] == "text" or isinstance(dtype, pd.StringDtype):
        missing = "None" if any(value is None for value in values) else "NaN"
        return {"type": "text", "dtype": str(dtype), "missing": missing}
    return form
