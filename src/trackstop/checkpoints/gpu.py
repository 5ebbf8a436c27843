"""Getting copies off a CUDA GPU without making it wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trackstop.compat.torch import copy_all, free_pinned_memory

# A copy stays on a GPU only if this share of the GPU is still free beside two such copies.
_HEADROOM = 0.25


def holds(device: torch.device) -> bool:
    """Whether tensors there are copied in the order of a stream."""
    return device.type == "cuda"


def mark(device: torch.device) -> torch.cuda.Event:
    """An event that passes once the work that has been queued so far is done."""
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


def pinned_like(tensor: Tensor) -> Tensor | None:
    """A buffer to which the GPU can copy by itself; None if the system pins no more."""
    try:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    except RuntimeError:
        return None


def release_pinned() -> None:
    """Give the buffers that are no longer used back to the system. torch would keep them."""
    if torch.cuda.is_initialized():
        free_pinned_memory()


def copy_on_device(sources: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the sources' GPU; none if training, at its peak so far, might need the room."""
    if not _has_room(sources[0].device, 2 * sum(source.nbytes for source in sources)):
        return []
    try:
        copies = [torch.empty_like(s, memory_format=torch.contiguous_format) for s in sources]
    except torch.OutOfMemoryError:
        return []
    copy_all(copies, sources)
    return copies


def copy_to_host(buffers: Sequence[Tensor], staged: Sequence[Tensor]) -> None:
    """From any thread, and on a stream that training does not use."""
    stream = torch.cuda.Stream(staged[0].device)
    # This thread's own device is GPU 0, on which no context must be made.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        copy_all(buffers, staged, non_blocking=True)
        stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


def _has_room(device: torch.device, size: int) -> bool:
    try:
        free, total = torch.cuda.mem_get_info(device)
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        reserved = statistics["reserved_bytes"]["all"]["current"]
        peak = statistics["allocated_bytes"]["all"]["peak"]
    except (RuntimeError, KeyError):  # An allocator that is plugged in keeps no statistics.
        return False
    return bool(free + reserved - peak >= size + _HEADROOM * total)
