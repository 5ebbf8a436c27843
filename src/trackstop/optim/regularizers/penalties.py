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
    """What `L1`, `L2` and `ElasticNet` share. Each of them describes these options."""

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
        trainable = sum(weight.numel() for weight in selected if weight.requires_grad)
        return 1 / max(1, trainable)

    def value(self, weights: Sequence[Tensor]) -> Tensor:
        """The penalty of `weights`, before the reduction."""
        l1, l2 = self.coefficients
        if not l2:
            return l1 * total(weights, torch.abs)
        if not l1:
            return l2 * total(weights, torch.square)
        return l1 * total(weights, torch.abs) + l2 * total(weights, torch.square)


@dataclass(frozen=True)
class L1(Penalty):
    """A penalty of ``strength * sum(|w|)``, which drives weights to zero. Pass it as `regularize`.

    Its gradient is added before each optimizer step, so the loop and its loss stay as they are.

    Args:
        strength: The factor of the sum, at least 0.
        proximal: Leave the gradient alone. After each optimizer step, move every weight
            ``lr * strength`` towards zero and stop there, which gives exact zeros.
        reduction: "mean" divides the penalty by the number of selected trainable weights.
        include: The names (with ``*`` and ``?``) or module types to cover; by default all.
        exclude: The names or module types to leave out.
        biases: Also cover biases.
        norms: Also cover normalisation layers.

    Example:
        >>> import torch, trackstop as ts
        >>> model = torch.nn.Linear(2, 1)
        >>> _ = torch.nn.init.constant_(model.weight, 2.0)
        >>> regularizer = ts.L1(0.25)
        >>> regularizer.penalty(model).item()
        1.0
        >>> run = ts.track(model, optimizer, regularize=regularizer)  # doctest: +SKIP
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
    """A penalty of ``strength / 2 * sum(w**2)``, which keeps weights small.

    Pass it as `regularize`. Its gradient, which is that of SGD's ``weight_decay=strength``, is
    added before each optimizer step, so the loop and its loss stay as they are.

    Args:
        strength: The factor of half the sum, at least 0.
        reduction: "mean" divides the penalty by the number of selected trainable weights.
        include: The names (with ``*`` and ``?``) or module types to cover; by default all.
        exclude: The names or module types to leave out.
        biases: Also cover biases.
        norms: Also cover normalisation layers.

    Example:
        >>> import torch, trackstop as ts
        >>> model = torch.nn.Linear(2, 1)
        >>> _ = torch.nn.init.constant_(model.weight, 2.0)
        >>> regularizer = ts.L2(0.5, exclude=torch.nn.Embedding)
        >>> regularizer.penalty(model).item()
        2.0
        >>> run = ts.track(model, optimizer, regularize=regularizer)  # doctest: +SKIP
    """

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
    """A penalty of ``l1 * sum(|w|) + l2 * sum(w**2)``, for weights that are sparse and small.

    Pass it as `regularize`. Its gradient is added before each optimizer step, so the loop and its
    loss stay as they are.

    Args:
        l1: The factor of the sum of magnitudes, at least 0.
        l2: The factor of the sum of squares, at least 0. Unlike `L2`'s strength, it is not halved.
        reduction: "mean" divides the penalty by the number of selected trainable weights.
        include: The names (with ``*`` and ``?``) or module types to cover; by default all.
        exclude: The names or module types to leave out.
        biases: Also cover biases.
        norms: Also cover normalisation layers.

    Example:
        >>> import torch, trackstop as ts
        >>> model = torch.nn.Linear(2, 1)
        >>> _ = torch.nn.init.constant_(model.weight, 2.0)
        >>> regularizer = ts.ElasticNet(l1=0.25, l2=0.5)
        >>> regularizer.penalty(model).item()
        5.0
        >>> run = ts.track(model, optimizer, regularize=regularizer)  # doctest: +SKIP
    """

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
