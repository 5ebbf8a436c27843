"""Following the model's calls to find each check's validation pass, and what it ran on.

A pass is the calls since the last check, training step or change of weights. Training shows as a
call with gradients or, where the model itself is not called, as a gradient of its weights.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from trackstop.checkpoints.swapped import TrainedWeights, ValidatedWeights, WeightSample
from trackstop.model.attributes import Attributes, Path, Values
from trackstop.model.fingerprint import Fingerprint
from trackstop.model.observer import CallObserver, ObservedCall, OnOutput
from trackstop.model.shards import runs_on_all_ranks
from trackstop.packaging.recording import CallRecorder
from trackstop.run.unseen_validation import LayerWatch
from trackstop.run.validated import Validated

_log = logging.getLogger("trackstop")

# After so many passes that led to no check, the script calls the model in eval mode as it trains.
_FALSE_STARTS = 3

_NO_CALLS = Validated()
_TWO_SETS = (
    "The model was validated with more than one set of weights before this check, and it is not "
    "known which the monitor scores. Call run.check while the model holds those, before "
    "validating the others."
)
_UPDATED = (
    "The weights were changed without gradients between the model's last call in eval mode and "
    "this check, and it is not known which the monitor scores. The check keeps those that the "
    "model holds now. If that call gave the score, call run.check before changing the weights."
)
_SWAPPED_UNEXPECTEDLY = (
    "The weights that were validated had been replaced by the time of their check, and could not "
    "be kept. Those of later checks are; calling run.check before replacing them is always safe."
)
_NOT_THE_AVERAGE = (
    "The model was validated before run.averaged() and not in it, so this check scores and keeps "
    "the training weights, and average= has no effect. Validate inside the block."
)
_SWAPPED_IN_COMPILED_CODE = (
    "The weights that compiled code validated had been replaced by the time of their check, and "
    "could not be kept. Track the compiled model, or call run.check before replacing them."
)


@dataclass
class _Pass:
    eval_mode: bool
    sample: WeightSample | None
    earlier_samples: list[WeightSample]
    hooks: ExitStack = field(default_factory=ExitStack)
    validated: Validated = field(default_factory=Validated)
    calls: int = 0
    has_gradients: bool = False
    watches_gradients: bool = False
    bypassing_sample: WeightSample | None = None  # From a later call of a layer, not the model.


class ValidationWatch:
    """Subscribes to the model's calls, and tells each check what was validated.

    Args:
        model: The tracked model.
        observer: The observer to subscribe to.
        recorder: On rank 0, which keeps calls and weights.

    Attributes:
        fingerprint: That of the passes so far.
        written: The attributes that validation calls have been seen to write.
    """

    def __init__(
        self, model: nn.Module, observer: CallObserver, recorder: CallRecorder | None
    ) -> None:
        self.wants_training_calls = True
        self.fingerprint = Fingerprint(model)
        self.written: set[Path] = set()
        self._model, self._observer, self._recorder = model, observer, recorder
        self._is_sharded = runs_on_all_ranks(model)
        self._trained = TrainedWeights(model)
        self._weights = (
            ValidatedWeights(self._trained) if recorder and not self._is_sharded else None
        )
        self._pass: _Pass | None = None
        self._false_starts = 0
        self._sees_training = self._was_called = self._has_had_gradients = False
        self._sees_model = False  # Whether it has been called outside compiled code.
        self._at_last_check: WeightSample | None = None  # Unknown if that check had no pass.
        self._paused = self._validates_in_eval_mode = self._writes_its_weights = False
        self._was_swapped = False  # Whether the run has put in its average since the last call.
        self._layer_watch: LayerWatch | None = None
        if self._weights:
            self._layer_watch = LayerWatch(
                model, observer, self._on_layer_validation, self._on_layer_training
            )
            with self._never_raising():
                self._at_last_check = WeightSample(self._trained)
        observer.subscribe_to_inputs(self)
        observer.on_close(self._drop_pass)

    def on_call(self, call: ObservedCall) -> OnOutput | None:
        """Take a call into account. Nothing that goes wrong here may end training."""
        if not self._paused:
            self._was_called = True
            with self._never_raising():
                if not (self._sees_model or call.compiled):
                    self._sees_model = True
                    self._watch_layer(during_pass=self._pass is not None)
                if not call.training:
                    return self._on_validation(call)
                self._on_training(call)
        return None

    def note_validation(self) -> None:
        """A framework says that validation is running, although the model may not be called."""
        if not self._paused:
            with self._never_raising():
                self._join_pass(eval_mode=True)

    def note_average(self) -> None:
        """The model now holds its average. If it is called, earlier calls count for nothing."""
        self._was_swapped = True

    def suggest_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take these for a training call, unless one has been seen."""
        self._was_called = True
        if self._recorder and self._recorder.wants_training_call:
            self._recorder.add_training_call(args, kwargs)

    def end_pass(self) -> Validated:
        """A check has come: the calls since the last one were its validation."""
        self._observer.report_compiled_calls()
        current = self._pass
        at_last_check, self._at_last_check = self._at_last_check, None
        if current is None and not self._was_called:
            return _NO_CALLS
        validated = current.validated if current else Validated()
        if current:
            self._validates_in_eval_mode |= current.eval_mode
            if self._observer.misses_calls:
                self.fingerprint.discard_pass()
            self.fingerprint.end_pass()
            self._find_swap(current, at_last_check)
        if self._layer_watch and self._layer_watch.compiled_call_had_other_weights():
            validated.doubt, validated.is_lost = _SWAPPED_IN_COMPILED_CODE, True
        validated.recorded = self._recorder.end_pass() if self._recorder else None
        self._drop_pass()
        self._false_starts = 0
        return validated

    def forget_pass(self) -> None:
        """The calls since the last check no longer say anything about the model."""
        self._drop_pass()

    def release(self) -> None:
        """The check no longer needs the weights of its pass."""
        if self._weights:
            self._weights.end_pass()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the calls that trackstop itself makes."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _on_training(self, call: ObservedCall) -> None:
        self._has_had_gradients = True
        self.suggest_inputs(call.args, call.kwargs)
        if not call.compiled:  # Otherwise it is reported late, and may have come before the pass.
            self._sees_training = True
            self._drop_pass()

    def _on_validation(self, call: ObservedCall) -> OnOutput | None:
        if call.compiled:  # Only the last one is known, and not when it was made.
            self.fingerprint.discard_pass()
            if self._recorder:
                self._recorder.add(call)
            return None
        in_eval_pass = self._pass is not None and self._pass.eval_mode
        if not call.eval_mode and (self._validates_in_eval_mode or in_eval_pass):
            return None
        current = self._join_pass(eval_mode=call.eval_mode)
        current.calls += 1
        current.has_gradients = torch.is_grad_enabled()
        if current.has_gradients:
            self._watch_gradients(current)
        self.fingerprint.add(call.args, call.kwargs)
        finish = self._recorder.add(call) if self._recorder else None
        if call.eval_mode and (finish or current.calls == 1):
            return self._watch_writes(current, finish)
        return None

    def _watch_layer(self, *, during_pass: bool) -> None:
        """Once the model itself is called, training steps need not pay for the layer's hook."""
        if self._layer_watch and self._sees_model:
            self._layer_watch.switch(on=during_pass)

    def _on_layer_validation(self) -> None:
        if not self._sees_model:
            self.note_validation()
        elif (current := self._pass) and not self._paused:
            with self._never_raising():
                if current.bypassing_sample is None or current.bypassing_sample.is_touched():
                    current.bypassing_sample = WeightSample(self._trained)

    def _on_layer_training(self) -> None:
        if not self._sees_model:
            self._has_had_gradients = True
            self._drop_pass()

    def _join_pass(self, *, eval_mode: bool) -> _Pass:
        """The pass in progress, or a new one if the mode or the weights are not its own."""
        current, earlier = self._pass, []
        is_average, self._was_swapped = self._was_swapped, False
        if current and current.eval_mode == eval_mode and not is_average:
            if not current.sample or self._writes_its_weights or not current.sample.is_touched():
                return current
            earlier = [*current.earlier_samples[-_FALSE_STARTS:], current.sample]
        self._drop_pass()
        sample = None if self._is_sharded else WeightSample(self._trained)
        current = self._pass = _Pass(eval_mode, sample, earlier)
        self.wants_training_calls = True
        self._watch_layer(during_pass=True)
        if not self._sees_training:
            self._watch_gradients(current)
        if sample and self._weights:
            # The average stays in the model until its check, so it need not be copied.
            is_likely = self._false_starts < _FALSE_STARTS and not is_average
            self._weights.begin_pass(sample, is_likely=is_likely)
        return current

    def _watch_gradients(self, current: _Pass) -> None:
        """End the pass at the next backward pass. The hooks cost time, so only where needed."""
        if current.watches_gradients or current.sample is None:
            return
        current.watches_gradients = True
        trained = [each for each in current.sample.parameters if each.requires_grad]
        with torch.inference_mode(False):
            for parameter in trained[:1] + trained[-2:]:
                hook = unserializable_hook(lambda _: self._on_gradient())
                current.hooks.enter_context(parameter.register_hook(hook))

    def _watch_writes(
        self, current: _Pass, finish: Callable[[object, Values], None] | None
    ) -> OnOutput:
        """Find what one call writes to the model: caches, and the state of a stateful one."""
        is_plain = self._false_starts >= _FALSE_STARTS and not self.written
        before = None if is_plain else Attributes(self._model, all_buffers=finish is not None)
        random_state = torch.get_rng_state()

        def on_output(output: object) -> None:
            with self._never_raising():
                written: Values = {}
                if before:
                    written = before.unlike(Attributes(self._model, all_buffers=finish is not None))
                self.written |= written.keys()
                if current.calls == 1:
                    current.validated.attributes = before
                    current.validated.drew_random = not random_state.equal(torch.get_rng_state())
                if current.sample and current.sample.is_touched():
                    self._writes_its_weights = True
                if finish:
                    finish(output, written)

        return on_output

    def _on_gradient(self) -> None:
        self._has_had_gradients = True
        if self._pass and self._pass.has_gradients:
            self._observer.trains_in_eval_mode = True
        self._drop_pass()

    def _find_swap(self, current: _Pass, at_last_check: WeightSample | None) -> None:
        """If the weights are no longer those of the pass, point the check at their copy."""
        sample, validated = current.sample, current.validated
        if sample is None or self._weights is None or self._writes_its_weights:
            return
        # A mean teacher, or a model that a gradient-free optimizer trains, has ever new weights.
        keeps_changing = len(current.earlier_samples) > _FALSE_STARTS
        if current.earlier_samples and current.calls and not keeps_changing:
            validated.doubt = _TWO_SETS
        if sample.is_current():
            self._at_last_check = sample
            return
        others = filter(None, [*current.earlier_samples, current.bypassing_sample])
        if any(each.is_current() for each in others):
            if current.calls:
                validated.doubt = _TWO_SETS
        elif current.calls and (keeps_changing or self._precedes_update(sample, at_last_check)):
            validated.doubt = _UPDATED
        else:
            self._weights.is_swapped = True
            validated.weights = self._weights.reader()
            if validated.weights is None:
                validated.doubt, validated.is_lost = _SWAPPED_UNEXPECTEDLY, True
            elif self._was_swapped:
                validated.doubt = _NOT_THE_AVERAGE
            return
        self._at_last_check = WeightSample(self._trained)
        validated.attributes = None
        if self._recorder:
            self._recorder.forget_outputs()

    def _precedes_update(self, sample: WeightSample, at_last_check: WeightSample | None) -> bool:
        """Whether nothing was swapped in for the pass, so that the change after it is training."""
        assert self._weights
        if self._has_had_gradients or self._weights.is_swapped:
            return False
        return at_last_check is None or sample.equals(at_last_check)

    def _drop_pass(self) -> None:
        current, self._pass = self._pass, None
        is_wanted = self._recorder is not None and self._recorder.wants_training_call
        self.wants_training_calls = is_wanted
        if current:
            current.hooks.close()
            self._watch_layer(during_pass=False)
            self._false_starts += 1
            self.fingerprint.discard_pass()
            if self._recorder:
                self._recorder.begin_pass()

    @contextmanager
    def _never_raising(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # The user's arguments and attributes can raise anything.
            _log.debug("trackstop: a call of the model could not be followed.", exc_info=True)
