"""Noticing that a script has loaded other weights, which the average must not be mixed with."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from trackstop.model.hooks import hide_from_copies
from trackstop.model.shards import local, widened
from trackstop.model.unwrap import plain_modules
from trackstop.optim.average_tensors import has_plain_values


class LoadWatch:
    """Finds the tensors that `load_state_dict`, on the model or a part of it, has changed.

    A script that loads other weights to score them, and then its own again, has changed none.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # By each tensor's id: its norm before the first load, and after the latest.
        self._before: dict[int, float] = {}
        self._after: dict[int, float] = {}

    def attach(self, undo: ExitStack) -> None:
        """Install the hooks; closing `undo` removes them."""
        for _, module in plain_modules(self._model):
            if _own_tensors(module):
                before = module.register_load_state_dict_pre_hook(self._before_load)
                after = module.register_load_state_dict_post_hook(self._after_load)
                hide_from_copies(before, undo, is_forward_hook=False)
                hide_from_copies(after, undo, is_forward_hook=False)

    def take(self) -> set[int]:
        """The ids of the tensors that loads have changed since this was last called."""
        changed = {key for key, norm in self._after.items() if norm != self._before.get(key)}
        self._before, self._after = {}, {}
        return changed

    def _before_load(self, module: nn.Module, *_: object) -> None:
        for key, norm in _norms(module).items():
            self._before.setdefault(key, norm)

    def _after_load(self, module: nn.Module, *_: object) -> None:
        self._after.update(_norms(module))


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


@torch.no_grad()
def _norms(module: nn.Module) -> dict[int, float]:
    tensors = [each for each in _own_tensors(module) if has_plain_values(each) and not each.is_meta]
    return {
        id(each): torch.linalg.vector_norm(widened(local(each)).nan_to_num(0, 0, 0)).item()
        for each in tensors
    }
