"""Which parameters, buffers and layers a model has, and going back to those of the best check."""

from itertools import chain
from typing import Any

import torch
from torch import nn

from trackstop.compat import torch as torch_compat
from trackstop.model.unwrap import plain_modules

Shapes = dict[str, tuple[int, ...]]

PRUNED, MASK = "_orig", "_mask"
"""What `torch.nn.utils.prune` appends to the name of a weight, for its two parts."""


class Structure:
    """The members of each of a model's modules as they are now, without their values."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = [_Members(module) for _, module in plain_modules(model)]
        self._shapes = _shapes(model)
        self._tables = [table for each in self._modules for table, _ in each.tables]
        self._look()

    def is_touched(self) -> bool:
        """Whether any member has been added, removed or replaced since this was last asked."""
        if not any(self._empty) and self._seen == list(map(id, chain.from_iterable(self._views))):
            return False
        self._look()
        return True

    def differences(self) -> list[str]:
        """The state-dict keys that have been added, removed or resized."""
        return differing_keys(self._shapes, _shapes(self._model))

    def revert(self) -> None:
        """Give the modules their earlier members. Pruning alone stays: `put_weights` bridges it."""
        if not differing_keys(_unpruned(self._shapes), _unpruned(_shapes(self._model))):
            return
        for module in self._modules:
            module.revert()
        self._look()

    def _look(self) -> None:
        """Prepare `is_touched`, which every check pays for."""
        self._empty = [table for table in self._tables if not table]
        self._views = [table.values() for table in self._tables if table]
        self._seen = list(map(id, chain.from_iterable(self._views)))


def differing_keys(one: Shapes, other: Shapes) -> list[str]:
    """The keys that only one has, or that have two shapes."""
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]


class _Members:
    """One module's class, its members, and the hooks by which torch computes weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._class = module, type(module)
        self.tables = [(table, table.copy()) for table in torch_compat.member_tables(module)]
        self._hooks = {name: _torchs_own(table) for name, table in _hook_tables(module).items()}
        self._shapes = [(each, _shape(each)) for each in module.parameters(recurse=False)]

    def revert(self) -> None:
        self._module.__class__ = self._class
        for table, members in self.tables:
            table.clear()
            table.update(members)
            for name in members:
                vars(self._module).pop(name, None)
        for name, hooks in _hook_tables(self._module).items():
            for key in _torchs_own(hooks):
                del hooks[key]
            hooks.update(self._hooks.get(name, {}))
        for parameter, shape in self._shapes:
            if _shape(parameter) != shape:
                parameter.data, parameter.grad = parameter.new_zeros(shape), None


def _hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    attributes = vars(module).items()
    return {name: value for name, value in attributes if torch_compat.is_hook_table(name, value)}


def _torchs_own(table: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in table.items() if torch_compat.computes_weights(hook)}


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _shapes(model: nn.Module) -> Shapes:
    # Not from `state_dict`, which may be a collective that only some ranks would make.
    shapes = {}
    for name, module in plain_modules(model):
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for key, tensor in {**own, **torch_compat.persistent_buffers(module)}.items():
            if tensor is not None:
                shapes[f"{name}.{key}".lstrip(".")] = _shape(tensor)
    return shapes


def _unpruned(shapes: Shapes) -> Shapes:
    return {
        key.removesuffix(PRUNED): shape
        for key, shape in shapes.items()
        if not (key.endswith(MASK) and key.removesuffix(MASK) + PRUNED in shapes)
    }
