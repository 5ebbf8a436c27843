"""Dropout between fully connected layers, added by hooks."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from trackstop.compat.torch import forget_compiled_code
from trackstop.errors import TrackstopError, require, require_number
from trackstop.model.hooks import hide_from_copies
from trackstop.optim.regularizers import selection
from trackstop.optim.regularizers.selection import Place, Selection


@dataclass(frozen=True)
class Dropout:
    """In training mode, zero each hidden unit with probability `p`, and scale up the others.

    Pass it to `track` in ``regularize=``, to add dropout to a model without changing its class or
    its state dict. The dropout lasts until the run ends, and copies of the model do not have it.

    Units are dropped where they enter an `nn.Linear`, so after their activation. By default that
    is every `nn.Linear` whose input is as wide as the output of another, which spares the model's
    own inputs and outputs. Where widths mislead, an error asks for `before`.

    Args:
        p: A probability of at least 0 and below 1. Or a list with one for each epoch, whose last
            also holds for all later epochs. Or a function from the epoch to the probability.
        before: The layers whose input is dropped, in place of the default: a name such as
            ``"classifier"`` or ``"encoder.*"``, a module type, or a list of them.
        exclude: The layers whose input is never dropped, given in the same way.

    Raises:
        ValueError: An option is not valid.

    Example:
        >>> import trackstop as ts
        >>> dropout = ts.Dropout([0.0, 0.1, 0.3], exclude="head")
        >>> [dropout.at(epoch) for epoch in range(4)]
        [0.0, 0.1, 0.3, 0.3]

        Then train inside ``with ts.track(model, optimizer, regularize=dropout) as run:``.
    """

    p: float | Sequence[float] | Callable[[int], float]
    _: KW_ONLY
    before: Selection = None
    exclude: Selection = None

    def __post_init__(self) -> None:
        if isinstance(self.p, list | tuple):
            require(bool(self.p), "p", self.p, "at least one probability")
            object.__setattr__(self, "p", tuple(self.p))
        if not callable(self.p):
            probabilities = self.p if isinstance(self.p, tuple) else [self.p]
            for p in probabilities:
                require_number("p", p, 0, 1, ends="[)")
        selection.freeze_selections(self, "before", "exclude")

    def at(self, epoch: int) -> float:
        """The probability in `epoch`."""
        if isinstance(self.p, Sequence):
            return float(self.p[min(epoch, len(self.p) - 1)])
        p = self.p(epoch) if callable(self.p) else self.p
        require_number(f"Dropout's p({epoch})", p, 0, 1, ends="[)")
        return float(p)

    def select(self, model: nn.Module) -> list[Place]:
        """The layers whose input is dropped, shared ones once."""
        linear = [place for place in selection.layers(model) if _is_called_linear(place)]
        chosen = selection.choose(linear, self.before, self.exclude)
        if self.before is None:
            hidden = _fed_by_hidden_units(linear)
            for place in chosen:
                if place.target not in hidden and _may_read_a_concatenation(place, linear):
                    raise ValueError(
                        f"{self!r} cannot tell hidden units from inputs, since {place.name!r} "
                        "seems to join several branches. Pass before= with the layers whose "
                        f"input to drop, of {[p.name for p in linear[:8]]}."
                    )
            chosen = [place for place in chosen if place.target in hidden]
        if not chosen:
            raise ValueError(
                f"{self!r} finds no nn.Linear that follows a fully connected hidden layer. Pass "
                f"before= with the layers whose input to drop, of {[p.name for p in linear[:8]]}."
            )
        return list({place.target: place for place in chosen}.values())


class DropoutHooks:
    """One `Dropout` at work on one model."""

    def __init__(self, dropout: Dropout, model: nn.Module) -> None:
        self._dropout = dropout
        self._scheduled = callable(dropout.p) or isinstance(dropout.p, tuple)
        self.places = dropout.select(model)
        self._layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
        # Compiled code reads a schedule from a tensor; each new float would compile it again.
        self._p_tensor = torch.zeros((), device="cpu")
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Move the schedule to `epoch`."""
        self.p = self._dropout.at(epoch)
        self._p_tensor.fill_(self.p)

    def attach(self, undo: ExitStack) -> None:
        """Install the hooks; closing `undo` removes them."""
        drop = self._drop

        # A plain, typed function, so that torch.jit.script can compile it, to nothing.
        def drop_input(layer, inputs: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]
            if not is_scripting():
                inputs = drop(layer, inputs)
            return inputs

        # torch.compile does not notice that hooks come or go, and would keep its old graph.
        undo.callback(forget_compiled_code)
        for place in self.places:
            hide_from_copies(place.path[-1].register_forward_pre_hook(drop_input), undo)
        forget_compiled_code()

    def _drop(self, layer: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        if not layer.training:
            return inputs
        if len(inputs) < 1:
            raise TrackstopError("Dropout needs a positional input: call layer(x), not input=x.")
        x = inputs[0]
        if self._dropout.before is None and torch.is_grad_enabled() and not x.requires_grad:
            self._require_hidden(layer, x)
        if self._scheduled and torch.compiler.is_compiling():
            kept = torch.rand_like(x, dtype=torch.float32) >= self._p_tensor
            return (x * kept / (1 - self._p_tensor), *inputs[1:])
        return (nn.functional.dropout(x, self.p), *inputs[1:])

    def _require_hidden(self, layer: nn.Module, x: Tensor) -> None:
        """An input without a gradient is the output of no layer that is being trained."""
        feeders = [each for each in self._layers if each is not layer]
        feeders = [each for each in feeders if each.out_features == x.shape[-1]]
        if feeders and all(each.weight.requires_grad for each in feeders):
            name = next(place.name for place in self.places if place.path[-1] is layer)
            raise TrackstopError(
                f"{self._dropout!r} took the input of {name!r} for hidden units by its width, but "
                f"it comes from no trained layer. Pass exclude={name!r}, or before= with the "
                "layers whose input to drop."
            )


def _may_read_a_concatenation(place: Place, places: Sequence[Place]) -> bool:
    """Whether its input is as wide as the outputs of two or three layers that come before it."""
    earlier = [each.target for each in places[: places.index(place)]]
    outputs = Counter(each.out_features for each in earlier if isinstance(each, nn.Linear))
    widths = [width for width, count in outputs.items() for _ in range(min(count, 3))]
    sums = {sum(parts) for size in (2, 3) for parts in combinations(widths, size)}
    return getattr(place.target, "in_features", None) in sums


def _is_called_linear(place: Place) -> bool:
    # Attention reads the weights of its output layer without calling it.
    inside_attention = len(place.path) > 1 and isinstance(place.path[-2], nn.MultiheadAttention)
    return isinstance(place.target, nn.Linear) and not inside_attention


def _fed_by_hidden_units(places: Sequence[Place]) -> set[object]:
    """Judge by widths, because layers need not be defined in the order in which they run."""
    layers = list(dict.fromkeys(p.target for p in places if isinstance(p.target, nn.Linear)))
    outputs = Counter(layer.out_features for layer in layers)
    fed: set[object] = set()
    for layer in layers:
        feeders = outputs[layer.in_features]
        if layer.in_features == layer.out_features:
            feeders -= 1  # A square layer does not feed itself.
        is_lazy = layer.in_features == 0
        if feeders > 0 or is_lazy:
            fed.add(layer)
    # The first one reads the model's input even if its width recurs, as in an autoencoder.
    if layers and any(other.in_features in (0, layers[0].out_features) for other in layers[1:]):
        fed.discard(layers[0])
    return fed
