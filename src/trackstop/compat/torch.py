"""torch's private names."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_all(
    targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False
) -> None:
    """Copy each source into its target. torch's one call for all is faster for small tensors."""
    if foreach_copy := getattr(torch, "_foreach_copy_", None):
        foreach_copy(targets, sources, non_blocking=non_blocking)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=non_blocking)
