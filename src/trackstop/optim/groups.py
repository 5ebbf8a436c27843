"""Reading and writing the learning rates of parameter groups, be they numbers or tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trackstop.compat.torch import write_count
from trackstop.optim.optimizers import is_optimizer, layers


class ParameterGroups:
    """The groups of several optimizers, in one sequence. Groups may be added at any time."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._inner = [list(filter(is_optimizer, layers(each)[1:])) for each in optimizers]
        # For each rate on a GPU, by its id: its write count when it was last known, and its value.
        self._known: dict[int, tuple[int | None, float]] = {}

    def read_rates(self) -> list[float]:
        """The rate of each group."""
        rates = []
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                rate = group["lr"]
                rates.append(rate if type(rate) is float else self._as_float(rate))
        return rates

    def write_rates(self, rates: Sequence[float]) -> None:
        """Set the rates of the first groups. A tensor is filled, since a graph may hold it."""
        start = 0
        for optimizer, inner in zip(self._optimizers, self._inner, strict=True):
            # Loading a state dict, as Accelerate does, may leave each layer with groups of its own.
            for layer in (optimizer, *inner):
                for group, rate in zip(layer.param_groups, rates[start:], strict=False):
                    self._write(group, rate)
            start += len(optimizer.param_groups)

    def _write(self, group: dict[str, Any], rate: float) -> None:
        present = group["lr"]
        if isinstance(present, Tensor):
            present.fill_(rate)
            if not present.is_cpu:
                self._known[id(present)] = write_count(present), rate
        elif present is not None:
            group["lr"] = float(rate)

    def _as_float(self, rate: float | Tensor | None) -> float:
        if rate is None:  # Adafactor may have no rate at all.
            return 0.0
        if not isinstance(rate, Tensor) or rate.is_cpu:
            return float(rate)
        # Reading from a GPU waits for it, so a rate is read only after someone else wrote it.
        count = write_count(rate)
        known_count, value = self._known.get(id(rate), (None, 0.0))
        if count is None or count != known_count:
            value = float(rate)
            self._known[id(rate)] = count, value
        return value
