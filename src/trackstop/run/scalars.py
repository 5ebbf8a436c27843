"""Turning what users log into numbers, without waiting for a GPU or holding a graph."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import SupportsFloat

import numpy as np
import torch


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
    elif isinstance(value, np.ndarray | np.generic):
        if value.size == 1 and value.dtype.kind in "biuf":
            return float(value.item())
    elif hasattr(value, "__float__"):
        return float(value)
    if shape := tuple(getattr(value, "shape", ())):
        raise ValueError(
            f"The metric {key!r} has shape {shape}, but must be one real number: reduce it, "
            "with .mean() for example, or log each element under a key of its own."
        )
    raise TypeError(
        f"The metric {key!r} is {value!r:.80}, but must be one real number. "
        "Text belongs in params= or tags=."
    )


def merged(
    mapping: Mapping[str, SupportsFloat], metrics: Mapping[str, SupportsFloat]
) -> dict[str, SupportsFloat]:
    """The metrics of one call, given as a mapping, as keywords or both."""
    if not hasattr(mapping, "keys"):
        raise TypeError(
            f"Metrics need names, but got {mapping!r:.60}: pass name=value, or a mapping."
        )
    both = {**mapping, **metrics}
    for key in both:
        if not isinstance(key, str):
            raise TypeError(f"The metric name {key!r} is not a string: pass str({key!r}).")
    return both
