"""Reading and writing the learning rates of parameter groups, be they numbers or tensors."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from trackstop.compat.torch import write_count


class ParameterGroups:
    """The groups of several optimizers, in one sequence. Groups may be added at any time."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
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
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for group, rate in zip(groups, rates, strict=False):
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
