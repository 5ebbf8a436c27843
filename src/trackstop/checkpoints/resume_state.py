"""What a resume state holds: collecting it from the user's objects, and putting it back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.optim import Optimizer

from trackstop.checkpoints import statefile
from trackstop.checkpoints.extras import (
    Extra,
    extra_state,
    load_extras,
    load_optimizer,
    optimizer_state,
)
from trackstop.checkpoints.files import Checkpoint, FrozenLinks, read_header
from trackstop.checkpoints.randomness import random_state, set_random_state
from trackstop.checkpoints.weights import put_weights, weights_of

FrozenReader = Callable[[FrozenLinks], Mapping[str, Any]]


@dataclass(frozen=True)
class ResumeState:
    """A resume state as one rank has read it.

    Attributes:
        format: The version of the stored format.
        own: What this rank saved, or another if there are more ranks than before.
        common: The part that holds the model and the optimizers.
        is_own: Whether `own` really is this rank's.
    """

    format: int
    own: Mapping[str, Any]
    common: Mapping[str, Any]
    is_own: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint, rank: int, frozen: FrozenReader) -> Self:
        """Read the files that `rank` needs."""
        files = checkpoint.files()
        file = files[rank % len(files)]
        own = common = statefile.read(file)
        if "model" not in own:
            file, common = files[0], statefile.read(files[0])
        header = read_header(file)
        common["model"] |= frozen(header.get("frozen", {}))
        state = cls(header["format"], own, common, rank < len(files))
        return state.of_rank(rank) if "other_ranks" in common else state

    def of_rank(self, rank: int) -> Self:
        """Given rank 0's state, which holds those of the others: that of `rank`."""
        parts = [self.common, *self.common.get("other_ranks", [])]
        return replace(self, own=parts[rank % len(parts)], is_own=rank < len(parts))

    @property
    def progress(self) -> Mapping[str, Any]:
        """The run's own counters, as they were stored."""
        progress: Mapping[str, Any] = self.own["progress"]
        return progress


@dataclass(frozen=True)
class TrainedObjects:
    """The user's objects whose state is saved: the model, its optimizers, and those of `state=`."""

    model: torch.nn.Module
    optimizers: Sequence[Optimizer]
    extras: Mapping[str, Extra]

    def count_unsaved_parameters(self) -> int:
        """How many tensors the optimizers train that are in neither the model nor an extra."""
        saved_ids = {id(parameter) for parameter in self.model.parameters()}
        # Other objects show their parameters only as the tensors of their state.
        tensors: statefile.Tensors = {}
        for name, extra in self.extras.items():
            if hasattr(extra, "parameters"):
                saved_ids |= {id(parameter) for parameter in extra.parameters()}
            else:
                statefile.pack(extra_state({name: extra}), tensors)
        saved_addresses = {tensor.data_ptr() for tensor in tensors.values()}
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        others = [each for group in groups for each in group["params"] if id(each) not in saved_ids]
        return len([each for each in others if each.data_ptr() not in saved_addresses])

    def collect(self, progress: Mapping[str, object], *, with_model: bool) -> dict[str, Any]:
        """One rank's part of a resume state. It refers to the live tensors."""
        parameters = list(self.model.parameters())
        state: dict[str, Any] = {
            "progress": progress,
            "random": random_state(parameters),
            "extras": extra_state(self.extras),
        }
        if with_model:
            state["model"] = weights_of(self.model)
            state["trainable"] = np.array([parameter.requires_grad for parameter in parameters])
            state["optimizers"] = [optimizer_state(each, parameters) for each in self.optimizers]
        return state

    def restore(self, state: ResumeState, *, provisional: bool) -> None:
        """Undo `collect`.

        A `provisional` restore is followed by another when the script reaches its loop. Until
        then the script may thaw layers and add parameter groups itself, so those are left to it.
        """
        put_weights(self.model, state.common["model"])
        parameters = list(self.model.parameters())
        if not provisional:
            for parameter, trainable in zip(parameters, state.common["trainable"], strict=True):
                parameter.requires_grad_(bool(trainable))
        for optimizer, saved in zip(self.optimizers, state.common["optimizers"], strict=True):
            same_groups = len(optimizer.param_groups) == len(saved["state"]["param_groups"])
            if same_groups or not provisional:
                load_optimizer(optimizer, saved, parameters)
        load_extras(self.extras, state.own["extras"])
        if state.is_own:
            set_random_state(state.own["random"], parameters)
