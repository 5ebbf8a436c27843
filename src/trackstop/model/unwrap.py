"""The user's own module inside the wrappers of torch.compile, DDP, DataParallel and Fabric."""

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from trackstop.compat.lightning import FABRIC_CHILD
from trackstop.compat.torch import COMPILED_CHILD, child_named, inside_compile_wrapper


def unwrap(model: nn.Module) -> nn.Module:
    """Strip the wrappers around `model`, in whatever order they were applied."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrap(model.module)
    inner = inside_compile_wrapper(model)
    if inner is None:
        inner = child_named(model, FABRIC_CHILD)
    return model if inner is None else unwrap(inner)


def plain_key(key: str) -> str:
    """The name that a state-dict entry would have if no submodule were compiled.

    >>> plain_key("blocks.0._orig_mod.weight")
    'blocks.0.weight'
    """
    if COMPILED_CHILD not in key:
        return key
    return ".".join(part for part in key.split(".") if part != COMPILED_CHILD)
