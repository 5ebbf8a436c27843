"""Turning what users log into numbers, without waiting for a GPU or holding a graph."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, Protocol, SupportsFloat, TypeAlias

import numpy as np
import torch

from trackstop.errors import require
from trackstop.model.ranks import Weighted

_LONGEST_VECTOR = 100
_NUMPY = (np.ndarray, np.generic)
_STEPS = range(2**63 - 1)


class Computable(Protocol):
    """A torchmetrics metric or collection."""

    def compute(self) -> object: ...


Value: TypeAlias = SupportsFloat | Computable | Sequence[SupportsFloat] | Mapping[Any, object]
"""What can be given for one name to `log`, `check` and `summary`."""

Metrics: TypeAlias = Mapping[str, Value] | Computable


class Pending:
    """A number on its way from a CUDA GPU, as it was when it was logged."""

    __slots__ = ("_arrived", "_value")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._value = tensor.detach().to("cpu", non_blocking=True)
        self._arrived = torch.cuda.Event()
        self._arrived.record(torch.cuda.current_stream(tensor.device))

    def ready(self) -> bool:
        """Whether `float` would return without waiting."""
        with suppress(RuntimeError):
            return bool(self._arrived.query())
        return True

    def __float__(self) -> float:
        try:
            self._arrived.synchronize()
        except RuntimeError:  # The device has failed; the loop's next operation reports it.
            return math.nan
        return float(self._value.item())


def scalar(key: str, value: object) -> float | Pending:
    """Read a Python or NumPy number, or a one-element tensor or array."""
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not (value.is_complex() or value.is_meta):
            return Pending(value) if value.is_cuda else float(value.item())
    elif isinstance(value, _NUMPY):
        if value.size == 1 and value.dtype.kind in "biuf":
            return float(value.item())
    elif hasattr(value, "__float__"):
        return float(value)
    if shape := tuple(getattr(value, "shape", ())):
        raise ValueError(
            f"The metric {key!r} has shape {shape}, but must be one real number or a vector of at "
            f"most {_LONGEST_VECTOR}: reduce it, with .mean() for example, or use run.log_table."
        )
    raise TypeError(
        f"The metric {key!r} is {value!r:.80}, but must be a real number, or a list of at most "
        f"{_LONGEST_VECTOR}. Text belongs in run.set_tags or run.log_text."
    )


def whole_step(step: object) -> int:
    """A step that the user has given, as an int."""
    number = int(step) if isinstance(step, Integral) else -1
    require(number in _STEPS, "step", step, "a whole number of at least 0")
    return number


def merged(mapping: Metrics | None, metrics: dict[str, Value]) -> dict[str, Value]:
    """The metrics of one call, given as a mapping, as keywords or both."""
    if mapping is None:
        return metrics
    named = mapping if type(mapping) is dict else _computed(mapping)
    if not hasattr(named, "keys"):
        raise TypeError(
            f"Metrics need names, but got {mapping!r:.60}: pass name=value, or a mapping."
        )
    both = {**named, **metrics}  # type: ignore[dict-item]
    for key in both:
        if not isinstance(key, str):
            raise TypeError(f"The metric name {key!r} is not a string: pass str({key!r}).")
    return both


def flattened(metrics: Mapping[str, object]) -> dict[str, object]:
    """One value for each key. The parts of mappings and vectors get keys of their own.

    >>> flattened({"val": {"loss": 0.4, "f1": [0.9, 0.7]}})
    {'val/loss': 0.4, 'val/f1/0': 0.9, 'val/f1/1': 0.7}
    """
    flat: dict[str, object] = {}
    for name, value in metrics.items():
        for key, part in _parts(name, value):
            if key in flat:
                raise ValueError(f"Two metrics of one call are both named {key!r}: rename one.")
            flat[key] = part
    return flat


def numbers(metrics: dict[str, Any]) -> dict[str, float | Pending]:
    """The metrics of one call of `log`. The usual ones take the short way, in the dict itself."""
    for key, value in metrics.items():
        if type(value) is not float:
            if getattr(value, "ndim", None) != 0 and type(value) is not int:
                return {key: scalar(key, part) for key, part in flattened(metrics).items()}
            metrics[key] = scalar(key, value)
    return metrics


def weighted_numbers(metrics: Mapping[str, object], monitor: str) -> dict[str, tuple[float, float]]:
    """The metrics of one check, each with its weight among the ranks."""
    weighted = {key: (value, 1.0) for key, value in metrics.items() if type(value) is float}
    if len(weighted) == len(metrics):
        return weighted
    flat, weighted = flattened(metrics), {}
    if f"{monitor}/0" in flat and monitor not in flat:
        raise ValueError(
            f"The metric {monitor!r} is monitored, so it must be one number and not a vector: "
            "reduce it, with .mean() for example."
        )
    for key, part in flat.items():
        value, weight = (part.value, part.weight) if isinstance(part, Weighted) else (part, 1.0)
        weighted[key] = float(scalar(key, value)), weight
    return weighted


def _parts(key: str, value: object) -> Iterator[tuple[str, object]]:
    if type(value) is float:
        yield key, value
    elif isinstance(value, Weighted):
        for name, part in _parts(key, value.value):
            yield name, Weighted(part, value.weight)  # type: ignore[arg-type]
    elif isinstance(value := _computed(value), Mapping):
        for name, inner in value.items():
            yield from _parts(f"{key}/{name}", inner)
    elif (elements := _elements(value)) is not None:
        for index, element in enumerate(elements):
            yield f"{key}/{index}", element
    else:
        yield key, value


def _computed(value: object) -> object:
    """A torchmetrics object's value. Resetting it is left to its owner."""
    compute = getattr(value, "compute", None)
    return compute() if callable(compute) else value


def _elements(value: object) -> Sequence[object] | None:
    """Those of a short vector; None for anything else, such as a tensor that is one number."""
    if isinstance(value, list | tuple):
        return value if 0 < len(value) <= _LONGEST_VECTOR else None
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 1:
        return list(value) if 1 < len(value) <= _LONGEST_VECTOR else None
    return None
