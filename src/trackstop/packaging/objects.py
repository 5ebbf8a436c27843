"""Arguments that are objects around tensors, such as a batch of graphs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trackstop.packaging.loader import Tensors


class CopiedObject(TorchFunctionMode):
    """A copy of an argument, from which others are made around other tensors.

    Args:
        value: The argument.
        name: Its name.
        add_input: Takes a tensor that is found in it, and returns its name as an input.
    """

    def __init__(self, value: object, name: str, add_input: Callable[[torch.Tensor], str]) -> None:
        super().__init__()
        self._name, self._add_input = name, add_input
        self._placeholders: Tensors = {}
        with self:
            self._copy = copy.deepcopy(value)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        name = self._add_input(args[0].detach())
        return self._placeholders.setdefault(name, torch.empty(0))

    def __call__(self, tensors: Tensors) -> object:
        filled = {id(each): tensors[name] for name, each in self._placeholders.items()}
        return copy.deepcopy(self._copy, filled)

    def __str__(self) -> str:
        return self._name
