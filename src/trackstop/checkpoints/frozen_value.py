"""One frozen weight in the live model, and the ways to tell whether it has changed."""

import ctypes
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from trackstop.checkpoints import statefile
from trackstop.compat.torch import write_count
from trackstop.errors import TrackstopError

_SAMPLED_WORDS = 16


class FrozenValue:
    """An entry of a state dict: a tensor, or the dict of those inside a quantized one.

    Attributes:
        value: The entry.
        size: Its bytes.
        addresses: Where its tensors lay when this was made.
        is_on_cpu: Whether all of them are on the CPU.

    Raises:
        TrackstopError: Its tensors have no memory that can be read.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._live: statefile.Tensors = {}
        self._tree = statefile.pack(value, self._live)
        # These keep the memory, even if the parameter is given another.
        self._tensors = {name: each.detach() for name, each in self._live.items()}
        tensors = list(self._tensors.values())
        if any(each.numel() and not each.data_ptr() for each in tensors):
            raise TrackstopError("A frozen tensor has no memory of its own.")
        self.size = sum(each.nbytes for each in tensors)
        self.addresses = tuple(map(statefile.identity, tensors))
        self.is_on_cpu = all(each.is_cpu for each in tensors)
        self._samples = [_some_words(each) for each in tensors if each.is_cpu and each.numel()]
        self._stamp = _stamp(self._live)
        self._sampled = [sample.tobytes() for sample in self._samples]

    def is_as_it_was(self) -> bool:
        """Whether no write has been counted, or shows in a few of its values."""
        return self._has_stamp(self._live)

    def is_still(self, value: Any) -> bool:
        """The same, given what the state dict holds under its key now."""
        if value is self.value and type(value) is torch.nn.Parameter:
            return self.is_as_it_was()
        tensors: statefile.Tensors = {}
        return statefile.pack(value, tensors) == self._tree and self._has_stamp(tensors)

    def digest(self) -> str:
        """A digest of all its values. It depends on whether they are on the CPU."""
        whole = xxhash.xxh3_64(repr(self._tree).encode())
        for tensor in self._tensors.values():
            whole.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            dense = tensor.contiguous()
            whole.update(statefile.digest(dense) if dense.is_cpu else _digest_on_device(dense))
        return whole.hexdigest()

    def as_read(self) -> Any:
        """The value as reading it from a file would give it, but without a copy on the CPU."""
        return statefile.unpack(self._tree, statefile.on_host(self._tensors))

    def copy(self) -> Any:
        """The same in memory of its own."""
        on_host = statefile.on_host(self._tensors)
        return statefile.unpack(self._tree, {name: each.clone() for name, each in on_host.items()})

    def _has_stamp(self, tensors: statefile.Tensors) -> bool:
        if _stamp(tensors) != self._stamp:  # Then the sampled memory may have been freed.
            return False
        return [sample.tobytes() for sample in self._samples] == self._sampled


def _stamp(tensors: statefile.Tensors) -> list[object]:
    return [
        (
            each.data_ptr(),
            each.shape,
            each.stride(),
            None if each.is_inference() else write_count(each),
        )
        for each in tensors.values()
    ]


def _some_words(tensor: Tensor) -> "np.ndarray[Any, Any]":
    """A view of evenly spaced pieces of a CPU tensor's memory."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    width = tensor.element_size()
    memory = (ctypes.c_char * ((last + 1) * width)).from_address(tensor.data_ptr())
    words = np.frombuffer(memoryview(memory), dtype=f"V{width}")
    return words[:: max(1, last // (_SAMPLED_WORDS - 1))]


def _digest_on_device(tensor: Tensor) -> bytes:
    """Sums along both sides of the bytes as a table, which also shows rows that change places."""
    data = tensor.reshape(-1).view(torch.uint8)
    is_aligned = data.storage_offset() % 8 == 0
    in_table = len(data) // 4096 * 4096 if is_aligned else 0
    table = data[:in_table].view(torch.int64).view(-1, 512) if in_table else data[:0].view(0, 1)
    parts = table.sum(0), table.sum(1), data[in_table:]
    return b"".join(statefile.digest(part.cpu()) for part in parts)
