"""Choosing layers and weights by name or by type."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from torch.jit import ScriptModule

from trackstop.compat.torch import children_by_every_name
from trackstop.errors import require
from trackstop.model.unwrap import unwrap

Selector = str | type[nn.Module]
Selection = Selector | Sequence[Selector] | None
"""Names (with ``*`` and ``?``) or module types. A module stands for everything inside it."""

_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.LazyInstanceNorm1d,
    nn.LazyInstanceNorm2d,
    nn.LazyInstanceNorm3d,
    nn.SyncBatchNorm,
    nn.LayerNorm,
    nn.GroupNorm,
    nn.RMSNorm,
)
_NORM_NAME = re.compile(r"Norm(?![a-z])")


@dataclass(frozen=True)
class Place:
    """A module's plain name, and the modules from the root down to it."""

    name: str
    path: tuple[nn.Module, ...]

    def matches(self, selector: Selector) -> bool:
        """Whether `selector` names this place or something that holds it."""
        if isinstance(selector, str):
            return fnmatchcase(self.name, selector) or fnmatchcase(self.name, f"{selector}.*")
        return any(isinstance(module, selector) for module in self.path)

    @property
    def target(self) -> object:
        """What is here. A tied weight or a shared layer is in several places."""
        return self.path[-1]


@dataclass(frozen=True)
class Weight(Place):
    """A parameter of `layer`; it is `derived` if the layer computes its real weight from it."""

    tensor: nn.Parameter
    layer: nn.Module
    attribute: str
    derived: bool

    @property
    def target(self) -> object:
        """The parameter."""
        return self.tensor

    @property
    def is_bias(self) -> bool:
        """True for `bias`, `in_proj_bias`, `bias_ih_l0` and the like."""
        return "bias" in self.attribute.split("_")

    @property
    def is_norm(self) -> bool:
        """True in torch's normalisation layers, and for the gains of one like `LlamaRMSNorm`."""
        if isinstance(self.layer, _NORMS):
            return True
        # A scripted layer keeps only the name of its class.
        kind = getattr(self.layer, "original_name", type(self.layer).__name__)
        if not _NORM_NAME.search(kind):
            return False
        long_dims = [size for size in self.tensor.shape if size > 1]
        return len(long_dims) <= 1


P = TypeVar("P", bound=Place)


def freeze_selections(settings: object, *options: str) -> None:
    """Validate these options of a frozen dataclass, and turn lists into tuples."""
    for option in options:
        value = getattr(settings, option)
        ok = all(
            issubclass(each, nn.Module) if isinstance(each, type) else isinstance(each, str)
            for each in _selectors(value)
        )
        expected = "a name such as 'encoder.*', a module type such as nn.Linear, or a list of them"
        require(ok, option, value, expected)
        if isinstance(value, list):
            object.__setattr__(settings, option, tuple(value))


def layers(model: nn.Module) -> list[Place]:
    """Every module, in the order of definition, named as if nothing were wrapped."""

    def walk(name: str, above: tuple[nn.Module, ...], module: nn.Module) -> Iterator[Place]:
        path = (*above, module)
        if not isinstance(module, ScriptModule) and (inner := unwrap(module)) is not module:
            yield from walk(name, path, inner)
            return
        yield Place(name, path)
        for key, child in children_by_every_name(module):
            if not any(child is ancestor for ancestor in path):
                yield from walk(f"{name}.{key}" if name else key, path, child)

    return list(walk("", (), model))


def weights(model: nn.Module) -> list[Weight]:
    """Every parameter that a gradient could train, once for each place where it is used."""
    found = []
    for place in layers(model):
        # Called on the base class, since a model may override it to list other parameters.
        own = nn.Module.named_parameters(place.path[-1], recurse=False, remove_duplicate=False)
        for key, tensor in own:
            if tensor.is_floating_point() or tensor.is_complex():
                found.append(_weight(place, key, tensor))
    return found


def choose(places: Sequence[P], include: Selection, exclude: Selection) -> list[P]:
    """The places whose target is included under some name and excluded under none."""
    for selector in (*names(include), *names(exclude)):
        if not any(place.matches(selector) for place in places):
            known = ", ".join(place.name for place in places[:8])
            raise ValueError(
                f"The name {selector!r} matches nothing that this regularizer can act on. "
                f"Pass a name or pattern for one such as: {known}."
            )

    def targets(selection: Selection) -> set[int]:
        selectors = _selectors(selection)
        return {id(place.target) for place in places if any(map(place.matches, selectors))}

    kept = targets("*" if include is None else include) - targets(exclude)
    return [place for place in places if id(place.target) in kept]


def names(selection: Selection) -> list[str]:
    """The names in `selection`. Each must match; a type may be absent from a model."""
    return [selector for selector in _selectors(selection) if isinstance(selector, str)]


def tensors(chosen: Sequence[Weight]) -> list[nn.Parameter]:
    """The parameters, tied ones once."""
    return list({id(weight.tensor): weight.tensor for weight in chosen}.values())


def refuse(regularizer: object, place: Place, why: str, other_fix: str = "") -> ValueError:
    """The error for a weight or layer on which `regularizer` cannot be right."""
    fix = f"exclude={place.name!r}"
    if other_fix:
        fix += f", or {other_fix}"
    kind = type(regularizer).__name__
    return ValueError(f"{kind} cannot act on {place.name!r}: {why}. Pass {fix}.")


def _selectors(selection: Selection) -> Sequence[Selector]:
    if isinstance(selection, list | tuple):
        return selection
    return [] if selection is None else [selection]  # type: ignore[list-item]


def _weight(place: Place, key: str, tensor: nn.Parameter) -> Weight:
    name = f"{place.name}.{key}" if place.name else key
    parts = name.split(".")
    if "parametrizations" in parts[:-2]:
        # As in "<layer>.parametrizations.weight.original".
        below_layer = parts[parts.index("parametrizations") :]
        layer = place.path[-len(below_layer)]
        return Weight(name, place.path, tensor, layer, attribute=below_layer[1], derived=True)
    layer = place.path[-1]
    # Pruning and the older weight_norm and spectral_norm leave `weight` as a plain attribute.
    stem, _, suffix = key.rpartition("_")
    derived = suffix in ("orig", "g", "v") and stem in vars(layer)
    return Weight(name, place.path, tensor, layer, key, derived)
