"""Reading a model's weights under their plain names, and putting them back."""

from collections.abc import Mapping
from typing import Any

import torch

from trackstop.checkpoints.statefile import Shard
from trackstop.errors import TrackstopError
from trackstop.model.shards import is_sharded
from trackstop.model.unwrap import plain_key, unwrap


def weights_of(model: torch.nn.Module) -> dict[str, Any]:
    """The live state of `model`, named as if it were neither compiled nor wrapped."""
    module = unwrap(model)
    # Detaching each tensor takes as long as copying it, but an override may take no options.
    standard = getattr(module.state_dict, "__func__", None) is torch.nn.Module.state_dict
    state = module.state_dict(keep_vars=True) if standard else module.state_dict()
    return dict(zip(map(plain_key, state), state.values(), strict=True))


def put_weights(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Undo `weights_of`, in place. A sharded model takes its own shards or whole tensors."""
    module = unwrap(model)
    state = module.state_dict()  # It carries the version numbers that some layers load by.
    keys = {plain_key(key): key for key in state}
    if keys.keys() != weights.keys():
        raise TrackstopError(
            "The stored weights do not fit this model: build it as it was trained. Only stored: "
            f"{sorted(weights.keys() - keys.keys())[:5]}; only in the model: "
            f"{sorted(keys.keys() - weights.keys())[:5]}."
        )
    try:
        for plain, key in keys.items():
            state[key] = laid_out_like(weights[plain], state[key])
        module.load_state_dict(state)
    except RuntimeError as error:
        raise TrackstopError(
            f"The stored weights do not fit this model: build it as it was trained. {error}"
        ) from None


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
