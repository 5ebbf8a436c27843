"""A run's side of `register=`: learning the model's inputs, then packaging its best weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trackstop.model.observer import CallObserver
from trackstop.packaging.options import Register
from trackstop.packaging.packager import Package, Packager

_log = logging.getLogger("trackstop")


class Registration:
    """Exists on rank 0 of a run that has `register=`."""

    def __init__(self, model: nn.Module, register: Register, observer: CallObserver) -> None:
        self.name = register.name
        self._packager = Packager(model, register)
        observer.hooks.callback(self._packager.close)
        self._checked = False

    def after_check(self) -> None:
        """Warn at the first check if the model's inputs are still unknown."""
        if not self._checked and (problem := self._packager.missing_inputs()):
            _log.warning("trackstop: the model cannot be registered so far. %s", problem)
        self._checked = True

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs to know of the inputs, as plain data without their values."""
        return self._packager.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Undo `state_dict`."""
        self._packager.load_state_dict(state)

    def package(self, weights: Mapping[str, Any], folder: Path) -> Package:
        """Write the model with `weights` into the new `folder`, and verify it."""
        return self._packager.package(weights, folder)
