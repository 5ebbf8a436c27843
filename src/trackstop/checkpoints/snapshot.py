"""A copy of some state as it was at one moment, in buffers that the next copy reuses."""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trackstop.checkpoints import gpu
from trackstop.checkpoints.statefile import Tensors, form_of, identity, on_host, pack, unpack
from trackstop.compat.torch import copy_all
from trackstop.system.free_memory import available_bytes

# New buffers take at most this share of the free memory, since training needs more than a check.
_MEMORY_SHARE = 0.5
_NEGLIGIBLE_BYTES = 2**24


class Snapshot:
    """The loop pays for one copy; whoever reads the snapshot pays for anything further.

    CUDA tensors are copied in stream order, so later steps cannot tear them: on the device if it
    has room to spare, to be moved by the reader, and otherwise straight to pinned memory.
    """

    def __init__(self) -> None:
        self.tree: object = None
        self._names: list[str] = []
        # A tensor's place is its index in `_names`; tied tensors share the first one's place.
        self._places: list[int] = []
        self._forms: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._places_by_device: dict[torch.device, list[int]] = {}
        self._buffers: dict[int, torch.Tensor] = {}
        self._in_flight: list[tuple[torch.cuda.Event, list[int], list[torch.Tensor]]] = []
        self._lock = threading.Lock()

    @torch.inference_mode(False)  # Buffers made in inference mode could not be reused outside it.
    @torch.no_grad()
    def take(self, state: object) -> None:
        """Copy `state`. Tied tensors are copied once.

        Raises:
            MemoryError: There is no room for the copy. What the snapshot held is lost.
        """
        tensors: Tensors = {}
        self.tree = pack(state, tensors)
        self._names, self._in_flight = list(tensors), []
        live = list(tensors.values())
        self._plan(live)
        self._require_room(live)
        for device, places in self._places_by_device.items():
            sources = [live[place] for place in places]
            if not gpu.holds(device):
                copy_all(self._buffers_for(places, sources), sources)
                continue
            staged = gpu.copy_on_device(sources)
            if not staged:
                copy_all(self._buffers_for(places, sources), sources, non_blocking=True)
            self._in_flight.append((gpu.mark(device), places, staged))

    @classmethod
    def without_copy(cls, state: object) -> "Snapshot":
        """One that is made of the live tensors, and so is valid only until they change."""
        snapshot = cls()
        tensors: Tensors = {}
        snapshot.tree = pack(state, tensors)
        snapshot._names, snapshot._places = list(tensors), list(range(len(tensors)))
        snapshot._buffers = dict(enumerate(on_host(tensors).values()))
        return snapshot

    def reserve(self, state: object, wanted: Callable[[], bool]) -> None:
        """Make the buffers for the CPU tensors of `state`, for as long as they are `wanted`.

        Memory that is touched for the first time takes many times as long to fill.
        """
        tensors: Tensors = {}
        pack(state, tensors)
        self._plan(live := list(tensors.values()))
        self._require_room(live)
        for place in self._places_by_device.get(torch.device("cpu"), []):
            if not wanted():
                return
            (buffer,) = self._buffers_for([place], [live[place]])
            # Not with torch, which would start a second team of threads for this one.
            ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)

    @torch.inference_mode(False)
    def tensors(self) -> Tensors:
        """The copies on the CPU, valid until the next `take`. Any thread may ask."""
        with self._lock:
            while self._in_flight:
                copied, places, staged = self._in_flight[-1]
                copied.synchronize()
                if staged:
                    gpu.copy_to_host(self._buffers_for(places, staged), staged)
                self._in_flight.pop()
        return {
            name: self._buffers[place]
            for name, place in zip(self._names, self._places, strict=True)
        }

    def state(self) -> Any:
        """The state as it was, made of the tensors that `tensors` gives."""
        return unpack(self.tree, self.tensors())

    def _plan(self, live: list[torch.Tensor]) -> None:
        """Find the ties and the devices, and give up the buffers that no longer fit."""
        forms = list(map(form_of, live))
        if forms != self._forms:
            pairs = enumerate(zip(forms, self._forms, strict=False))
            fitting = {at for at, (new, old) in pairs if new == old}
            self._buffers = {at: self._buffers[at] for at in fitting & self._buffers.keys()}
        addresses = list(map(torch.Tensor.data_ptr, live))
        places = list(range(len(live)))
        if len(set(addresses)) < len(live):
            first: dict[object, int] = {}
            identities = map(identity, live)
            places = [first.setdefault(each, at) for at, each in enumerate(identities)]
        if (forms, places) != (self._forms, self._places):
            self._forms, self._places, self._places_by_device = forms, places, defaultdict(list)
            for place in dict.fromkeys(places):
                self._places_by_device[live[place].device].append(place)

    def _require_room(self, live: list[torch.Tensor]) -> None:
        """The system grants memory that it does not have, and kills the process that uses it."""
        missing = sum(live[place].nbytes for place in set(self._places) - self._buffers.keys())
        if missing > _NEGLIGIBLE_BYTES and missing > _MEMORY_SHARE * available_bytes():
            raise MemoryError(f"There is no room for a copy of {missing / 1e6:.0f} MB.")

    def _buffers_for(
        self, places: Sequence[int], like: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        buffers = self._buffers
        for place, tensor in zip(places, like, strict=True):
            if place not in buffers:
                buffers[place] = _allocate(tensor)
        return [buffers[place] for place in places]


def _allocate(like: torch.Tensor) -> torch.Tensor:
    if gpu.holds(like.device) and (buffer := gpu.pinned_like(like)) is not None:
        return buffer
    try:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    except RuntimeError as error:
        raise MemoryError(str(error)) from None
