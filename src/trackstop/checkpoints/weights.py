"""Reading a model's weights under their plain names, and putting them back."""

from collections.abc import Mapping, Set
from typing import Any

import torch

from trackstop.checkpoints.statefile import Shard
from trackstop.compat.bitsandbytes import keep_training_layout, put_scales
from trackstop.compat.torch import inner_tensors
from trackstop.errors import TrackstopError
from trackstop.model.shards import is_sharded
from trackstop.model.structure import MASK, PRUNED
from trackstop.model.unwrap import plain_key, plain_modules, unwrap

_MISFIT = "The stored weights do not fit this model: build it as it was trained."


class MisfitError(TrackstopError):
    """Stored weights have other keys or shapes than the model."""


def weights_of(model: torch.nn.Module, instead: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The live state of `model`, named as if it were neither compiled nor wrapped.

    Entries that `instead` has are taken from there.
    """
    module = unwrap(model)
    keep_training_layout(module)
    # Detaching each tensor takes as long as copying it, but an override may take no options.
    standard = getattr(module.state_dict, "__func__", None) is torch.nn.Module.state_dict
    state = module.state_dict(keep_vars=True) if standard else module.state_dict()
    weights = plain_tensors(dict(zip(map(plain_key, state), state.values(), strict=True)))
    for key, other in (instead or {}).items():
        if key in weights and getattr(other, "shape", None) == getattr(weights[key], "shape", None):
            weights[key] = other
    return weights


def plain_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """`state` with each tensor subclass replaced by the tensor, or the dict of them, inside."""
    if set(map(type, state.values())) <= {torch.Tensor, torch.nn.Parameter}:
        return state
    return {key: _content(value) for key, value in state.items()}


def put_weights(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Undo `weights_of`, in place. A sharded model takes its own shards or whole tensors."""
    module = unwrap(model)
    keep_training_layout(module)
    state = module.state_dict()  # It carries the version numbers that some layers load by.
    keys = {plain_key(key): key for key in state}
    weights = renamed_for(keys.keys(), weights)
    if keys.keys() != weights.keys():
        raise MisfitError(
            f"{_MISFIT} Only stored: {sorted(weights.keys() - keys.keys())[:5]}; "
            f"only in the model: {sorted(keys.keys() - weights.keys())[:5]}."
        )
    _require_same_shapes(module, weights)
    _resize_buffers(module, weights)
    try:
        scales = put_scales(module, state, {key: weights[plain] for plain, key in keys.items()})
        for plain, key in keys.items():
            if key in scales:
                del state[key]
            elif _is_wrapper(state[key]):
                _fill(state.pop(key), weights[plain])
            else:
                state[key] = laid_out_like(weights[plain], state[key])
        module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise MisfitError(f"{_MISFIT} {error}") from None
    _recompute_pruned(module)


def renamed_for(keys: Set[str], weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """`weights` for a model with `keys`, which may have been pruned since, or be no average."""
    if keys == weights.keys():
        return weights
    if "n_averaged" in weights and "n_averaged" not in keys:
        weights = {k.removeprefix("module."): v for k, v in weights.items() if k != "n_averaged"}
    renamed = dict(weights)
    for key in keys - weights.keys():
        unpruned = key.removesuffix(PRUNED)
        if {key + PRUNED, key + MASK} <= renamed.keys():
            renamed[key] = renamed.pop(key + PRUNED) * renamed.pop(key + MASK)
        elif unpruned in renamed and unpruned + MASK in keys:
            renamed[key] = renamed.pop(unpruned)
            renamed[unpruned + MASK] = torch.ones_like(renamed[key])
    return renamed


def _require_same_shapes(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """`load_state_dict` would raise only after it had loaded the other weights."""
    for name, live in model.named_parameters():
        stored = weights.get(plain_key(name))
        if (
            type(live) is torch.nn.Parameter
            and isinstance(stored, torch.Tensor)
            and stored.shape != live.shape
        ):
            shapes = f"{tuple(stored.shape)} stored, {tuple(live.shape)} in the model"
            raise MisfitError(f"{_MISFIT} There is a size mismatch for {name}: {shapes}.")


def _resize_buffers(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """A buffer that grows as the model trains, such as a memory bank, gets its stored size."""
    for name, module in plain_modules(model):
        for key, live in list(module.named_buffers(recurse=False)):
            stored = weights.get(f"{name}.{key}".lstrip("."))
            if type(stored) is type(live) is torch.Tensor and stored.shape != live.shape:
                setattr(module, key, live.new_empty(stored.shape))


def _recompute_pruned(model: torch.nn.Module) -> None:
    """Pruning keeps the product of weight and mask from the last call."""
    for module in model.modules():
        for name, mask in module.named_buffers(recurse=False):
            weight = name.removesuffix(MASK)
            if weight in vars(module) and hasattr(module, weight + PRUNED):
                setattr(module, weight, getattr(module, weight + PRUNED) * mask)


def _is_wrapper(value: object) -> bool:
    return not is_sharded(value) and bool(inner_tensors(value))


def _content(value: Any) -> Any:
    if not _is_wrapper(value):
        return value
    inner = {name: _content(tensor) for name, tensor in inner_tensors(value).items()}
    first = next(iter(inner.values()))
    is_alike = isinstance(first, torch.Tensor) and first.shape == value.shape
    return first if len(inner) == 1 and is_alike else inner


@torch.no_grad()
def _fill(live: torch.Tensor, stored: Any) -> None:
    """Undo `_content`."""
    content = _content(live)
    if isinstance(stored, Mapping):
        for name, tensor in inner_tensors(live).items():
            _fill(tensor, stored[name])
    else:
        (content if isinstance(content, torch.Tensor) else live).copy_(stored)


def laid_out_like(stored: Any, live: Any) -> Any:
    """`stored`, distributed over the ranks as `live` is, if it is."""
    if not is_sharded(live):
        return stored
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, placements = live.device_mesh, live.placements
    if not isinstance(stored, Shard):
        return distribute_tensor(stored, mesh, placements, src_data_rank=None)
    return DTensor.from_local(
        stored.piece, mesh, placements, shape=live.shape, stride=live.stride()
    )
