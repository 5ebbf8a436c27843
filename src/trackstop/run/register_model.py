"""Registering best weights that are already stored, without training again."""

import logging
import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from torch import nn

from trackstop.checkpoints.files import Checkpoint, find_frozen, read_header
from trackstop.checkpoints.sources import Source, load_best, locate
from trackstop.checkpoints.statefile import read_weights
from trackstop.errors import TrackstopError, require, require_number
from trackstop.events import Result
from trackstop.journal import records
from trackstop.journal.checksum import file_record, names_in
from trackstop.journal.folder import RunFolder, new_folder_name, resolve_directory
from trackstop.journal.history import History
from trackstop.packaging.options import Register
from trackstop.packaging.package import Package, package_model, require_packageable
from trackstop.run import ending, unregistered
from trackstop.run.opening import OpenRun
from trackstop.run.recorder import Recorder
from trackstop.run.stored_best import StoredBest, fetch
from trackstop.shipper.client import ShipperClient

_log = logging.getLogger("trackstop")


def register_model(
    model: nn.Module,
    source: Source,
    register: str | Register,
    *,
    tracking_uri: str | os.PathLike[str] | None = None,
    directory: str | os.PathLike[str] | None = None,
    timeout: float = 60,
) -> Result:
    """Package a run's best weights, verify the package, and register it as a version of that run.

    Use it after packaging failed, or for a run that had no `register=`. The version carries the
    run's score, so it can be promoted. A run that has not been delivered is delivered first.

    Args:
        model: A model built as the trained one was. It gets the best weights, in place.
        source: A result, a run id, a ``models:/`` URI, or a result's `checkpoint`. A checkpoint
            that has been copied away from its run gets a new run.
        register: A model name or `Register`. Without an example, the validated call is served.
        tracking_uri: The MLflow store, instead of the result's, the configured or the default one.
        directory: Where local files live, instead of mlruns/trackstop.
        timeout: Seconds without delivery progress after which it stops waiting.

    Returns:
        The run's result, with the new version.

    Raises:
        TrackstopError: The source has no best weights, they do not fit the model, or the model
            cannot be packaged or is refused.

    Example:
        >>> import torch, trackstop as ts
        >>> register = ts.Register("digits", example=torch.zeros(1, 64))
        >>> ts.register_model(model, run.result, register).model_uri  # doctest: +SKIP
        'models:/digits/1'
    """
    require(isinstance(model, nn.Module), "model", type(model), "a torch.nn.Module")
    require(isinstance(register, str | Register), "register", register, "a name or ts.Register")
    require_number("timeout", timeout, 0)
    register = Register(register) if isinstance(register, str) else register
    require_packageable(model, register)
    with tempfile.TemporaryDirectory(prefix="trackstop-") as scratch:
        stored = fetch(*locate(source, tracking_uri), Path(scratch), timeout)
        package = _package(model, stored, register, Path(scratch, "model"))
        folder = RunFolder(resolve_directory(directory) / new_folder_name(records.new_token()))
        to_register = records.ModelToRegister(register.name, package.format, package.served_call)
        end = stored.end(to_register, package.remarks())
        result = _deliver(folder, stored, Path(scratch, "model"), end, timeout)
    if result.synced and result.version is None:
        raise TrackstopError(f"The model is not registered. {result.note}")
    return result


def _package(model: nn.Module, stored: StoredBest, register: Register, folder: Path) -> Package:
    not_stored = load_best(model, stored.files, as_validated=True)
    weights = read_weights(stored.files)
    inputs, witness = unregistered.evidence_of(stored.best, weights)
    inputs = inputs or read_header(stored.files[0]).get("details", {}).get("inputs")
    if register.example is not None and not register.wants_transformers:
        inputs = None
        witness = None if witness and witness.call.omitted else witness
    elif inputs is None and not register.wants_transformers:
        raise TrackstopError(
            "These weights do not say how their model was called: pass "
            "ts.Register(name, example=batch) with inputs that forward accepts."
        )
    package = package_model(
        model,
        weights,
        register,
        folder,
        inputs=inputs,
        witness=witness,
        checkpoint=lambda: stored.files[0] if len(stored.files) == 1 else None,
    )
    if witness or not not_stored:
        return package
    doubt = (
        f"{', '.join(not_stored[:5])} changed in training and could not be stored, so the "
        "version has the value of the model that was passed. If forward reads it, set it as it "
        "was at the best check and register again; in later runs, keep it in a buffer."
    )
    _log.warning("trackstop: %s", doubt)
    return replace(package, limits=(*package.limits, doubt))


def _deliver(
    folder: RunFolder, stored: StoredBest, package: Path, end: records.End, timeout: float
) -> Result:
    """Write a journal that holds only the run's ending, now with a model, and have it shipped."""
    with ExitStack() as resources:
        folder.create()
        lock = folder.lock("trainer")
        assert lock  # The folder is new.
        resources.callback(folder.clean_up)
        resources.callback(lock.release)
        weights = Checkpoint.at(folder.path, "best", 1)
        weights.path.mkdir()
        for part, file in enumerate(stored.files):
            shutil.copyfile(file, weights.file(part, len(stored.files)))
        for name in weights.frozen_names():
            shutil.copytree(find_frozen(stored.files[0].parent, name).parent, folder.path / name)
        shutil.move(package, folder.package)
        history = History()
        recorder = Recorder(folder, history)
        resources.callback(recorder.close)
        recorder.append(stored.start)
        recorder.append(weights.announcement())
        recorder.append(file_record("model", folder.package, names_in(folder.package)))
        recorder.end(end)
        shipper = ShipperClient(folder, stored.uri, timeout, offline=False)
        shipper.start(own_run=True)
        shipper.hurry()
        shipper.wait(time.monotonic())
        run = OpenRun(folder, stored.uri, stored.start, history, recorder, shipper)
        result = ending.result_of(run, end)
        if not result.synced:
            ending.warn_of_pending(run)
        return result
