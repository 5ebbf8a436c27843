"""The user's own module inside the wrappers of torch.compile, DDP, DataParallel and Fabric."""

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

_COMPILED = "_orig_mod"
_FABRIC = "_original_module"


def unwrap(model: nn.Module) -> nn.Module:
    """Strip the wrappers around `model`, in whatever order they were applied."""
    while True:
        if isinstance(model, DataParallel | DistributedDataParallel):
            model = model.module
        # Known by its child rather than its class, whose import takes a second.
        elif _COMPILED in model._modules:
            model = model.get_submodule(_COMPILED)
        elif _FABRIC in model._modules:
            model = model.get_submodule(_FABRIC)
        else:
            return model


def plain_key(key: str) -> str:
    """The name that a state-dict entry would have if no submodule were compiled.

    >>> plain_key("blocks.0._orig_mod.weight")
    'blocks.0.weight'
    """
    if _COMPILED not in key:
        return key
    return ".".join(part for part in key.split(".") if part != _COMPILED)
