"""A run's side of `register=`: keeping the best check's witness, rehearsing, and packaging."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.model.attributes import Attributes, put
from trackstop.model.shards import runs_on_all_ranks
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import same_outputs
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.isolation import isolated
from trackstop.packaging.options import Register
from trackstop.packaging.outline import CallOutline
from trackstop.packaging.package import (
    Package,
    example_call,
    package_model,
    require_packageable,
    unknown_inputs_message,
    without_processor,
)
from trackstop.packaging.raw.evidence import require_like_validation
from trackstop.packaging.recording import CallRecorder, Recorded, borrowed, make_witness
from trackstop.packaging.witness import Witness
from trackstop.run.unregistered import Evidence
from trackstop.run.validated import Validated
from trackstop.system.memory import without_collections

_log = logging.getLogger("trackstop")

REHEARSE_AFTER_SECONDS = 60.0
_CPU = torch.device("cpu")


class Registration:
    """Exists on rank 0 of a run that has `register=`.

    Raises:
        TrackstopError: No format can hold the model, or the options do not fit it.
    """

    def __init__(self, model: nn.Module, register: Register, recorder: CallRecorder) -> None:
        require_packageable(model, register)
        self.name = register.name
        self._witness: Witness | None = None
        self._model, self._register, self._recorder = model, register, recorder
        self._can_call = not runs_on_all_ranks(model)
        self._began = time.monotonic()
        self._checked = self._rehearsed = self._rehearsed_alternatives = False
        self._best: Recorded | None = None
        self._latest: Recorded | None = None
        self._outline: CallOutline | None = None
        self._example = example_call(model, register)
        self._example_is_of_best = False
        recorder.keeps_objects = register.preprocess is not None
        self._require_fit()

    @property
    def has_witness(self) -> bool:
        """Whether the best check has left one in this process."""
        return self._witness is not None

    def resume(self, outline: CallOutline | None) -> None:
        """Take the call of an earlier process's best."""
        self._outline = outline or self._outline

    def missing_inputs(self) -> str | None:
        """A sentence that names the fix if no inputs are known yet, else None."""
        if self._example or self._latest or self._outline or self._register.wants_transformers:
            return None
        return unknown_inputs_message(self._model)

    def on_check(self, validated: Validated, *, is_best: bool) -> None:
        """Keep the witness of a new best, and warn at the first check if no inputs are known."""
        recorded = validated.recorded
        self._latest = recorded or self._latest
        if is_best:
            self._note_preprocess(validated)
            self._best, self._witness = recorded, self._witness_of(validated)
            self._outline = None if recorded else self._outline
        if not self._checked and (problem := self.missing_inputs()):
            _log.warning("trackstop: the model cannot be registered so far. %s", problem)
        if not self._checked and self._example and recorded and self._register.takes_raw_input:
            try:
                require_like_validation(self._example, recorded.call)
            except TrackstopError as error:
                _log.warning("trackstop: the model cannot be registered as it is. %s", error)
        self._checked = True

    def rehearse_if_due(
        self, validated: Validated, weights: Callable[[], Mapping[str, Any]]
    ) -> None:
        """Package this check's model once, only to report now what would fail at the end."""
        recorded = validated.recorded
        is_late = not self._rehearsed and time.monotonic() - self._began >= REHEARSE_AFTER_SECONDS
        is_in_doubt = bool(recorded and recorded.call.alternatives and not self._example)
        if not (is_late or (is_in_doubt and not self._rehearsed_alternatives)):
            return
        if self.missing_inputs() or validated.doubt:  # The user has been told.
            return
        self._rehearsed, self._rehearsed_alternatives = True, is_in_doubt
        witness = self._witness_of(validated) if self._can_call else None
        try:
            with (
                _with_validated_settings(self._model, validated),
                tempfile.TemporaryDirectory(prefix="trackstop-") as scratch,
            ):
                self._package(weights(), Path(scratch, "model"), recorded, witness)
        except (TrackstopError, OSError) as error:
            _log.warning(
                "trackstop: a rehearsal shows that the model cannot be registered as it is. %s "
                "Training goes on, and ts.register_model can register its best weights later.",
                error,
            )

    def evidence(self) -> Evidence:
        """What this process knows of the best check, for a later attempt to register it."""
        return self._inputs(self._best), self._witness

    def package(
        self,
        weights: Mapping[str, Any],
        folder: Path,
        checkpoint: Callable[[], Path | None] = lambda: None,
    ) -> Package:
        """Write the restored model with `weights` into the new `folder`, and verify it.

        `checkpoint` gives the file that holds them.

        Raises:
            TrackstopError: It cannot be packaged or fails verification; `folder` is removed.
        """
        self._require_same_preprocess()
        return self._package(
            weights, folder, self._best, self._witness, is_restored=True, checkpoint=checkpoint
        )

    def _note_preprocess(self, validated: Validated) -> None:
        """Keep what it makes of the example now: a scaler or vocabulary may change later."""
        self._example_is_of_best = False
        # It may use the model, which must then hold the weights of this check.
        if self._register.preprocess and self._can_call and not validated.weights:
            with suppress(TrackstopError):  # Packaging will tell, if it still fails then.
                self._example, self._example_is_of_best = self._prepared_example(), True

    def _require_same_preprocess(self) -> None:
        """The package holds `preprocess` as it is now, beside the weights of the best check."""
        if not self._example_is_of_best:
            return
        then, now = self._example, self._prepared_example()
        assert then and now
        if not same_outputs(now.to(_CPU).tensors, then.to(_CPU).tensors):
            raise TrackstopError(
                "preprocess makes other inputs of the example than it did at the best check, so "
                "something that it uses has changed since, such as a scaler that was fitted "
                "again. Put that back as it was, and call ts.register_model."
            )

    def _prepared_example(self) -> Call | None:
        with borrowed(self._model):
            return example_call(self._model, self._register)

    def _require_fit(self) -> None:
        """Try raw input on the model now, unless a call would disturb it."""
        if self._register.wants_transformers:
            self._require_transformers_fit()
        is_lazy = any(map(nn.parameter.is_lazy, self._model.parameters()))
        if self._example and not self._register.serves_tensors and self._can_call and not is_lazy:
            from trackstop.packaging.raw.fit import require_fit  # Only raw input needs pandas.

            require_fit(self._model, self._example, self._register)

    def _require_transformers_fit(self) -> None:
        from trackstop.packaging.huggingface.fit import require_fit

        try:
            with isolated(), without_collections():
                require_fit(self._model, self._register)
        except FormatError as error:
            _log.warning("trackstop: %s", without_processor(self._register, error))
            self._register = replace(self._register, processor=None)

    def _package(
        self,
        weights: Mapping[str, Any],
        folder: Path,
        recorded: Recorded | None,
        witness: Witness | None,
        *,
        is_restored: bool = False,
        checkpoint: Callable[[], Path | None] = lambda: None,
    ) -> Package:
        return package_model(
            self._model,
            weights,
            self._register,
            folder,
            inputs=self._inputs(recorded),
            witness=witness,
            holds_weights=is_restored and self._can_call,
            checkpoint=checkpoint,
        )

    def _inputs(self, recorded: Recorded | None) -> Call | CallOutline | None:
        if self._example:
            return self._example
        if recorded:
            return self._recorder.served(recorded)
        # The best has no call of this process. A later one lends its values if it is alike.
        later = self._recorder.served(self._latest) if self._latest else None
        if self._outline is None or (later and later.template == self._outline["template"]):
            return later
        return self._outline

    def _witness_of(self, validated: Validated) -> Witness | None:
        """Validation's own, or else one that is made now."""
        recorded = validated.recorded
        if recorded and recorded.witness and not (self._example and recorded.call.omitted):
            return recorded.witness
        call = self._example or (recorded.call if recorded else None)
        if call is None or validated.weights or not self._can_call:
            return None
        return make_witness(self._model, call)


@contextmanager
def _with_validated_settings(model: nn.Module, validated: Validated) -> Iterator[None]:
    """Undo, for the block, what the script has set between validation and its check."""
    now = Attributes(model)
    changes = validated.attributes.unlike(now) if validated.attributes else {}
    settings = {path: each for path, each in changes.items() if isinstance(each, int | float | str)}
    put(model, settings)
    try:
        yield
    finally:
        put(model, {path: now[path] for path in settings})
