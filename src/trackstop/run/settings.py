"""The settings of rules, schedulers and optimizers, as params."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from trackstop.controllers.decay import Schedule
from trackstop.controllers.stopping import AllOf
from trackstop.optim import schedulers
from trackstop.optim.optimizers import is_optimizer, layers

Settings = dict[str, object]

# For each optimizer, its settings when a run began and when it ended.
_before_and_after: WeakKeyDictionary[Optimizer, tuple[Settings, Settings]] = WeakKeyDictionary()


def describe(option: str, items: Sequence[Any]) -> Settings:
    """`stop` names the first item and `stop.patience` is its setting; the next is `stop.1`."""
    params: Settings = {}
    for index, item in enumerate(items):
        key = f"{option}.{index}" if index else option
        settings: Mapping[str, object] = {}
        if isinstance(item, Schedule):
            settings = {"every": item.every, **schedulers.settings_of(item.scheduler)}
            item = item.scheduler
        elif isinstance(item, AllOf):
            settings = describe("rule", item.rules)
        elif is_optimizer(item):
            settings = _initial_settings(item)
        elif dataclasses.is_dataclass(item):
            settings = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        params[key] = type(item).__name__
        params |= {f"{key}.{name}": value for name, value in settings.items() if value is not None}
    return params


@contextmanager
def remembering_initial(optimizer: Optimizer) -> Iterator[None]:
    """Span a run, so that a notebook's cell has the same params when it is run again."""
    before = _initial_settings(optimizer)
    try:
        yield
    finally:
        _before_and_after[optimizer] = before, _settings(optimizer)


def _initial_settings(optimizer: Optimizer) -> Settings:
    """An optimizer's settings, without what an earlier run in this process has made of them."""
    now = _settings(optimizer)
    before, after = _before_and_after.get(optimizer, (now, now))
    return before if now == after else now


def _settings(optimizer: Optimizer) -> Settings:
    """The first group's, and where a later one differs, `group1.lr` and the like."""
    settings: Settings = {}
    names = {name: None for each in layers(optimizer) for name in getattr(each, "defaults", ())}
    for index, group in enumerate(optimizer.param_groups):
        for name in names:
            value = _plain(group.get(f"initial_{name}", group.get(name)))
            if index == 0 or value != settings[name]:
                settings[f"group{index}.{name}" if index else name] = value
    return settings


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return f"{value.item():.7g}" if value.numel() == 1 else value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value
