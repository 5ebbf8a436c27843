"""Learning a model's inputs from the calls that the user's own loop makes."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from trackstop.compat.torch import in_fake_mode
from trackstop.model.observer import CallObserver, ObservedCall
from trackstop.packaging.call import Call, Varying, capture

_log = logging.getLogger("trackstop")


class InputRecorder:
    """Copies the first training call and the first validation call that `observer` reports.

    Args:
        forward: The method whose parameters name the inputs.
        observer: The observer to subscribe to.
    """

    def __init__(self, forward: Callable[..., object], observer: CallObserver) -> None:
        self.wants_training_calls = True
        self._forward = forward
        self._observer = observer
        self._training: Call | None = None
        self._validation: Call | None = None
        # Number arguments of validation calls, by position or keyword.
        self._first_numbers: dict[int | str, float] = {}
        self._varying: set[int | str] = set()
        observer.subscribe_to_inputs(self)

    def best_call(self) -> Call | None:
        """The validation call, unless the training call has fewer arguments that cannot be served.

        Validation by `generate` passes caches, which a served model is never given.
        """
        self._observer.report_compiled_calls()
        calls = [call for call in (self._validation, self._training) if call]
        return min(calls, key=lambda call: len(call.omitted), default=None)

    def on_call(self, call: ObservedCall) -> None:
        """Copy the first call of each kind, and any in which a number first changes."""
        if call.training:
            self._training = self._copy(call.args, call.kwargs)
            self.wants_training_calls = self._training is None
            return
        found_varying = not call.compiled and self._find_varying_numbers(call)
        if found_varying or self._validation is None:
            args = tuple(self._marked(index, value) for index, value in enumerate(call.args))
            kwargs = {name: self._marked(name, value) for name, value in call.kwargs.items()}
            self._validation = self._copy(args, kwargs)

    def _find_varying_numbers(self, call: ObservedCall) -> bool:
        """Note the numbers that have changed, such as the epoch. Return whether any is new."""
        known = len(self._varying)
        arguments: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
        for key, value in arguments:
            if type(value) in (int, float) and self._first_numbers.setdefault(key, value) != value:
                self._varying.add(key)
        return len(self._varying) > known

    def _marked(self, key: int | str, value: Any) -> object:
        return Varying(value) if key in self._varying else value

    def _copy(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """A copy of the call, or None if its tensors have no values; a later call will do."""
        if torch.jit.is_tracing() or in_fake_mode():  # type: ignore[attr-defined, no-untyped-call]
            return None
        try:
            with torch.inference_mode(False):
                call = capture(self._forward, args, kwargs)
            for tensor in call.tensors.values():
                tensor.data_ptr()  # Raises under vmap.
        except Exception:  # The user's objects can raise anything, and training must go on.
            _log.debug("trackstop: a call of the model could not be copied.", exc_info=True)
            return None
        return call
