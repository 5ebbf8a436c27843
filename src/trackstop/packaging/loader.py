"""Loads this model for `mlflow.pyfunc`, and a graph for `mlflow.pytorch`.

trackstop copies this file into each model that it packages, so it imports nothing of trackstop's.
"""

import dataclasses
import importlib
import json
import pickle
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

Tensors = dict[str, torch.Tensor]


def fill(template: dict[str, Any], tensors: Tensors) -> Any:
    """Build the arguments that `template` describes around the named `tensors`."""
    [(kind, content)] = template.items()
    if kind == "value":
        return content
    if kind == "object":
        return content(tensors)
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return tensors[content].numpy(force=True)
    if kind == "numbers":
        return tensors[content].tolist()
    if kind in ("list", "tuple"):
        items = [fill(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    entries = {key: fill(item, tensors) for key, item in content}
    return entries if kind == "dict" else namedtuple("Inputs", entries)(**entries)


def invoke(
    model: Callable[..., object],
    template: dict[str, Any],
    tensors: Tensors,
    *,
    gradients: bool = False,
    device: torch.device | None = None,
) -> Any:
    """Call `model` and return its outputs.

    Args:
        model: The model.
        template: Describes its arguments.
        tensors: The inputs within them.
        gradients: Enable them, for a model that differentiates inside `forward`.
        device: Use this one wherever `forward` names another.
    """
    with ExitStack() as modes:
        if gradients:
            modes.enter_context(torch.enable_grad())
            tensors = {
                k: t.detach().requires_grad_(t.is_floating_point()) for k, t in tensors.items()
            }
        if device:
            modes.enter_context(OnDevice(device))
        args, kwargs = fill(template, tensors)
        return model(*args, **kwargs)


class OnDevice(TorchFunctionMode):
    """Keeps on one device whatever code sends to another, as in ``.cuda()`` or ``.to(rank)``."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        if func is torch.Tensor.to and len(args) > 1 and _names_device(args[1]):
            args = (args[0], self._device, *args[2:])
        kwargs = dict(kwargs or {})
        if _names_device(kwargs.get("device")):
            kwargs["device"] = self._device
        if getattr(func, "__name__", "") != "__get__":  # Reading an attribute, such as `device`.
            args = self._moved(args)
        return func(*args, **{name: self._moved(value) for name, value in kwargs.items()})

    def _moved(self, value: Any) -> Any:
        """A global tensor stays where the training script put it, so each use gets a copy."""
        if type(value) in (tuple, list):
            return type(value)(map(self._moved, value))
        if isinstance(value, torch.Tensor) and value.device.type not in ("cpu", self._device.type):
            return value.to(self._device)
        return value


def _names_device(value: object) -> bool:
    """Whether `value` names an accelerator. A whole number is the index of one."""
    if isinstance(value, str | torch.device):
        return not str(value).startswith("cpu")
    return type(value) is int


def plain(value: Any) -> Any:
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
        entries = {str(key): plain(item) for key, item in value.items()}
        return {key: item for key, item in entries.items() if item is not None} or None
    if isinstance(value, list) and value and all(isinstance(v, int | float) for v in value):
        return torch.tensor(value)
    if isinstance(value, list | tuple):
        return tuple(item for item in map(plain, value) if item is not None) or None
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


def input_tensors(data: Any, specs: list[dict[str, Any]], device: torch.device) -> Tensors:
    """The named inputs in an array or a dict of them."""
    arrays = data if isinstance(data, Mapping) else {specs[0]["name"]: data}
    return {
        # Always a copy: the model may write to its inputs.
        spec["name"]: torch.from_numpy(np.array(arrays[spec["name"]], order="C")).to(
            device, getattr(torch, spec["torch_dtype"])
        )
        for spec in specs
    }


class Model:
    """A packaged model, on the CPU unless another device is asked for."""

    def __init__(self, data: Path, device: str = "cpu") -> None:
        self.manifest = json.loads((data / "manifest.json").read_text(encoding="utf-8"))
        self.device = torch.device(device)
        if self.manifest["format"] == "code":
            self.module = torch.load(data / "model.pth", map_location=device, weights_only=False)
            return
        if self.manifest["format"] == "transformers":
            pretrained = importlib.import_module(self.manifest["transformers"]["loader"])
            self.module = pretrained.load_model(data.parent).to(device)
            return
        program = torch.export.load(data / "model.pt2")
        if self.device.type != "cpu":
            from torch.export.passes import move_to_device_pass

            program = move_to_device_pass(program, self.device)
        self.module = program.module()
        # torch makes both raise. Without that, they only set a flag that the graph never reads.
        for name in ("eval", "train"):
            vars(self.module).pop(name, None)
        self.module.eval()

    def get_raw_model(self) -> Any:
        """The torch module."""
        return self.module

    def run(self, tensors: Tensors) -> Tensors:
        """Named outputs for named inputs."""
        gradients = self.manifest.get("gradients", False)
        device = self.device if self.manifest.get("redirected") else None
        with torch.no_grad():
            outputs = invoke(
                self.module, self.manifest["call"], tensors, gradients=gradients, device=device
            )
        return dict(named(plain(outputs)))

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """An array, or a dict of arrays for named outputs."""
        tensors = input_tensors(data, self.manifest["inputs"], self.device)
        outputs = {name: to_numpy(tensor) for name, tensor in self.run(tensors).items()}
        return outputs.get("", outputs)


class Unpickler(pickle.Unpickler):
    """Makes this file the pickle module with which `mlflow.pytorch.load_model` reads a graph.

    ``data/native/model.pth`` holds a single call, which is answered with the graph beside it.
    """

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, **options)
        self._data = Path(file.name).parents[1]

    def find_class(self, module: str, name: str) -> Any:
        """What makes the graph."""
        return lambda: Model(self._data).module


load = pickle.load


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Model:
    """The entry point that MLflow looks for in a loader module."""
    return Model(Path(path), (model_config or {}).get("device", "cpu"))
