"""The state of the optimizer that the user gave, with all that it wraps."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trackstop.checkpoints.statefile import Shard
from trackstop.checkpoints.subclasses import put_together, taken_apart
from trackstop.checkpoints.weights import laid_out_like
from trackstop.compat.torch import is_hook_table
from trackstop.optim.optimizers import layers, with_groups

_STANDARD = ("state", "param_groups")
_ADDED = "trackstop"  # The key of what torch's format has no place for.


class WholeOptimizer(Optimizer):
    """Stands for an optimizer where its state is saved and loaded. It is never stepped.

    Its state dict is that of the innermost optimizer, in torch's format, with those of the
    wrappers added. Every layer is asked, since some wrappers leave the inner state out.

    Loading fills the tensors, groups and tables that are there, where torch would replace them.
    Captured graphs and schedulers hold on to the tensors, and wrappers share the rest.
    """

    def __init__(self, optimizer: Any) -> None:
        self._layers = layers(optimizer)
        self._outermost = with_groups(optimizer)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """Those of the innermost optimizer."""
        groups: list[dict[str, Any]] = self._layers[-1].param_groups
        return groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add it as the script did."""
        self._outermost.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state of every layer. It refers to the live tensors."""
        *wrappers, innermost = self._layers
        state = self._save(innermost)
        if wrappers:
            state.setdefault(_ADDED, {})["wrappers"] = [self._save(each) for each in wrappers]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        *wrappers, innermost = self._layers
        held = [
            (layer, name, vars(layer)[name])
            for layer in self._layers
            for name in _STANDARD
            if name in vars(layer)
        ]
        saved_wrappers = state_dict.get(_ADDED, {}).get("wrappers", [])
        for wrapper, saved in zip(wrappers, saved_wrappers, strict=False):
            self._load(wrapper, saved)
        self._load(innermost, state_dict)
        for layer, name, before in held:
            setattr(layer, name, _filled(before, getattr(layer, name), set()))

    def _save(self, layer: Any) -> dict[str, Any]:
        own = _own_state_dict(layer)
        added: dict[str, Any] = {}
        if isinstance(own, Mapping) and own.keys() >= set(_STANDARD):
            state = dict(own)
        else:
            state, added["own"] = self._stand_in(layer).state_dict(), own
        # A wrapper that only hands on torch's state dict keeps its own state in attributes.
        is_wrapper = layer is not self._layers[-1]
        if own is None or (is_wrapper and not added and own.keys() == set(_STANDARD)):
            added["attributes"] = self._attributes(layer)
        state["state"] = _with_slots(state["state"], taken_apart)
        return state | {_ADDED: added} if added else state

    def _load(self, layer: Any, saved: Mapping[str, Any]) -> None:
        added = saved.get(_ADDED, {})
        state = {key: value for key, value in saved.items() if key != _ADDED}
        state["state"] = _with_slots(state["state"], lambda each: put_together(self._sharded(each)))
        if "own" not in added:
            layer.load_state_dict(state)
        elif added["own"] is not None:
            layer.load_state_dict(_mapped(added["own"], self._on_device))
        else:
            stand_in = self._stand_in(layer)
            before = stand_in.state, stand_in.param_groups
            stand_in.load_state_dict(state)
            _filled(list(before), [stand_in.state, stand_in.param_groups], set())
        weights = self._weights()
        keys = {("parameter", at): weight for at, weight in enumerate(weights)}
        ids = {("id", at): id(weight) for at, weight in enumerate(weights)}
        for name, value in added.get("attributes", {}).items():
            value = _mapped(value, self._on_device, lambda key: keys.get(key, ids.get(key, key)))
            setattr(layer, name, _filled(getattr(layer, name, None), value, set()))

    def _stand_in(self, layer: Any) -> Optimizer:
        """An optimizer with torch's methods, and the state and groups of `layer`."""
        stand_in = _StandIn([torch.zeros(1)], {})
        stand_in.state = getattr(layer, "state", stand_in.state)
        stand_in.param_groups = getattr(layer, "param_groups", [])
        return stand_in

    def _attributes(self, layer: object) -> dict[str, Any]:
        """Those that hold only numbers and tensors. A parameter as a key becomes its place."""
        places = {id(weight): at for at, weight in enumerate(self._weights())}

        def key_of(key: Any) -> object:
            if id(key) in places:
                return "parameter", places[id(key)]
            return ("id", places[key]) if key in places else _require_plain(key)

        attributes = {}
        for name, value in vars(layer).items():
            if name not in (*_STANDARD, "defaults") and not is_hook_table(name, value):
                with suppress(_NotStateError):
                    attributes[name] = _mapped(value, _require_plain, key_of)
        return attributes

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _on_device(self, value: Any) -> Any:
        """As `torch.load` would give it. Counters stay on the host, where they cost no wait."""
        if isinstance(value, Tensor) and value.ndim:
            return value.to(self._weights()[0].device)
        return self._sharded(value)

    def _sharded(self, value: Any) -> Any:
        """A wrapper's piece of a distributed tensor is laid out like the weights of its shape."""
        if not isinstance(value, Shard):
            return value
        like = next(each for each in self._weights() if list(each.shape) == list(value.shape))
        return laid_out_like(value, like)


class _StandIn(Optimizer):
    def step(self, closure: Any = None) -> Any:
        """It has its own, so that torch does not install hooks in that of its base."""


class _NotStateError(Exception):
    """An attribute refers to the model or to other objects."""


def _require_plain(value: object) -> object:
    is_plain = isinstance(value, int | float | str | Tensor | None)
    if not is_plain or isinstance(value, nn.Parameter):
        raise _NotStateError
    return value


def _own_state_dict(layer: Any) -> Any:
    """None if it has none, or if that is torch's, which fails without `Optimizer.__init__`."""
    try:
        return layer.state_dict()
    except AttributeError as error:
        if error.obj is not layer:
            raise
        return None


def _with_slots(state: Mapping[Any, Any], convert: Callable[[Any], Any]) -> dict[Any, Any]:
    """A copy of the state of all parameters, with each value converted."""
    return {
        index: {name: convert(value) for name, value in slots.items()}
        if isinstance(slots, Mapping)
        else slots
        for index, slots in state.items()
    }


def _mapped(
    value: Any, leaf: Callable[[Any], Any], key: Callable[[Any], Any] = lambda key: key
) -> Any:
    """A copy of nested containers, with functions applied to their values and keys."""
    if isinstance(value, Mapping):
        return {key(name): _mapped(item, leaf, key) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, leaf, key) for item in value)
    return leaf(value)


@torch.no_grad()
def _filled(old: Any, new: Any, used: set[int]) -> Any:
    """`old` with the content of `new`, where it can hold that; else `new`."""
    if old is new:
        return old
    if isinstance(old, dict) and isinstance(new, dict):
        content = {key: _filled(old.get(key), value, used) for key, value in new.items()}
        old.clear()
        old.update(content)
        return old
    if type(old) is type(new) and type(old) in (list, tuple) and len(old) == len(new):
        items = [_filled(before, now, used) for before, now in zip(old, new, strict=True)]
        if isinstance(old, tuple):
            return tuple(items)
        old[:] = items
        return old
    if isinstance(old, Tensor) and _can_hold(old, new) and id(old) not in used:
        used.add(id(old))
        return old.copy_(new)
    return new


def _can_hold(old: Tensor, new: Any) -> bool:
    if type(old) is not type(new) or old.requires_grad or old.layout != torch.strided:
        return False
    return (old.shape, old.dtype, old.layout) == (new.shape, new.dtype, new.layout)
