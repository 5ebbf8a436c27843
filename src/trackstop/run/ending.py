"""Leaving a run's block: why it ended, and what becomes of the best weights."""

import logging
import shutil
import sys
from typing import Any

from trackstop.checkpoints.manager import Trainee
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.events import Stopped
from trackstop.journal.folder import RunFolder
from trackstop.run.registration import Registration
from trackstop.run.signals import Terminated
from trackstop.store import names

_log = logging.getLogger("trackstop")


def cut_short(error: BaseException, terminated: bool) -> Stopped:
    """The ending for an exception. Its text is left out, since it may hold anything."""
    optuna = sys.modules.get("optuna")
    if optuna and isinstance(error, optuna.TrialPruned):
        return Stopped("pruned", "Optuna pruned the trial.")
    if isinstance(error, KeyboardInterrupt):
        return Stopped("interrupted", "Training was interrupted with Ctrl-C.")
    if terminated or isinstance(error, Terminated):
        return Stopped("interrupted", "Training was interrupted by SIGTERM.")
    if isinstance(error, SystemExit) and error.code in (None, 0, Terminated().code):
        return Stopped("interrupted", "Training was interrupted by sys.exit().")
    return Stopped("error", f"Training failed with {type(error).__name__}.")


def warn_if_non_finite(ending: Stopped, best: Best | None) -> None:
    """NaN ends a run without an exception, so it must not pass unnoticed."""
    if ending.reason == "non_finite":
        kept = (
            f" The weights of epoch {best.epoch}, the best before that, are kept." if best else ""
        )
        _log.warning(
            "trackstop: %s%s Look for too high a rate, or NaN in the data.", ending.message, kept
        )


def package(
    packager: Registration, name: str, trainee: Trainee, folder: RunFolder, ending: Stopped
) -> dict[str, Any]:
    """Package the best weights, and return the end record's `model` and `note`."""
    if ending.reason in names.INELIGIBLE:
        return {}
    shutil.rmtree(folder.model, ignore_errors=True)
    try:
        packaged = packager.package(trainee.best_weights(), folder.model)
    except (TrackstopError, OSError) as error:
        return not_registered(f"{error} Its best weights are kept.")
    note = packaged.note and f"Packaged with its code, because pt2 cannot hold it: {packaged.note}."
    return {"model": {"name": name, "format": packaged.format}, "note": note}


def not_registered(why: str) -> dict[str, Any]:
    """Tell the user that no version is made, and return the end record's `note`."""
    _log.warning("trackstop: the model is not registered. %s", why)
    return {"note": f"Not registered. {why}"}


def unsaved(why: str, best: Best) -> TrackstopError:
    """The error for best weights that could not be written even at the end."""
    return TrackstopError(
        f"The best weights (epoch {best.epoch}, {best.value:.6g}) could not be written: {why}. "
        "They are in the model now, so you can save them elsewhere. run.result describes the last "
        "weights that were written, and nothing is registered. Free some space, or pass "
        "directory= with a folder on another disk."
    )
