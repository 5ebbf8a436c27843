"""Keeping the weights that validation ran on, when they are swapped out again before the check.

That is what an EMA callback does. Nothing announces it, so the weights are copied when a pass
begins, and the copy is used if they are different at the check.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trackstop.checkpoints.snapshot import Snapshot
from trackstop.checkpoints.weights import plain_tensors
from trackstop.compat.torch import persistent_buffers, write_count
from trackstop.model.unwrap import plain_key, plain_modules, unwrap

# A larger model is copied at its first pass, and later only if it has been seen to be swapped.
_ALWAYS_COPIED_BYTES = 2**24
_SAMPLED_TENSORS = 16
_SAMPLED_VALUES = 16


class WeightSample:
    """A few values of a few of the trained weights, taken without waiting for their device."""

    def __init__(self, model: nn.Module) -> None:
        trained = [each for each in model.parameters() if _is_trained(each)]
        step = max(1, len(trained) // _SAMPLED_TENSORS)
        self.parameters: list[nn.Parameter] = trained[::step] + trained[-1:]
        self.size = sum(each.nbytes for each in trained)
        self._values = [_some_values(each) for each in self.parameters]
        self._stamp = self._take_stamp()

    def is_touched(self) -> bool:
        """Whether the weights have been written since this was last asked. It never waits."""
        before, self._stamp = self._stamp, self._take_stamp()
        return before != self._stamp

    def is_current(self) -> bool:
        """Whether the model holds the same values again, or still."""
        pairs = zip(self._values, map(_some_values, self.parameters), strict=True)
        return all(torch.equal(old.to(new.device), new) for old, new in pairs)

    def _take_stamp(self) -> list[object]:
        # A write through `.data` is not counted, so values are read where that costs nothing.
        return [
            _some_values(each).tolist() if each.is_cpu else (each.data_ptr(), write_count(each))
            for each in self.parameters[-2:]
        ]


class ValidatedWeights:
    """A copy of the trained weights and the buffers of `model`, from the start of a pass.

    Attributes:
        is_swapped: Whether the script has been seen to change the weights before its check.
    """

    def __init__(self, model: nn.Module) -> None:
        self.is_swapped = False
        self._model = model
        self._snapshot: Snapshot | None = None
        self._is_first = True
        self._is_small = self._holds_copy = False

    def begin_pass(self, sample: WeightSample, *, is_likely: bool) -> None:
        """Copy the weights if they are swapped, or any two hold: first check, small, `is_likely`.

        A pass `is_likely` to end in a check unless the script makes such calls at every step.
        """
        self._is_small = sample.size <= _ALWAYS_COPIED_BYTES
        reasons = self._is_first + self._is_small + is_likely
        self._holds_copy = self.is_swapped or reasons >= 2
        if self._holds_copy:
            self._snapshot = self._snapshot or Snapshot()
            self._snapshot.take(plain_tensors(_changing_state(self._model)))

    def reader(self) -> Callable[[], dict[str, Any]] | None:
        """What reads the copy until the next pass begins; None if this pass was not copied."""
        return self._snapshot.state if self._snapshot and self._holds_copy else None

    def end_pass(self) -> None:
        """Free the copy of a large model that nobody swaps."""
        self._is_first = self._is_first and self._snapshot is None
        self._holds_copy = False
        if not (self.is_swapped or self._is_small):
            self._snapshot = None


def _is_trained(parameter: Tensor) -> bool:
    ordinary = type(parameter) is nn.Parameter and not parameter.is_meta
    return ordinary and parameter.requires_grad and parameter.numel() > 0


def _some_values(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    while values.ndim > 1 and not values.is_contiguous():
        values = values[0]
    values = values.reshape(-1)
    return values[:: max(1, len(values) // _SAMPLED_VALUES)].nan_to_num()


def _changing_state(model: nn.Module) -> dict[str, Any]:
    parameters = unwrap(model).named_parameters(remove_duplicate=False)
    state: dict[str, Any] = {plain_key(name): p for name, p in parameters if _is_trained(p)}
    for name, module in plain_modules(model):
        for key, buffer in persistent_buffers(module).items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                state[f"{name}.{key}".lstrip(".")] = buffer
    return state
