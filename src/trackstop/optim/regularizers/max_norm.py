"""The max-norm constraint, and what counts as an output unit in each kind of layer."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd
from torch.nn.parameter import is_lazy

from trackstop.errors import require_int, require_number
from trackstop.model.shards import widened
from trackstop.optim.regularizers import selection
from trackstop.optim.regularizers.selection import Selection, Weight

_UNITS_IN_ROWS = (
    nn.Linear,
    nn.Bilinear,
    _ConvNd,
    nn.Embedding,
    nn.EmbeddingBag,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
)


@dataclass(frozen=True)
class Units:
    """A weight's output units lie along `dim`, within each of `groups` slices of dimension 0."""

    dim: int
    groups: int = 1


@dataclass(frozen=True)
class MaxNorm:
    """After each optimizer step, scale down each unit's incoming weights to a norm of `limit`.

    Units within the limit stay as they are. Biases, normalisation layers and other parameters of
    one dimension have no units, and are left out.

    Args:
        limit: The largest Euclidean norm.
        dim: The dimension that counts the units, for parameters outside torch's own layers.
        include: Names or module types to cover; by default everything.
        exclude: Names or module types to leave out.
    """

    limit: float
    _: KW_ONLY
    dim: int | None = None
    include: Selection = None
    exclude: Selection = None

    def __post_init__(self) -> None:
        require_number("limit", self.limit, 0, ends="(]")
        if self.dim is not None:
            require_int("dim", self.dim, 0)
        selection.freeze_selections(self, "include", "exclude")

    def select(self, model: nn.Module) -> list[Weight]:
        """The weights that this covers, frozen ones included."""
        chosen = [
            weight
            for weight in selection.choose(selection.weights(model), self.include, self.exclude)
            if not (weight.is_bias or weight.is_norm)
            and (is_lazy(weight.tensor) or weight.tensor.ndim > 1)
        ]
        if not chosen:
            raise ValueError(f"{self!r} selects no weight matrix: change include= or exclude=.")
        return chosen

    def layouts(self, chosen: list[Weight]) -> dict[int, Units]:
        """Where the units of each weight lie, by the parameter's id."""
        found: dict[int, Units] = {}
        for weight in chosen:
            units = self._units(weight)
            if found.setdefault(id(weight.tensor), units) != units:
                raise selection.refuse(self, weight, "it is tied to a layer with other units")
        return found

    def project(self, weight: Tensor, units: Units) -> None:
        """Scale down, in place, the units that are over the limit."""
        dim = units.dim
        if units.groups > 1:
            weight, dim = weight.unflatten(0, (units.groups, -1)), dim + 1
        others = [d for d in range(1 if units.groups > 1 else 0, weight.ndim) if d != dim]
        norms = torch.linalg.vector_norm(widened(weight), dim=others, keepdim=True)
        weight.mul_(norms.div(self.limit).clamp_min(1).reciprocal())

    def _units(self, weight: Weight) -> Units:
        layer = weight.layer
        if weight.derived:
            raise selection.refuse(self, weight, "its layer computes the real weight from it")
        if isinstance(layer, _ConvTransposeNd):
            return Units(1, layer.groups)
        if isinstance(layer, _UNITS_IN_ROWS):
            return Units(0)
        if self.dim is None or self.dim >= weight.tensor.ndim:
            why = f"the output units of a {type(layer).__name__} are not known"
            raise selection.refuse(self, weight, why, "dim= with the dimension that counts them")
        return Units(self.dim)
