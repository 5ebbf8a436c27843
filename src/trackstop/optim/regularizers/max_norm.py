"""The max-norm constraint, and what counts as an output unit in each kind of layer."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trackstop.errors import require_int, require_number
from trackstop.model.shards import widened
from trackstop.optim.regularizers import selection
from trackstop.optim.regularizers.selection import Selection, Weight

_UNITS_IN_ROWS = (
    nn.Linear,
    nn.Bilinear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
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
    """Keep the norm of each unit's incoming weights at or below `limit`. Pass it as `regularize`.

    After each optimizer step, units over the limit are scaled down, and the others stay as they
    are. A unit is a row of a linear, recurrent or attention layer, an output channel of a
    convolution, or one vector of an embedding. Biases, normalisation layers and other parameters
    of one dimension have no units, and are left out.

    Args:
        limit: The largest Euclidean norm, above 0.
        dim: The dimension that counts the units, for parameters outside torch's own layers.
        include: The names (with ``*`` and ``?``) or module types to cover; by default all.
        exclude: The names or module types to leave out.

    Example:
        >>> import torch, trackstop as ts
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> regularizer = ts.MaxNorm(3.0, exclude="1")
        >>> [weight.name for weight in regularizer.select(model)]
        ['0.weight']
        >>> run = ts.track(model, optimizer, regularize=regularizer)  # doctest: +SKIP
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
        unit_dims = [units.dim]
        if units.groups > 1:
            weight = weight.unflatten(0, (units.groups, -1))
            unit_dims = [0, units.dim + 1]
        others = [dim for dim in range(weight.ndim) if dim not in unit_dims]
        norms = torch.linalg.vector_norm(widened(weight), dim=others, keepdim=True)
        weight.mul_(norms.div(self.limit).clamp_min(1).reciprocal())

    def _units(self, weight: Weight) -> Units:
        layer = weight.layer
        if weight.derived:
            raise selection.refuse(self, weight, "its layer computes the real weight from it")
        if isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            return Units(1, layer.groups)
        if isinstance(layer, _UNITS_IN_ROWS):
            return Units(0)
        if self.dim is None or self.dim >= weight.tensor.ndim:
            why = f"the output units of a {type(layer).__name__} are not known"
            raise selection.refuse(self, weight, why, "dim= with the dimension that counts them")
        return Units(self.dim)
