"""Arithmetic that is the same for plain parameters and for sharded ones (DTensor)."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "placements")


def runs_on_all_ranks(model: torch.nn.Module) -> bool:
    """Whether `model` is sharded, so that one rank can neither call it nor read its weights."""
    names = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    is_wrapped = not names.isdisjoint({"FSDPModule", "FullyShardedDataParallel"})
    return is_wrapped or any(map(is_sharded, model.parameters()))


def is_flattened(model: torch.nn.Module) -> bool:
    """Whether the first FSDP, which joins the weights into flat ones, wraps any part of `model`."""
    return any(_is_a(module, "FullyShardedDataParallel") for module in model.modules())


def require_unflattened(model: torch.nn.Module) -> None:
    """Refuse the first FSDP, whose weights can only be read by all ranks together."""
    if is_flattened(model):
        raise ValueError(
            "trackstop cannot keep the weights that FullyShardedDataParallel has flattened. Shard "
            "the model with torch.distributed.fsdp.fully_shard: in Lightning that is "
            "ModelParallelStrategy, and in Transformers fsdp_config={'version': 2}."
        )


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass, an FSDP2 module shows gathered copies in place of its parameters."""
    for module in model.modules():
        if _is_a(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    return cast("DTensor", tensor).to_local() if is_sharded(tensor) else tensor


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in at least single precision: sums of squares overflow in float16."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def total(weights: Iterable[Tensor], term: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of `term` over all elements of `weights`, across devices and ranks."""
    sums = [_across_ranks(term(widened(weight)).sum()) for weight in weights]
    if not sums:
        return torch.zeros(())
    device = sums[0].device
    return torch.stack([each.to(device) for each in sums]).sum()


def _is_a(module: torch.nn.Module, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def _across_ranks(tensor: Tensor) -> Tensor:
    return cast("DTensor", tensor).full_tensor() if is_sharded(tensor) else tensor
