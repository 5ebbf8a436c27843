"""The state of what is saved beside the model: optimizers, and the objects of `state=`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.optim import Optimizer

from trackstop.checkpoints.statefile import Shard
from trackstop.checkpoints.weights import laid_out_like, put_weights, weights_of
from trackstop.errors import TrackstopError, require


class Stateful(Protocol):
    """An object whose state can be saved, such as a module, a scheduler or a `GradScaler`."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


Extra = Stateful | torch.Generator | np.random.Generator | np.random.RandomState
"""One object of `state=`."""


def extra_state(extras: Mapping[str, Extra]) -> dict[str, Any]:
    """The state of each object of `state=`."""
    state: dict[str, Any] = {}
    for name, extra in extras.items():
        if isinstance(extra, torch.Generator | np.random.RandomState):
            state[name] = extra.get_state()
        elif isinstance(extra, np.random.Generator):
            state[name] = extra.bit_generator.state
        elif isinstance(extra, torch.nn.Module):
            state[name] = weights_of(extra)
        else:
            ok = hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")
            expected = "an object with state_dict and load_state_dict, or a NumPy or torch RNG"
            require(ok, f"state[{name!r}]", extra, expected)
            state[name] = extra.state_dict()
    return state


def load_extras(extras: Mapping[str, Extra], state: Mapping[str, Any]) -> None:
    """Undo `extra_state`."""
    if state.keys() != extras.keys():
        raise TrackstopError(
            f"state= had {list(state)} when this run was saved, and now has {list(extras)}. "
            "Pass the same objects, or use another resume key."
        )
    for name, extra in extras.items():
        if isinstance(extra, torch.Generator | np.random.RandomState):
            extra.set_state(state[name])
        elif isinstance(extra, np.random.Generator):
            extra.bit_generator.state = state[name]
        elif isinstance(extra, Optimizer):
            load_optimizer(extra, {"state": state[name], "members": []}, [])
        elif isinstance(extra, torch.nn.Module):
            put_weights(extra, state[name])
        else:
            extra.load_state_dict(state[name])


def optimizer_state(optimizer: Optimizer, parameters: Sequence[torch.Tensor]) -> dict[str, Any]:
    """Its state, and for each group after the first, its members' places among `parameters`."""
    later = optimizer.param_groups[1:]
    places = {id(parameter): at for at, parameter in enumerate(parameters)} if later else {}
    members = [[places.get(id(member), -1) for member in group["params"]] for group in later]
    return {"state": optimizer.state_dict(), "members": members}


def load_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], parameters: Sequence[torch.Tensor]
) -> None:
    """Undo `optimizer_state`, adding again the groups that had been added while training."""
    for places in saved["members"][len(optimizer.param_groups) - 1 :]:
        if -1 not in places:
            optimizer.add_param_group({"params": [parameters[at] for at in places]})
    state, groups = saved["state"], optimizer.param_groups
    sizes = [len(group["params"]) for group in state["param_groups"]]
    if sizes != [len(group["params"]) for group in groups]:
        raise TrackstopError(
            f"The saved optimizer has parameter groups of sizes {sizes}, and this one differs. "
            "Build it as before, or use another resume key."
        )
    trained = [parameter for group in groups for parameter in group["params"]]
    for index, slots in state["state"].items():
        for name, value in slots.items():
            if isinstance(value, Shard):
                slots[name] = laid_out_like(value, trained[index])
    # Schedulers and captured graphs hold on to a tensor rate, which loading would replace.
    rates = [group["lr"] for group in groups]
    optimizer.load_state_dict(state)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(rate, torch.Tensor):
            group["lr"] = rate.fill_(float(group["lr"]))
