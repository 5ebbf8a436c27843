"""Keeping the weights that validation ran on, when they are swapped out again before the check.

That is what an EMA callback does. Nothing announces it, so the weights are copied when a pass
begins, and the copy is used if they are different at the check.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trackstop.checkpoints.snapshot import Snapshot
from trackstop.checkpoints.weights import plain_tensors
from trackstop.compat.torch import persistent_buffers, write_count
from trackstop.model.unwrap import plain_key, plain_modules, unwrap

# A larger model is copied at its first pass, and later only if it has been seen to be swapped.
_ALWAYS_COPIED_BYTES = 2**24
_SAMPLED_TENSORS = 16
_SAMPLED_VALUES = 16


class TrainedWeights:
    """Finds the weights of `model` that may change: all but those that stay frozen.

    What stands in for a weight during validation, as under `functional_call`, has no gradient
    either. So a weight is frozen only if it is the very tensor that was frozen at the start.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._frozen = WeakIdKeyDictionary(
            {p: True for p in model.parameters() if not p.requires_grad}
        )

    def __call__(self) -> dict[str, Tensor]:
        """The present ones, by their plain names."""
        return {
            plain_key(name): each
            for name, each in unwrap(self.model).named_parameters(remove_duplicate=False)
            if _is_ordinary(each) and (each.requires_grad or each not in self._frozen)
        }


class WeightSample:
    """A few values of a few of the trained weights, taken without waiting for their device."""

    def __init__(self, trained: TrainedWeights) -> None:
        self._trained = trained
        weights = list(trained().items())
        step = max(1, len(weights) // _SAMPLED_TENSORS)
        sampled = dict(weights[::step] + weights[-1:])
        self.parameters = list(sampled.values())
        self.size = sum(each.nbytes for _, each in weights)
        self.values = {name: _some_values(each) for name, each in sampled.items()}
        self._stamp = self._take_stamp()

    def is_touched(self) -> bool:
        """Whether the weights have been written since this was last asked. It never waits."""
        before, self._stamp = self._stamp, self._take_stamp()
        return before != self._stamp

    def is_current(self) -> bool:
        """Whether the model holds the same values again, or still, wherever it has the weight."""
        now = self._trained()
        pairs = ((old, _some_values(now[name])) for name, old in self.values.items() if name in now)
        return all(torch.equal(old.to(new), new) for old, new in pairs if old.shape == new.shape)

    def equals(self, other: "WeightSample") -> bool:
        """Whether both were taken of the same values."""
        return self.values.keys() == other.values.keys() and all(
            torch.equal(other.values[name].to(each), each) for name, each in self.values.items()
        )

    def _take_stamp(self) -> list[object]:
        # A write through `.data` is not counted, so values are read where that costs nothing.
        return [id(next(self._trained.model.parameters(), None))] + [
            _some_values(each).tolist() if each.is_cpu else (each.data_ptr(), _writes(each))
            for each in self.parameters[-2:]
        ]


class ValidatedWeights:
    """A copy of the trained weights and the buffers of a model, from the start of a pass.

    Attributes:
        is_swapped: Whether the script has been seen to change the weights before its check.
    """

    def __init__(self, trained: TrainedWeights) -> None:
        self.is_swapped = False
        self._trained = trained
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
            try:
                self._snapshot.take(plain_tensors(_changing_state(self._trained)))
            except MemoryError:  # A swap is then noticed and told, as for any pass without a copy.
                self._snapshot, self._holds_copy = None, False

    def reader(self) -> Callable[[], dict[str, Any]] | None:
        """What reads the copy until the next pass begins; None if this pass was not copied."""
        return self._snapshot.state if self._snapshot and self._holds_copy else None

    def end_pass(self) -> None:
        """Free the copy of a large model that nobody swaps."""
        self._is_first = self._is_first and self._snapshot is None
        self._holds_copy = False
        if not (self.is_swapped or self._is_small):
            self._snapshot = None


def _is_ordinary(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and not weight.is_meta and weight.numel() > 0


def _writes(weight: Tensor) -> int | None:
    return None if weight.is_inference() else write_count(weight)


def _some_values(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    while values.ndim > 1 and not values.is_contiguous():
        values = values[0]
    values = values.reshape(-1)
    return values[:: max(1, len(values) // _SAMPLED_VALUES)].nan_to_num()


def _changing_state(trained: TrainedWeights) -> dict[str, Any]:
    state = trained()
    for name, module in plain_modules(trained.model):
        for key, buffer in persistent_buffers(module).items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                state[f"{name}.{key}".lstrip(".")] = buffer
    return state
