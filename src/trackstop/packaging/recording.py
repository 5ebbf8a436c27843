"""Taking the witness from the calls that the user's own loop makes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from trackstop.compat.torch import uncompiled_calls
from trackstop.model.attributes import Attributes, Values, put
from trackstop.model.modes import in_mode
from trackstop.model.observer import ObservedCall
from trackstop.model.unwrap import served_module
from trackstop.packaging.arguments import (
    Arguments,
    ArgumentWatch,
    holds_only_settings,
    without_secrets,
)
from trackstop.packaging.call import Call, capture
from trackstop.packaging.comparison import in_model_precision
from trackstop.packaging.outline import CallOutline, outline_of
from trackstop.packaging.runner import state_restored
from trackstop.packaging.witness import Conditions, RandomState, Witness, device_of, sample_outputs

_log = logging.getLogger("trackstop")


@dataclass(frozen=True)
class Recorded:
    """The call to serve, as one check saw it, and the witness if that call was in eval mode."""

    call: Call
    arguments: Arguments | None = None
    witness: Witness | None = None


class CallRecorder:
    """Keeps one call of the validation pass in progress, and the first training call.

    Args:
        model: The tracked model.
        with_outputs: Whether witnesses are wanted. Otherwise one call serves for the whole run.

    Attributes:
        keeps_objects: Whether arguments such as a batch of graphs are copied too.
    """

    def __init__(self, model: nn.Module, *, with_outputs: bool) -> None:
        self.keeps_objects = False
        self._model, self._with_outputs = model, with_outputs
        self._forward = served_module(model).forward
        self._watch = ArgumentWatch(self._forward)
        self._training: Recorded | None = None
        self._current: Recorded | None = None
        self._latest: Recorded | None = None
        self._unchecked: Recorded | None = None  # In eval mode, of a pass that had no check.
        self._fullest: Arguments | None = None
        self._has_plain_validation = False
        self._outlined: tuple[Call, CallOutline | None] | None = None

    @property
    def wants_training_call(self) -> bool:
        """Whether none has been copied yet, and one may be needed."""
        return self._training is None and not self._has_plain_validation

    def add_training_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Copy a call that will be served if validation shows no better one."""
        self._training = self._copy(args, kwargs)

    def begin_pass(self) -> None:
        """Forget the validation calls since the last check."""
        if self._latest or self._training:
            self._unchecked = None
        elif self._current and self._current.witness:
            self._unchecked = replace(self._current, witness=None)
        self._current = self._fullest = None
        self._watch.begin_pass()

    def add(self, call: ObservedCall) -> Callable[[object, Values], None] | None:
        """Look at a call of the pass.

        Returns:
            If it is to be the witness, what to call with its output and with the earlier values
            of the attributes that it wrote.
        """
        arguments, fullest = self._watch.glance(call.args, call.kwargs), self._fullest
        if fullest and arguments.objects < fullest.objects:
            self._watch.begin_pass()
        if fullest is None or arguments.objects <= fullest.objects:
            self._watch.add(arguments)
        if fullest and not arguments.is_fuller_than(fullest):
            return None
        self._fullest = arguments
        if not self._with_outputs and self._latest and self._has_same_settings(arguments):
            self._current = self._latest
            return None
        recorded = self._current = self._copy(call.args, call.kwargs)
        if not (recorded and self._with_outputs and call.eval_mode) or call.compiled:
            return None
        conditions = Conditions.now(self._model)

        def finish(output: object, state: Values) -> None:
            witness = _witness(recorded.call, conditions, output, state)
            self._current = replace(recorded, witness=witness)

        return finish

    def end_pass(self) -> Recorded | None:
        """The call to serve if this check is the best; None if the model has never been called."""
        current = self._current
        if current is None and self._latest is None:
            return self._training or self._unchecked
        if current and current.arguments:
            alternatives = self._watch.end_pass(current.arguments)
            if alternatives != current.call.alternatives:
                current = replace(current, call=replace(current.call, alternatives=alternatives))
            self._latest = replace(current, witness=None)
            if not current.call.omitted:
                self._training, self._has_plain_validation = None, True
        self.begin_pass()
        # Validation by `generate` passes caches, which a served model is never given.
        known = [each for each in (current or self._latest, self._training) if each]
        return min(known, key=lambda each: len(each.call.omitted), default=None)

    def served(self, recorded: Recorded) -> Call:
        """The call of `recorded`, in which the numbers that have differed so far are inputs."""
        if recorded.arguments is None:
            return recorded.call
        return self._watch.with_number_inputs(recorded.call, recorded.arguments)

    def outline(self, recorded: Recorded) -> CallOutline | None:
        """What may be stored of the served call; None if its fixed arguments may be data."""
        if (
            self._outlined is None or self._outlined[0] is not recorded.call
        ):  # It reads every value.
            call = without_secrets(self.served(recorded))
            may_be_stored = self._with_outputs or holds_only_settings(call)
            self._outlined = recorded.call, outline_of(call) if may_be_stored else None
        return self._outlined[1]

    def forget_outputs(self) -> None:
        """The pass ran on other weights than those that its check keeps."""
        if self._current:
            self._current = replace(self._current, witness=None)

    def _has_same_settings(self, arguments: Arguments) -> bool:
        return self._latest is not None and self._latest.arguments == arguments

    def _copy(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recorded | None:
        try:
            with torch.inference_mode(False):
                call = capture(self._forward, args, kwargs, keeps_objects=self.keeps_objects)
            return Recorded(call, self._watch.glance(args, kwargs))
        except Exception:  # The user's objects can raise anything, and training must go on.
            _log.debug("trackstop: a call of the model could not be copied.", exc_info=True)
            return None


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Have the live model in eval mode, and put back its attributes and the random state."""
    module, device = served_module(model), device_of(model)
    with ExitStack() as undo:
        undo.callback(RandomState.now(device).restore, device)
        undo.enter_context(uncompiled_calls())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(in_mode(module, training=False))
        before = Attributes(module)
        try:
            yield
        finally:  # `state_restored` does not look inside attributes.
            written = before.unlike(Attributes(module))
            put(module, {path: value for path, value in written.items() if len(path) > 2})


def make_witness(model: nn.Module, call: Call) -> Witness | None:
    """Call the live model in eval mode, and leave it as it was; None if it refuses `call`."""
    module, device = served_module(model), device_of(model)
    call = call.to(device) if call.from_example else call
    cast = in_model_precision(module, call)
    with borrowed(model):
        for form in (call, cast, replace(cast, gradients=True)):
            # The model's own code may raise anything. Packaging will report it.
            with (
                suppress(Exception),
                state_restored(module),
                torch.set_grad_enabled(form.gradients),
            ):
                conditions = Conditions.now(model)
                output = form.make(module, {k: v.clone() for k, v in form.tensors.items()})
                return _witness(form, conditions, output, {})
    return None


def _witness(call: Call, conditions: Conditions, output: object, state: Values) -> Witness | None:
    if not (outputs := sample_outputs(output)):
        return None
    return Witness(call, conditions, outputs, RandomState.now(conditions.device), state)
