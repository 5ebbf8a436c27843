"""The private names of torch that rates, schedulers and regularizers need."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR
from torch.utils.hooks import RemovableHandle

from trackstop.compat.fallback import warn_missing


def inner_schedulers(scheduler: object) -> list[LRScheduler]:
    """The schedulers that a `SequentialLR` or `ChainedScheduler` holds; [] for other kinds."""
    inner = getattr(scheduler, "_schedulers", None)
    if inner is None and isinstance(scheduler, SequentialLR | ChainedScheduler):
        warn_missing(
            "torch",
            f"{type(scheduler).__name__}._schedulers",
            "early stopping does not wait for its drops, and it is stepped once an epoch unless "
            "it is given as ts.Schedule(scheduler, every='step')",
        )
    return list(inner or ())


def sequential_milestones(scheduler: SequentialLR) -> list[int] | None:
    """The steps at which `scheduler` moves on to its next inner scheduler; None if unknown."""
    milestones: list[int] | None = getattr(scheduler, "_milestones", None)
    if milestones is None:
        consequence = "early stopping does not wait for its drops"
        warn_missing("torch", "SequentialLR._milestones", consequence)
    return milestones


def write_count(tensor: Tensor) -> int | None:
    """A number that changes whenever `tensor` is written in place; None if unknown."""
    version: int | None = getattr(tensor, "_version", None)
    if version is None:
        consequence = "each step waits for the GPU to read a learning rate that is kept there"
        warn_missing("torch", "Tensor._version", consequence)
    return version


def run_hook_first(handle: RemovableHandle) -> None:
    """Put an optimizer's step hook before the others. torch has no `prepend=` for these."""
    try:
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # type: ignore[union-attr]
    except AttributeError:
        consequence = "proximal L1 and MaxNorm act after the optimizer's other step hooks"
        warn_missing("torch", "RemovableHandle.hooks_dict_ref", consequence)


def children_by_every_name(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """As `named_children`, which lists a child that has two names only once."""
    children = getattr(module, "_modules", None)
    if children is None:
        consequence = "regularizers know a layer that one module holds twice by its first name only"
        warn_missing("torch", "Module._modules", consequence)
        return list(module.named_children())
    return [(name, child) for name, child in children.items() if child is not None]


# torch's one call for a list is faster for small tensors. The loops give the same results.


def add_all(targets: Sequence[Tensor], terms: Sequence[Tensor], alpha: float) -> None:
    """Add `alpha` times each term to its target, in place."""
    if foreach_add := getattr(torch, "_foreach_add_", None):
        foreach_add(targets, terms, alpha=alpha)
        return
    for target, term in zip(targets, terms, strict=True):
        target.add_(term, alpha=alpha)


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> Sequence[Tensor]:
    """Each tensor times `factor`, as new tensors."""
    if foreach_mul := getattr(torch, "_foreach_mul", None):
        return list(foreach_mul(tensors, factor))
    return [tensor * factor for tensor in tensors]


def scaled_signs(tensors: Sequence[Tensor], factor: Tensor | None) -> Sequence[Tensor]:
    """The signs of each tensor, times `factor` if there is one, as new tensors."""
    foreach_sign = getattr(torch, "_foreach_sign", None)
    foreach_mul = getattr(torch, "_foreach_mul_", None)
    if foreach_sign is None or foreach_mul is None:
        return [each.sign() if factor is None else each.sign() * factor for each in tensors]
    signs: Sequence[Tensor] = foreach_sign(tensors)
    if factor is not None:
        foreach_mul(signs, factor)
    return signs


def clamp_all(tensors: Sequence[Tensor], bound: float) -> Sequence[Tensor]:
    """Each tensor clamped to the range from `-bound` to `bound`, as new tensors."""
    clamp_max = getattr(torch, "_foreach_clamp_max", None)
    clamp_min = getattr(torch, "_foreach_clamp_min_", None)
    if clamp_max is None or clamp_min is None:
        return [tensor.clamp(-bound, bound) for tensor in tensors]
    clamped: Sequence[Tensor] = clamp_max(tensors, bound)
    clamp_min(clamped, -bound)
    return clamped
