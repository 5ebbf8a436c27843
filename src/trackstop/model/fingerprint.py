"""A digest of the validation inputs that depends on neither batch size nor order.

Each row is hashed on its own device, and the hashes are added up. Zeros add nothing, so padding
does not count. The sum is first read at the check, whose metric has already waited for the device.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_MODULUS = 2**64
_ODD = 0x2545F4914F6CDD1D
_IGNORED_LABEL = -100
_DIFFERS = "differs"


class Share(NamedTuple):
    """One rank's part. Both are linear, so that the ranks may divide the rows anew at each pass.

    Attributes:
        first: The sum of the first pass; None if no pass was seen.
        drift: A weighted sum of how much each later pass differed from it.
    """

    first: int | None = None
    drift: int = 0


class Fingerprint:
    """Adds up the rows of each validation pass of `model`."""

    def __init__(self, model: nn.Module) -> None:
        self.share = Share()
        self._sums: dict[torch.device, Tensor] = {}
        self._passes = 0
        self._before_resume: str | None = None
        # Where the batch may be the second axis, values count without their places.
        self._by_rows = all(getattr(each, "batch_first", True) for each in model.modules())

    def add(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Count the rows of one call."""
        tensors = list(_tensors([*args, kwargs]))
        if not tensors:
            return
        if not self._by_rows:
            hashes = [_bits(tensors[0][1]).long()]
        elif args and _is_list_of_samples(args[0]):
            hashes = [_hash_rows(each[None]) for _, each in _tensors(args[0])]
        else:
            hashes = [_hash_inputs(tensors)]
        for each in hashes:
            total = _scramble(each + self._by_rows).sum()  # A row of zeros counts too.
            earlier = self._sums.get(total.device)
            self._sums[total.device] = total if earlier is None else earlier + total

    def discard_pass(self) -> None:
        """The calls so far were no validation."""
        self._sums = {}

    def end_pass(self) -> None:
        """The calls so far were one whole validation."""
        if not self._sums:
            return
        total, self._sums = sum(map(int, self._sums.values())) % _MODULUS, {}
        self._passes += 1
        first = total if self.share.first is None else self.share.first
        weight = pow(_ODD, self._passes, _MODULUS)
        self.share = Share(first, (self.share.drift + weight * (total - first)) % _MODULUS)

    def digest(self, shares: Sequence[Share]) -> str | None:
        """The fingerprint, given every rank's share; None if no pass was seen, or two differed."""
        state = self.state(shares)
        return None if state == _DIFFERS else state

    def state(self, shares: Sequence[Share]) -> str | None:
        """What `resume` takes."""
        # Ranks with equal sums have each validated on all of the data.
        seen = {share for share in shares if share.first is not None}
        if not seen:
            return self._before_resume
        total = sum(share.first or 0 for share in seen) % _MODULUS
        digest = hashlib.sha256(total.to_bytes(8)).hexdigest()[:16]
        drifted = sum(share.drift for share in seen) % _MODULUS != 0
        return _DIFFERS if drifted or self._before_resume not in (None, digest) else digest

    def resume(self, state: str | None) -> None:
        """Take account of the passes of an earlier process."""
        self._before_resume = state


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested and value.ndim and value.numel():
            yield name, value.detach()
    elif isinstance(value, Mapping):
        for key in sorted(value, key=lambda key: ("input" not in str(key), str(key))):
            yield from _tensors(value[key], str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, str | int | float):
                yield from _tensors(item, name)
    elif dataclasses.is_dataclass(value):
        yield from _tensors(getattr(value, "__dict__", {}))


def _is_list_of_samples(value: object) -> bool:
    """As a detector's images are. A batch of several fields is a list too, but of unlike ones."""
    if not isinstance(value, list) or not all(isinstance(each, Tensor) for each in value):
        return False
    return {each.ndim for each in value} == {3}


def _hash_inputs(tensors: list[tuple[str, Tensor]]) -> Tensor:
    """One hash a row, of the inputs that have as many rows as the first."""
    first = tensors[0][1]
    mask = next((t for name, t in tensors if name == "attention_mask" and t.ndim == 2), None)
    hashes = torch.zeros(len(first), dtype=torch.int64, device=first.device)
    for name, tensor in tensors:
        if len(tensor) != len(first) or tensor.device != first.device:
            continue
        if "mask" in name and tensor is not first:  # It says where the padding is.
            continue
        if tensor.dtype == torch.int64:
            tensor = tensor * (tensor != _IGNORED_LABEL)
        if mask is not None and (mask.shape, mask.device) == (tensor.shape, tensor.device):
            # Padding becomes zeros, on the right, whichever side it was on.
            order = (mask == 0).to(torch.int8).argsort(dim=1, stable=True)
            tensor = (tensor * (mask != 0)).gather(1, order)
        hashes = _scramble(hashes) + _hash_rows(tensor)
    return hashes


def _hash_rows(tensor: Tensor) -> Tensor:
    hashes = _bits(tensor)
    while hashes.ndim > 1:
        hashes = hashes.mul_(_weights(hashes.shape[-1], hashes.device)).sum(-1, dtype=torch.int32)
        hashes ^= hashes >> 15
    return hashes.long()


def _bits(tensor: Tensor) -> Tensor:
    """A new int32 tensor of the values' bits, with the high ones folded into the low."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    bits = tensor.float().view(torch.int32) if tensor.is_floating_point() else tensor.int()
    return (bits >> 16).bitwise_xor_(bits)


@lru_cache(maxsize=64)
def _weights(length: int, device: torch.device) -> Tensor:
    """An odd number for each place on an axis, the same whatever its length."""
    return (_scramble(torch.arange(1, length + 1, device=device)) | 1).int()


def _scramble(numbers: Tensor) -> Tensor:
    """Mix the bits of int64 numbers, with wrapping arithmetic. Zero stays zero."""
    numbers = numbers * _ODD
    numbers = (numbers ^ (numbers >> 29)) * _ODD
    return numbers ^ (numbers >> 32)
