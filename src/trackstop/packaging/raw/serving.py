"""Serves this model from raw input to an answer, for `mlflow.pyfunc`.

trackstop copies this file into a model that takes raw input, so it imports nothing of trackstop's.
The files that are copied with it are found through the manifest.
"""

import copy
import dataclasses
import importlib
import json
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

STEPS = "_serving_steps"
"""The attribute of a pickled module that holds `preprocess` and `postprocess`."""

Step = Callable[[Any], Any] | None
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_arguments(prepared: Any, *, spread: bool) -> Arguments:
    """The arguments of `forward` in what `preprocess` returned, with arrays as tensors."""
    if spread and isinstance(prepared, Mapping):
        return (), {name: _as_tensor(value) for name, value in prepared.items()}
    values = prepared if spread and isinstance(prepared, tuple) else (prepared,)
    return tuple(map(_as_tensor, values)), {}


def _as_tensor(value: Any) -> Any:
    if type(value).__module__.startswith("scipy.sparse"):  # As scikit-learn's encoders return.
        value = value.toarray()
    if isinstance(value, torch.Tensor) or not hasattr(value, "__array__"):
        return value
    array = np.array(value.__array__(), order="C")
    # A table that mixes numbers and flags gives an array of objects.
    return torch.from_numpy(array.astype(float) if array.dtype == object else array)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """`value` with each tensor in its lists, tuples, dicts and dataclasses changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        entries = copy.copy(value)
        for key, item in value.items():
            entries[key] = map_tensors(item, change)
        return entries
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(fields, field.name, map_tensors(getattr(value, field.name), change))
        return fields
    return value


@dataclasses.dataclass
class Pipeline:
    """The way from raw input to an answer.

    Attributes:
        loader: The module that calls a model.
        manifest: The package's, or as much of it as is known before it is written.
    """

    loader: ModuleType
    manifest: Mapping[str, Any]
    module: Callable[..., Any]
    preprocess: Step
    postprocess: Step
    device: torch.device

    def answer(self, raw: Any) -> Any:
        """What `predict` returns for `raw`, which is like the example."""
        with torch.no_grad():
            outputs = map_tensors(self._outputs(raw), lambda tensor: tensor.detach().cpu())
            if self.postprocess:
                answer = map_tensors(self.postprocess(outputs), self.loader.to_numpy)
                return _as_batch(answer, raw)
        # A list that has an item for each input, as a detector's has, stays one.
        if self.preprocess and isinstance(outputs, list):
            return [self._arrays(item) for item in outputs]
        return self._arrays(outputs)

    def _outputs(self, raw: Any) -> Any:
        manifest = self.manifest
        if self.preprocess:
            args, kwargs = as_arguments(self.preprocess(raw), spread=manifest["raw"]["spread"])
            arguments = (
                tuple(map(self._placed, args)),
                {k: self._placed(v) for k, v in kwargs.items()},
            )
            template, tensors = {"value": arguments}, {}
        else:
            template = manifest["call"]
            tensors = self.loader.input_tensors(self._numbers(raw), manifest["inputs"], self.device)
        device = self.device if manifest["redirected"] else None
        return self.loader.invoke(
            self.module, template, tensors, gradients=manifest["gradients"], device=device
        )

    def _numbers(self, raw: Any) -> Any:
        """The array in a table; other input as it is."""
        if self.manifest["raw"]["input"] is None:
            return raw
        array = _as_tensor(raw).numpy()
        wanted = np.dtype(self.manifest["inputs"][0]["dtype"])
        if wanted.kind != "f" and array.dtype.kind == "f" and (array != array.round()).any():
            raise ValueError("This model takes only whole numbers, and no missing values.")
        return array

    def _placed(self, argument: Any) -> Any:
        """`argument` on the model's device, with floats of the type that the model takes."""
        floats = self.manifest["raw"]["floats"]

        def place(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.to(self.device)
            tensor = tensor.to(self.device, getattr(torch, floats) if floats else tensor.dtype)
            return tensor.detach().requires_grad_(self.manifest["gradients"])

        placed = map_tensors(argument, place)
        is_movable_object = placed is argument and hasattr(argument, "to")
        return (
            argument.to(self.device) if is_movable_object and self.device.type != "cpu" else placed
        )

    def _arrays(self, outputs: Any) -> Any:
        named = self.loader.named(self.loader.plain(outputs))
        arrays = {name: self.loader.to_numpy(tensor) for name, tensor in named}
        return arrays.get("", arrays)


class Model:
    """A packaged model with its steps, on the CPU unless another device is asked for."""

    def __init__(self, data: Path, device: str = "cpu") -> None:
        manifest = json.loads((data / "manifest.json").read_text(encoding="utf-8"))
        self._form = manifest["raw"]["input"]
        self._reading = importlib.import_module(manifest["raw"]["reader"])
        loader = importlib.import_module(manifest["loader"])
        self.module = holder = loader.Model(data, device).module
        if (data / "steps.pth").exists():  # A graph cannot hold them itself.
            holder = torch.load(data / "steps.pth", weights_only=False)
        preprocess, postprocess = getattr(holder, STEPS, (None, None))
        self._pipeline = Pipeline(
            loader, manifest, self.module, preprocess, postprocess, torch.device(device)
        )

    def get_raw_model(self) -> Any:
        """The torch module."""
        return self.module

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """The answer to a request."""
        if self._form is None:
            return self._pipeline.answer(data)
        if self._form["type"] not in self._reading.SINGLE_ITEMS:
            return self._pipeline.answer(self._reading.read_request(data, self._form))
        # `preprocess` takes one item, and a request may have several.
        data = [data] if isinstance(data, str | bytes) else data
        items = self._reading.read_request(data, {"type": "list", "item": self._form})
        return [as_item(self._pipeline.answer(item)) for item in items]


def _as_batch(answer: Any, raw: Any) -> Any:
    """``names[indices]`` and ``squeeze`` make a scalar of the answer to a batch of one."""
    is_batch = isinstance(raw, list) or getattr(raw, "ndim", 0) > 0
    is_scalar = np.isscalar(answer) or getattr(answer, "ndim", None) == 0
    return np.array([answer]) if is_scalar and is_batch and len(raw) == 1 else answer


def as_item(answer: Any) -> Any:
    """The answer for one item, out of the batch of one that it may be in."""
    is_batch = isinstance(answer, list) or (isinstance(answer, np.ndarray) and answer.ndim > 0)
    return answer[0] if is_batch and len(answer) == 1 else answer


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Model:
    """The entry point that MLflow looks for in a loader module."""
    return Model(Path(path), (model_config or {}).get("device", "cpu"))
