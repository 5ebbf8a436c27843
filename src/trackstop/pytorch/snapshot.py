"""A copy of some state as it was at one moment, in buffers that the next copy reuses."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from trackstop.pytorch.statefile import Tensors, pack, unpack

# A copy stays on a GPU only if this share of the GPU is still free beside two such copies.
_DEVICE_HEADROOM = 0.25


class Snapshot:
    """The loop pays for one copy; whoever reads the snapshot pays for anything further.

    CUDA tensors are copied in stream order, so later steps cannot tear them: on the device if it
    has room to spare, to be moved by the reader, and otherwise straight to pinned memory.
    """

    def __init__(self) -> None:
        self.tree: Any = None
        self._places: dict[str, int] = {}
        self._buffers: dict[int, torch.Tensor] = {}
        self._in_flight: list[tuple[torch.cuda.Event, list[int], list[torch.Tensor]]] = []
        self._lock = threading.Lock()

    @torch.inference_mode(False)  # Buffers made in inference mode could not be reused outside it.
    @torch.no_grad()
    def take(self, state: Any) -> None:
        """Copy `state`. Tied tensors are copied once."""
        tensors: Tensors = {}
        self.tree = pack(state, tensors)
        self._places, self._in_flight = {}, []
        seen: dict[object, int] = {}
        by_device: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            device = tensor.device
            identity = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, device)
            self._places[name] = place = seen.setdefault(identity, len(seen))
            by_device[device][place] = tensor
        for device, group in by_device.items():
            places, sources = list(group), list(group.values())
            if device.type != "cuda":
                torch._foreach_copy_(self._reuse(places, sources), sources)
                continue
            staged = _copy_on_device(sources)
            if not staged:
                torch._foreach_copy_(self._reuse(places, sources), sources, non_blocking=True)
            copied = torch.cuda.Event(blocking=True)
            copied.record(torch.cuda.current_stream(device))
            self._in_flight.append((copied, places, staged))

    @torch.inference_mode(False)
    def tensors(self) -> Tensors:
        """The copies on the CPU, valid until the next `take`. Any thread may ask."""
        with self._lock:
            while self._in_flight:
                copied, places, staged = self._in_flight[-1]
                copied.synchronize()
                if staged:
                    with torch.cuda.stream(stream := torch.cuda.Stream(staged[0].device)):
                        torch._foreach_copy_(self._reuse(places, staged), staged, non_blocking=True)
                        stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
                self._in_flight.pop()
        return {name: self._buffers[place] for name, place in self._places.items()}

    def state(self) -> Any:
        """The state as it was, made of the tensors that `tensors` gives."""
        return unpack(self.tree, self.tensors())

    def _reuse(self, places: Sequence[int], like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for place, tensor in zip(places, like, strict=True):
            buffer = self._buffers.get(place)
            if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
                self._buffers[place] = _allocate(tensor)
        return [self._buffers[place] for place in places]


def _allocate(like: torch.Tensor) -> torch.Tensor:
    if like.is_cuda:
        with suppress(RuntimeError):  # The system limits how much can be pinned.
            return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def _copy_on_device(sources: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies on the sources' GPU; none if training, at its peak so far, might need the room."""
    device, size = sources[0].device, sum(source.nbytes for source in sources)
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    spare = free + stats["reserved_bytes"]["all"]["current"]
    spare -= stats["allocated_bytes"]["all"]["peak"]
    if spare < 2 * size + _DEVICE_HEADROOM * total:
        return []
    try:
        copies = [torch.empty_like(s, memory_format=torch.contiguous_format) for s in sources]
    except torch.OutOfMemoryError:
        return []
    torch._foreach_copy_(copies, sources)
    return copies
