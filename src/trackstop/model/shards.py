"""Arithmetic that is the same for plain parameters and for sharded ones (DTensor)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in at least single precision: sums of squares overflow in float16."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def total(weights: Iterable[Tensor], term: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of `term` over all elements of `weights`, across devices and ranks."""
    sums: list[Any] = [term(widened(weight)).sum() for weight in weights]
    sums = [each.full_tensor() if is_sharded(each) else each for each in sums]
    return (
        torch.stack([each.to(sums[0].device) for each in sums]).sum() if sums else torch.zeros(())
    )
