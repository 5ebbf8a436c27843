"""A run's side of `register=`: learning the model's inputs, then packaging its best weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trackstop.model.observer import CallObserver
from trackstop.packaging.call import Call, CallOutline, from_example
from trackstop.packaging.options import Register
from trackstop.packaging.package import (
    Package,
    package_model,
    require_packageable,
    unknown_inputs_message,
)
from trackstop.packaging.recording import InputRecorder
from trackstop.packaging.replica import served_module

_log = logging.getLogger("trackstop")


class Registration:
    """Exists on rank 0 of a run that has `register=`.

    Raises:
        TrackstopError: The model is of a kind that no format can hold.
    """

    def __init__(self, model: nn.Module, register: Register, observer: CallObserver) -> None:
        require_packageable(model)
        self.name = register.name
        self._model = model
        self._register = register
        self._checked = False
        self._outline: CallOutline | None = None
        self._outlined_call: Call | None = None
        self._example: Call | None = None
        self._recorder: InputRecorder | None = None
        forward = served_module(model).forward
        if register.example is None:
            self._recorder = InputRecorder(forward, observer)
        else:
            self._example = from_example(forward, register.example)

    def missing_inputs(self) -> str | None:
        """A sentence that names the fix if no inputs are known yet, else None."""
        if self._call() or self._outline:
            return None
        return unknown_inputs_message(self._model)

    def after_check(self) -> None:
        """Warn at the first check if the model's inputs are still unknown."""
        if not self._checked and (problem := self.missing_inputs()):
            _log.warning("trackstop: the model cannot be registered so far. %s", problem)
        self._checked = True

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs to know of the inputs, as plain data without their values."""
        call = self._call()
        if call and call is not self._outlined_call:  # An outline reads every value.
            self._outline = call.outline()
            self._outlined_call = call
        return {"version": 1, "inputs": self._outline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the inputs that an earlier process learned, in case this one sees none."""
        self._outline = state["inputs"]

    def package(self, weights: Mapping[str, Any], folder: Path) -> Package:
        """Write the model with `weights` into the new `folder`, and verify it.

        Raises:
            TrackstopError: It cannot be packaged or fails verification; `folder` is removed.
        """
        inputs = self._call() or self._outline
        return package_model(self._model, weights, self._register, folder, inputs=inputs)

    def _call(self) -> Call | None:
        return self._recorder.best_call() if self._recorder else self._example
