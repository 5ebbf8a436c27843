"""Loads this model for `mlflow.pyfunc`.

trackstop copies this file into each model that it packages, so it imports nothing of trackstop's.
"""

import dataclasses
import json
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]


def fill(template: dict[str, Any], tensors: Tensors) -> Any:
    """Build the arguments that `template` describes around the named `tensors`."""
    [(kind, content)] = template.items()
    if kind == "value":
        return content
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return tensors[content].numpy()
    if kind == "numbers":
        return tensors[content].tolist()
    if kind in ("list", "tuple"):
        items = [fill(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    entries = {key: fill(item, tensors) for key, item in content}
    return entries if kind == "dict" else namedtuple("Inputs", entries)(**entries)


def call(model: Callable[..., object], template: dict[str, Any], tensors: Tensors) -> Any:
    """Call `model` and return its outputs as plain tensors, tuples and dicts."""
    args, kwargs = fill(template, tensors)
    return _plain(model(*args, **kwargs))


def _plain(value: Any) -> Any:
    """`value` without what cannot be served, such as a cache; None if nothing is left."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray | np.number | int | float):
        return torch.as_tensor(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        entries = {str(key): _plain(item) for key, item in value.items()}
        return {key: item for key, item in entries.items() if item is not None} or None
    if isinstance(value, list) and value and all(isinstance(v, int | float) for v in value):
        return torch.tensor(value)
    if isinstance(value, list | tuple):
        return tuple(item for item in map(_plain, value) if item is not None) or None
    return None


def named(outputs: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in plain `outputs`, named after their keys and positions."""
    if isinstance(outputs, dict):
        for key, item in outputs.items():
            yield from named(item, f"{name}_{key}" if name else key)
    elif isinstance(outputs, tuple):
        for index, item in enumerate(outputs):
            yield from named(item, f"{name or 'output'}_{index}")
    elif outputs is not None:
        yield name, outputs


def to_numpy(tensor: torch.Tensor) -> Any:
    """An array of `tensor`'s values, as float32 if NumPy lacks its type."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)


class Model:
    """A packaged model, on the CPU unless another device is asked for."""

    def __init__(self, data: Path, device: str = "cpu") -> None:
        self.manifest = json.loads((data / "manifest.json").read_text(encoding="utf-8"))
        self.device = torch.device(device)
        if self.manifest["format"] == "code":
            self.module = torch.load(data / "model.pth", map_location=device, weights_only=False)
            return
        program = torch.export.load(data / "model.pt2")
        if self.device.type != "cpu":
            from torch.export.passes import move_to_device_pass

            program = move_to_device_pass(program, self.device)
        self.module = program.module()

    def get_raw_model(self) -> Any:
        """The torch module."""
        return self.module

    def run(self, tensors: Tensors) -> Tensors:
        """Named outputs for named inputs."""
        with torch.no_grad():
            return dict(named(call(self.module, self.manifest["call"], tensors)))

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """An array, or a dict of arrays for named outputs."""
        specs = self.manifest["inputs"]
        arrays = data if isinstance(data, Mapping) else {specs[0]["name"]: data}
        tensors = {
            # Always a copy: the model may write to its inputs.
            spec["name"]: torch.from_numpy(np.array(arrays[spec["name"]], order="C")).to(
                self.device, getattr(torch, spec["torch_dtype"])
            )
            for spec in specs
        }
        outputs = {name: to_numpy(tensor) for name, tensor in self.run(tensors).items()}
        return outputs.get("", outputs)


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Model:
    """The entry point that MLflow looks for in a loader module."""
    return Model(Path(path), (model_config or {}).get("device", "cpu"))
