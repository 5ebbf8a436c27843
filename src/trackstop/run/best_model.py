"""What a run keeps of its best check: the weights, and what registering them needs."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trackstop.checkpoints.files import Details
from trackstop.checkpoints.manager import CheckpointManager
from trackstop.checkpoints.stored_attributes import Entry
from trackstop.checkpoints.weights import MisfitError, weights_of
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.events import Stopped
from trackstop.journal import records
from trackstop.journal.checksum import file_record, names_in
from trackstop.journal.folder import RunFolder
from trackstop.model.fingerprint import Share
from trackstop.model.observer import CallObserver
from trackstop.model.ranks import Ranks
from trackstop.model.shards import is_sharded
from trackstop.packaging.outline import CallOutline
from trackstop.packaging.package import Package
from trackstop.packaging.recording import CallRecorder
from trackstop.packaging.replay import WitnessError
from trackstop.run import unregistered
from trackstop.run.best_state import BestState
from trackstop.run.conclusion import Conclusion
from trackstop.run.recorder import Recorder
from trackstop.run.registration import Registration
from trackstop.run.training_options import TrainingOptions
from trackstop.run.validated import Validated
from trackstop.run.validation import ValidationWatch
from trackstop.store import names
from trackstop.store.masking import mask_text

_log = logging.getLogger("trackstop")

_NOT_REGISTERED = "Not registered."


class BestModel:
    """Keeps, restores and packages the model of the best check. Every rank has one."""

    def __init__(
        self, options: TrainingOptions, ranks: Ranks, checkpoints: CheckpointManager
    ) -> None:
        self._options, self._ranks, self._checkpoints = options, ranks, checkpoints
        self._state = BestState(options.model)
        self._watch: ValidationWatch | None = None
        self._recorder: CallRecorder | None = None
        self._registration: Registration | None = None
        self._details: Details | None = None  # Those of the best weights, once they are known.
        self._outline: CallOutline | None = None
        self._shares: list[Share] | None = None
        self._obstacle: str | None = None  # Why the best cannot be registered, whatever is tried.
        self._doubts: set[str] = set()

    @property
    def fingerprint(self) -> str | None:
        """A digest of the validation data; None if it is unknown."""
        return self._watch.fingerprint.digest(self._known_shares()) if self._watch else None

    def attach(self, observer: CallObserver) -> None:
        """Start learning from the model's calls."""
        model, register = self._options.model, self._options.register
        if self._ranks.lead:
            self._recorder = CallRecorder(model, with_outputs=register is not None)
            if register:
                self._registration = Registration(model, register, self._recorder)
        self._watch = ValidationWatch(model, observer, self._recorder)

    def note_validation(self) -> None:
        """For a framework: validation is running now, whether or not it calls the model itself."""
        if self._watch:
            self._watch.note_validation()

    def note_average(self) -> None:
        """The model has been given its average, to be validated."""
        if self._watch:
            self._watch.note_average()

    def suggest_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a framework: arguments to try if the model itself is never called."""
        if self._watch:
            self._watch.suggest_inputs(args, kwargs)

    def on_check(self, new_best: Best | None, runner_up: Best | None = None) -> None:
        """A check has been judged; keep the model if it is the new best, or a runner-up."""
        watch = self._watch
        assert watch
        validated = watch.end_pass()
        if new_best:
            self._keep(new_best, validated, watch)
        elif (keys := self._state.new_differences()) and self._ranks.lead:
            _log.warning(
                "trackstop: the model's state dict has changed since its best check, in %s. Unless "
                "a later check is better, the model is put back as it was then.",
                keys[:5],
            )
        if runner_up:
            swapped_out = validated.weights() if validated.weights else None
            self._checkpoints.save_runner_up(runner_up, self._present_details(), swapped_out)
        if registration := self._registration:
            with watch.paused():
                registration.on_check(validated, is_best=new_best is not None)
                registration.rehearse_if_due(validated, lambda: self._whole_weights(validated))
        watch.release()

    def keep_last(self) -> None:
        """Training is over: keep the model as it is. Every rank calls it."""
        self._checkpoints.save_last(self._present_details())

    def restore(self) -> None:
        """Make the model what it was at the best check. Every rank calls it."""
        self._recall_stored_best()
        self._state.restore(self._checkpoints.restore_best)
        if self._watch:
            self._watch.forget_pass()

    def state_dict(self) -> Mapping[str, Any] | None:
        """What a resume needs beside the weights, as plain data."""
        if self._watch is None:
            return None
        fingerprint = self._watch.fingerprint.state(self._known_shares())
        return {"version": 1, "inputs": self._outline, "fingerprint": fingerprint}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Undo `state_dict`. Every rank calls it."""
        if state and self._watch:
            self._watch.fingerprint.resume(state.get("fingerprint"))
            self._outline = state["inputs"]
        self._details = None
        self._recall_stored_best()

    def finish(self, best: Best | None, *, is_new: bool) -> None:
        """The loop is over: restore the best on every rank. `is_new` unless it finished before."""
        if best:
            self._recall_stored_best()
        self._checkpoints.discard_unfinished()
        if self._watch:
            self._shares = self._ranks.gather("the end of the block", self._watch.fingerprint.share)
        if best is None:
            return
        for optimizer in self._options.optimizers:
            # A schedule-free optimizer moves the weights when it is next put into eval mode.
            if callable(to_eval_mode := getattr(optimizer, "eval", None)):
                to_eval_mode()
        try:
            self.restore()
        except TrackstopError as error:
            if not (is_new and isinstance(error, MisfitError)):
                raise
            self._obstacle = f"{error} Then ts.load_weights and ts.register_model take them."
            if self._ranks.lead:
                _log.warning("trackstop: the model keeps its last weights. %s", self._obstacle)
            return
        if is_new:
            self._checkpoints.join_shards(best, self._details)

    def package(
        self, folder: RunFolder, recorder: Recorder, stop: Stopped, best: Best | None
    ) -> Conclusion:
        """On rank 0, after `finish`: write and announce the package, if one is wanted."""
        registration, target = self._registration, folder.package
        if registration is None:
            return Conclusion(stop)
        if best is None and stop.reason != "non_finite":
            why = "No check counted, so there is no best: call run.check."
            return Conclusion(stop, note=_not_registered(why))
        if best is None or stop.reason in names.INELIGIBLE:
            return Conclusion(stop)
        if target.name in recorder.files:  # That of an ending before a resume.
            recorder.append(records.FileRemoved(target.name))
        shutil.rmtree(target, ignore_errors=True)
        try:
            package = self._write_package(registration, best, target)
            recorder.append(file_record("model", target, names_in(target)))
        except (TrackstopError, OSError) as error:
            note = _not_registered(f"{mask_text(str(error))} Its best weights are kept.")
            return Conclusion(stop, note=note, packaging_failed=True)
        model = records.ModelToRegister(registration.name, package.format, package.served_call)
        return Conclusion(stop, model, package.remarks())

    def _write_package(self, registration: Registration, best: Best, target: Path) -> Package:
        if self._obstacle:
            raise TrackstopError(self._obstacle)
        weights = self._checkpoints.best_weights()
        if not registration.has_witness:  # Nothing can show whether `forward` reads them.
            self._state.undo_changes_before_check()
        try:
            try:
                return registration.package(weights, target, self._checkpoints.best_file)
            except WitnessError:
                if not self._state.restore_as_validated():
                    raise
                return registration.package(weights, target, self._checkpoints.best_file)
        except TrackstopError:
            unregistered.remember(self._options.model, best, weights, registration.evidence())
            raise

    def _keep(self, best: Best, validated: Validated, watch: ValidationWatch) -> None:
        self._state.keep(validated, watch.written)
        self._obstacle = validated.doubt if validated.is_lost else None
        if self._recorder and validated.recorded:
            self._outline = self._recorder.outline(validated.recorded)
        rows = self._row_shapes()
        self._details = self._details_with(self._state.entries(watch.written, rows))
        if in_validation := self._state.validation_entries(rows):
            self._details["in_validation"] = in_validation
        swapped_out = validated.weights() if validated.weights else None
        self._checkpoints.save_best(best, self._details, swapped_out)
        if validated.doubt and validated.doubt not in self._doubts:
            self._doubts.add(validated.doubt)
            _log.warning("trackstop: %s", validated.doubt)

    def _present_details(self) -> Details:
        written = self._watch.written if self._watch else ()
        return self._details_with(self._state.present_entries(written, self._row_shapes()))

    def _details_with(self, attributes: list[Entry]) -> Details:
        monitor, mode = self._options.controllers.monitor, self._options.controllers.mode
        return Details(attributes=attributes, inputs=self._outline, monitor=monitor, mode=mode)

    def _row_shapes(self) -> list[list[int]]:
        tensors = self._outline["tensors"].values() if self._outline else ()
        return [each["shape"][1:] for each in tensors]

    def _recall_stored_best(self) -> None:
        """Take up what the file of an earlier process's best says, if the best is that one."""
        if self._details is not None:
            return
        details = self._details = self._checkpoints.stored_details()
        self._state.resume(details.get("attributes"), details.get("in_validation", []))
        self._outline = details.get("inputs") or self._outline
        if self._registration:
            self._registration.resume(self._outline)

    def _known_shares(self) -> list[Share]:
        """Several ranks pool theirs only when the block is left."""
        if self._shares is None and self._watch and self._ranks.world == 1:
            return [self._watch.fingerprint.share]
        return self._shares or []

    def _whole_weights(self, validated: Validated) -> dict[str, Any]:
        """The weights of this check. Zeros stand in for those of which this rank has a shard."""
        weights = weights_of(
            self._options.model, validated.weights() if validated.weights else None
        )
        return {
            key: torch.zeros(each.shape, dtype=each.dtype) if is_sharded(each) else each
            for key, each in weights.items()
        }


def could_not_be_packaged(end: records.End) -> bool:
    """Whether the run that ended so had a model to register, and packaging it failed."""
    return end.best is not None and (end.note or "").startswith(_NOT_REGISTERED)


def _not_registered(why: str) -> str:
    _log.warning("trackstop: the model is not registered. %s", why)
    return f"{_NOT_REGISTERED} {why}"
