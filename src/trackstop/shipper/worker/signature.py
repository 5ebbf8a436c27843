"""MLflow's signature and input example, from what a package's manifest says of its model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array, DataType, Object, Property

from trackstop.compat.mlflow import pass_requests_unchanged, save_input_example

Form = dict[str, Any]
"""Describes a value, as `packaging/raw/forms.py` does."""

_TYPES = {
    "text": DataType.string,
    "bytes": DataType.binary,
    "image": DataType.binary,
    "integer": DataType.long,
    "float": DataType.double,
    "boolean": DataType.boolean,
}
_NUMBERS = {"b": "boolean", "i": "integer", "u": "integer", "f": "float"}
_ONE_COLUMN = ("text", "bytes", "image")


def add_signature(model: Model, manifest: dict[str, Any]) -> None:
    """Say what `model` takes and returns."""
    raw = manifest.get("raw", {})
    form = raw.get("input")
    if form is None:
        inputs = _tensors(manifest["inputs"], named=manifest["named_inputs"])
    else:
        inputs = _enforced_inputs(form) or _described(form)
    if raw.get("output"):
        outputs = _described(raw["output"])
    else:
        outputs = _tensors(manifest["outputs"], named=manifest["outputs"][0]["name"] != "")
    specs = [ParamSpec(**param) for param in raw.get("params", [])]
    params: Any = ParamSchema(specs) if specs else None
    model.signature = ModelSignature(inputs, outputs, params)
    if form is not None and _enforced_inputs(form) is None:
        # MLflow would make a table of nested lists, and keep only its first column.
        pass_requests_unchanged(model.signature)


def add_example(model: Model, manifest: dict[str, Any], data: Path, target: Path) -> None:
    """Write the input example to `target`, if the package has one in `data`."""
    if (data / "example.npz").exists():
        with np.load(data / "example.npz") as file:
            arrays = {spec["name"]: file[f"arr_{i}"] for i, spec in enumerate(manifest["inputs"])}
            save_input_example(model, arrays if manifest["named_inputs"] else file["arr_0"], target)
    elif (data / "example.json").exists():
        example = json.loads((data / "example.json").read_text(encoding="utf-8"))
        form = manifest["raw"]["input"]
        if form["type"] == "table":
            example = pd.DataFrame(example)
        elif form["type"] == "array":
            example = np.array(example, form["dtype"])
        save_input_example(model, example, target)


def _tensors(specs: list[dict[str, Any]], *, named: bool) -> Schema:
    return Schema(
        [
            TensorSpec(np.dtype(spec["dtype"]), spec["shape"], spec["name"] if named else None)
            for spec in specs
        ]
    )


def _enforced_inputs(form: Form) -> Schema | None:
    """The schema of input that MLflow can parse and check as a table or an array."""
    item = form.get("item", form)
    if form["type"] == "array":
        return _described(form)
    if item["type"] in _ONE_COLUMN:
        return Schema([ColSpec(_TYPES[item["type"]])])
    if form["type"] == "table":
        return Schema([ColSpec(_taken(each), name) for name, each in form["columns"].items()])
    if form["type"] == "list" and item["type"] == "dict":
        fields = item["fields"].items()
        return Schema([ColSpec(_taken(f), name, not f.get("optional")) for name, f in fields])
    return None


def _taken(column: Form) -> Any:
    """MLflow refuses int64 for a double, float64 for a long, and a category for a string.

    So those columns are of any type here, and the model checks them itself.
    """
    return _TYPES[column["type"]] if column["type"] in _ONE_COLUMN else AnyType()


def _described(form: Form) -> Schema:
    """The schema of a batch, by MLflow's convention: it describes one row."""
    row = form.get("item", form)
    columns = form.get("columns") or row.get("fields")
    if form["type"] == "array":
        return Schema([_array(form, None)])
    if form["type"] == "dict" and columns:
        if all(each["type"] == "array" for each in columns.values()):
            return Schema([_array(each, name) for name, each in columns.items()])
        columns = {name: _row(each) for name, each in columns.items()}
    if columns:
        return Schema([ColSpec(_type(each), name) for name, each in columns.items()])
    return Schema([ColSpec(_type(row))])


def _row(column: Form) -> Form:
    if column["type"] == "array":
        return {**column, "shape": column["shape"][1:]}
    item: Form = column.get("item", column)
    return item


def _array(form: Form, name: str | None) -> TensorSpec:
    """One example cannot show which sizes vary. The width of a matrix of floats seldom does."""
    dtype, shape = np.dtype(form["dtype"]), [-1] * len(form["shape"])
    if len(shape) == 2 and dtype.kind == "f":
        shape[1] = form["shape"][1]
    return TensorSpec(dtype, shape, name)


def _type(form: Form) -> Any:
    kind = form["type"]
    if kind in ("numbers", "array"):
        nested: Any = _TYPES[_NUMBERS[np.dtype(form["dtype"]).kind]]
        for _ in form.get("shape", ()):
            nested = Array(nested)
        return nested
    if kind == "list":
        return Array(_type(form["item"]))
    if kind == "dict" and form["fields"]:
        fields = form["fields"].items()
        return Object([Property(name, _type(f), not f.get("optional")) for name, f in fields])
    return _TYPES.get(kind, AnyType())
