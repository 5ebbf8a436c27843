"""What a run keeps of its best check: the weights, and what registering them needs."""

import logging
import shutil
from collections.abc import Mapping
from typing import Any

from trackstop.checkpoints.manager import CheckpointManager
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.events import Stopped
from trackstop.journal import records
from trackstop.journal.checksum import file_record, names_in
from trackstop.journal.folder import RunFolder
from trackstop.model.observer import CallObserver
from trackstop.model.ranks import Ranks
from trackstop.run.conclusion import Conclusion
from trackstop.run.recorder import Recorder
from trackstop.run.registration import Registration
from trackstop.run.training_options import TrainingOptions
from trackstop.store import names

_log = logging.getLogger("trackstop")


class BestModel:
    """Keeps, restores and packages the model of the best check. Every rank has one."""

    def __init__(
        self, options: TrainingOptions, ranks: Ranks, checkpoints: CheckpointManager
    ) -> None:
        self._options, self._ranks, self._checkpoints = options, ranks, checkpoints
        self._registration: Registration | None = None

    @property
    def fingerprint(self) -> str | None:
        """A digest of the validation data; None if it is unknown."""
        return None

    def attach(self, observer: CallObserver) -> None:
        """Start learning from the model's calls."""
        options = self._options
        if options.register and self._ranks.lead:
            self._registration = Registration(options.model, options.register, observer)

    def on_check(self, new_best: Best | None) -> None:
        """A check has been judged; keep the model if it is the new best."""
        if new_best:
            self._checkpoints.save_best(new_best)
        if self._registration:
            self._registration.after_check()

    def restore(self) -> None:
        """Make the model what it was at the best check. Every rank calls it."""
        self._checkpoints.restore_best()

    def state_dict(self) -> Mapping[str, Any] | None:
        """What a resume needs beside the weights, as plain data."""
        return self._registration.state_dict() if self._registration else None

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Undo `state_dict`."""
        if self._registration and state:
            self._registration.load_state_dict(state)

    def finish(self, best: Best | None, *, is_new: bool) -> None:
        """The loop is over: restore the best on every rank. `is_new` unless it finished before."""
        self._checkpoints.discard_unfinished()
        if best:
            self.restore()
        if best and is_new:
            self._checkpoints.join_shards(best)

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
            package = registration.package(self._checkpoints.best_weights(), target)
            recorder.append(file_record("model", target, names_in(target)))
        except (TrackstopError, OSError) as error:
            note = _not_registered(f"{error} Its best weights are kept.")
            return Conclusion(stop, note=note, packaging_failed=True)
        model = records.ModelToRegister(registration.name, package.format)
        if package.note is None:
            return Conclusion(stop, model)
        note = f"Packaged with its code, because pt2 cannot hold it: {package.note}."
        return Conclusion(stop, model, note)


def _not_registered(why: str) -> str:
    _log.warning("trackstop: the model is not registered. %s", why)
    return f"Not registered. {why}"
