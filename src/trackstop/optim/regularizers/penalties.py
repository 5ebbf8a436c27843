"""L1, L2 and elastic net: what each one means, and which weights it covers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from trackstop.errors import require_choice, require_number
from trackstop.model.shards import total
from trackstop.optim.regularizers import selection
from trackstop.optim.regularizers.selection import Selection, Weight


@dataclass(frozen=True, kw_only=True)
class Penalty(ABC):
    """The options that all penalties share.

    Args:
        reduction: "mean" divides by the number of selected trainable weights.
        include: Names or module types to cover; by default everything.
        exclude: Names or module types to leave out.
        biases: Also cover biases.
        norms: Also cover normalisation layers.
    """

    reduction: Literal["sum", "mean"] = "sum"
    include: Selection = None
    exclude: Selection = None
    biases: bool = False
    norms: bool = False

    def __post_init__(self) -> None:
        require_choice("reduction", self.reduction, ("sum", "mean"))
        require_choice("biases", self.biases, (True, False))
        require_choice("norms", self.norms, (True, False))
        selection.freeze_selections(self, "include", "exclude")

    @property
    @abstractmethod
    def coefficients(self) -> tuple[float, float]:
        """The factors of ``sum(|w|)`` and ``sum(w**2)``."""

    def penalty(self, model: nn.Module) -> Tensor:
        """The differentiable term, to add to a loss instead of passing this as `regularize`."""
        trainable = [w for w in selection.tensors(self.select(model)) if w.requires_grad]
        return self.value(trainable) * self.share(trainable)

    def select(self, model: nn.Module) -> list[Weight]:
        """The weights that this covers, frozen ones included."""
        chosen = [
            weight
            for weight in selection.choose(selection.weights(model), self.include, self.exclude)
            if (self.biases or not weight.is_bias) and (self.norms or not weight.is_norm)
        ]
        if not chosen:
            raise ValueError(
                f"{self!r} selects no parameter of the model: change include= or exclude=, or "
                "pass biases=True or norms=True to cover biases or normalisation layers."
            )
        for weight in chosen:
            if weight.tensor.is_complex():
                raise selection.refuse(self, weight, "it is complex")
        return chosen

    def share(self, selected: Sequence[Tensor]) -> float:
        """What the reduction multiplies the sums by."""
        if self.reduction == "sum":
            return 1.0
        return 1 / max(1, sum(weight.numel() for weight in selected if weight.requires_grad))

    def value(self, weights: Sequence[Tensor]) -> Tensor:
        """The penalty of `weights`, before the reduction."""
        l1, l2 = self.coefficients
        if not l2:
            return l1 * total(weights, torch.abs)
        squares = l2 * total(weights, torch.square)
        return l1 * total(weights, torch.abs) + squares if l1 else squares


@dataclass(frozen=True)
class L1(Penalty):
    """``strength * sum(|w|)``.

    With `proximal`, the gradient is left alone, and after each optimizer step every weight moves
    ``lr * strength`` towards zero and stops there, which gives exact zeros.
    """

    strength: float
    _: KW_ONLY
    proximal: bool = False

    def __post_init__(self) -> None:
        require_number("strength", self.strength, 0)
        require_choice("proximal", self.proximal, (True, False))
        super().__post_init__()

    @property
    def coefficients(self) -> tuple[float, float]:
        """The factors of ``sum(|w|)`` and ``sum(w**2)``."""
        return float(self.strength), 0.0


@dataclass(frozen=True)
class L2(Penalty):
    """``strength / 2 * sum(w**2)``, whose gradient is that of SGD's ``weight_decay=strength``."""

    strength: float

    def __post_init__(self) -> None:
        require_number("strength", self.strength, 0)
        super().__post_init__()

    @property
    def coefficients(self) -> tuple[float, float]:
        """The factors of ``sum(|w|)`` and ``sum(w**2)``."""
        return 0.0, float(self.strength) / 2


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """``l1 * sum(|w|) + l2 * sum(w**2)``."""

    l1: float
    l2: float

    def __post_init__(self) -> None:
        require_number("l1", self.l1, 0)
        require_number("l2", self.l2, 0)
        super().__post_init__()

    @property
    def coefficients(self) -> tuple[float, float]:
        """The factors of ``sum(|w|)`` and ``sum(w**2)``."""
        return float(self.l1), float(self.l2)
