"""The user's own module inside the wrappers of torch.compile, DDP, DataParallel and Fabric."""

from torch import nn
from torch.jit import ScriptModule
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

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


def plain_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules of the unwrapped model, named as if none were compiled.

    TorchScript modules are left out: their attributes are not Python's.
    """
    named = {plain_key(name): module for name, module in unwrap(model).named_modules()}
    return [pair for pair in named.items() if not isinstance(pair[1], ScriptModule)]


def served_module(model: nn.Module) -> nn.Module:
    """The module whose `forward` is served: for an EMA wrapper, the average inside."""
    model = unwrap(model)
    return unwrap(model.module) if isinstance(model, AveragedModel) else model
