"""Leaving a run's block: why it ended, what is registered, and the result."""

import hashlib
import logging
import sys

from msgspec.structs import replace

from trackstop.checkpoints.files import Kind, newest
from trackstop.controllers.combined import Best, position_on_axis
from trackstop.errors import TrackstopError
from trackstop.events import Result, Stopped
from trackstop.journal import records
from trackstop.journal.folder import RunFolder
from trackstop.journal.receipt import Outcome, Receipt
from trackstop.run.conclusion import Conclusion
from trackstop.run.opening import OpenRun
from trackstop.run.signals import Terminated
from trackstop.shipper.sync import sync_command
from trackstop.store.masking import mask_text
from trackstop.system.disks import why_it_will_not_last

_log = logging.getLogger("trackstop")


def cut_short(error: BaseException, *, terminated: bool) -> Conclusion:
    """The ending for an exception. Its text is left out, since it may hold anything."""
    optuna = sys.modules.get("optuna")
    if optuna and isinstance(error, optuna.TrialPruned):
        stop = Stopped("pruned", "Optuna pruned the trial.")
    elif isinstance(error, KeyboardInterrupt):
        stop = Stopped("interrupted", "Training was interrupted with Ctrl-C.")
    elif terminated or isinstance(error, Terminated):
        stop = Stopped("interrupted", "Training was interrupted by SIGTERM.")
    elif isinstance(error, SystemExit) and error.code in (None, 0, Terminated().code):
        stop = Stopped("interrupted", "Training was interrupted by sys.exit().")
    else:
        stop = Stopped("error", f"Training failed with {type(error).__name__}.")
    return Conclusion(stop)


def warn_if_non_finite(stop: Stopped, best: Best | None) -> None:
    """NaN ends a run without an exception, so it must not pass unnoticed."""
    if stop.reason == "non_finite":
        kept = f" The weights of {best.place}, the best before that, are kept." if best else ""
        _log.warning(
            "trackstop: %s%s Look for too high a rate, or NaN in the data.", stop.message, kept
        )


def unsaved_best(best: Best, why: str) -> TrackstopError:
    """The error for best weights that could not be written even at the end."""
    return TrackstopError(
        f"The best weights ({best.place}, {best.value:.6g}) could not be written: {why}. "
        "They are in the model now, so you can save them elsewhere. run.result describes the last "
        "weights that were written, and nothing is registered. Free some space, or pass "
        "directory= with a folder on another disk."
    )


def end_record(run: OpenRun, conclusion: Conclusion, fingerprint: str | None) -> records.End:
    """The record of an ending. Its best is the one on disk, whatever later checks have said."""
    weights = newest(run.folder.path, "best")
    best, stop = weights.best() if weights else None, conclusion.stop
    message, note = mask_text(str(stop.message)), conclusion.note and mask_text(conclusion.note)
    end = records.End(stop.reason, message, best, conclusion.model, note, fingerprint)
    if run.start.resume_key is None or end.model is None:
        return end
    # A machine may die with the version made and the run unfinished. The next finds that version.
    same_ending = repr((run.start.token, best, end.model.name, len(run.history.checks)))
    return replace(end, token=hashlib.sha256(same_ending.encode()).hexdigest()[:32])


def result_of(run: OpenRun, end: records.End) -> Result:
    """The outcome, as far as it has been delivered by now."""
    folder, best = run.folder, end.best
    delivered = folder.delivered_history()
    synced = bool(delivered and delivered.end and delivered.end.token == end.token)
    if synced:
        outcome = Receipt.load(folder.receipt).outcome
    else:
        weights, last = _local_file(folder, "best"), _local_file(folder, "last")
        outcome = Outcome(checkpoint=weights, note=end.note, last_checkpoint=last)
    address, version = folder.address(), outcome.version
    counts_steps = run.history.counts_steps or (best is not None and best.step is not None)
    return Result(
        reason=end.reason,
        message=end.message,
        best_value=best.value if best else None,
        best_epoch=best.epoch if best else None,
        best_metrics=best.metrics if best else {},
        run_id=address.run_id,
        model_uri=f"models:/{end.model.name}/{version}" if end.model and version else None,
        version=version,
        checkpoint=outcome.checkpoint,
        synced=synced,
        tracking_uri=address.tracking_uri or run.start.tracking_uri,
        note=outcome.note,
        best_step=position_on_axis(best.index, best.step) if best and counts_steps else None,
        served_call=end.model.served_call if end.model else None,
        last_checkpoint=outcome.last_checkpoint,
    )


def _local_file(folder: RunFolder, kind: Kind) -> str | None:
    checkpoint = newest(folder.path, kind)
    return str(checkpoint.files()[0]) if checkpoint else None


def warn_of_pending(run: OpenRun) -> None:
    """Say that delivery is not complete, and how to complete it."""
    if not run.shipper.is_superseded:  # That has been said, and no sync would help.
        _log.warning("trackstop: %s", pending(run))


def pending(run: OpenRun) -> str:
    """What holds up the run's delivery, and what becomes of the rest."""
    folder = run.folder
    if run.shipper.is_superseded:
        return str(run.shipper.problem)
    why = run.shipper.problem or "Delivery was not making progress, or was interrupted."
    command = sync_command(folder.path.parent)
    if folder.start() is None:
        fate = f"The rest is lost, because its journal has gone from {folder.path}."
    elif sign := why_it_will_not_last(folder.path):
        fate = (
            f"The rest is only in {folder.path}, which may go with the job, since {sign}. "
            f"Before that, copy the folder or run: {command}"
        )
    else:
        fate = f"The rest is kept on this disk; to finish the job, run: {command}"
    return f"MLflow does not have all of this run yet. {why} {fate}"
