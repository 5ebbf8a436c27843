"""Finding the weights that a user names, and making a model of them. It needs no MLflow."""

import os
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from trackstop.checkpoints import stored_attributes
from trackstop.checkpoints.files import Checkpoint, list_checkpoints, read_header
from trackstop.checkpoints.statefile import read_weights
from trackstop.checkpoints.weights import put_weights
from trackstop.checkpoints.which import Which, absence, chosen, kind_of, place_of
from trackstop.errors import TrackstopError, require
from trackstop.events import Result
from trackstop.journal.folder import RunFolder
from trackstop.model import attributes
from trackstop.model.modes import in_mode
from trackstop.store import names
from trackstop.store.uris import with_credentials

Source = Result | str | os.PathLike[str]
"""A result, a run id, a ``models:/`` URI, or a result's `checkpoint`."""

Store = str | os.PathLike[str] | None


def locate(source: Source, tracking_uri: Store, which: Which = "best") -> tuple[str, Store]:
    """A path, run id or URI for `source`, and the store to look in."""
    if isinstance(source, Result):
        checkpoint = source.last_checkpoint if which == "last" else source.checkpoint
        if checkpoint is None:
            hint = ' Its last ones load with which="last".' if source.last_checkpoint else ""
            raise TrackstopError(f"This run has {absence(which)}{hint} {source.message}")
        tracking_uri = tracking_uri or with_credentials(source.tracking_uri)
        # The file of a run that was pending is gone once the run has been delivered.
        here = Path(checkpoint).exists()
        if which not in ("best", "last") and Checkpoint.of_file(Path(checkpoint)) is None:
            here = False  # The file lies in the run's model, and the others do not.
        source = checkpoint if here else source.run_id or _delivered_run(checkpoint)
    ok = isinstance(source, str | os.PathLike)
    require(ok, "source", source, "run.result, a run id, a models:/ URI or a checkpoint's path")
    return os.fspath(source), tracking_uri


def local_files(source: str, which: Which = "best") -> list[Path]:
    """If `source` is a file: those of its checkpoint, or of `which` other one of the same run."""
    if not (file := Path(source)).is_file():
        return []
    checkpoint = Checkpoint.of_file(file.absolute())
    if which != "best" and not (checkpoint and checkpoint.kind == which):
        if checkpoint is None or (checkpoint := _beside(checkpoint, which)) is None:
            raise TrackstopError(f"The folder of {source} has {absence(which)}")
    elif checkpoint is None or "-of-" not in file.name:
        return [file]
    files = checkpoint.files()
    require(bool(files), "source", source, "a shard that has all the others beside it")
    return files


def load_best(model: nn.Module, files: Sequence[Path], *, as_validated: bool = False) -> list[str]:
    """Give `model` the weights and the attributes that the files hold.

    Args:
        model: The model.
        files: Those of the best weights.
        as_validated: Undo what the script set between validation and the check.

    Returns:
        The names of the model's arrays that had changed in training and could not be stored.
    """
    weights = read_weights(files)
    details = read_header(files[0]).get("details", {})
    stored = details.get("attributes", [])
    if as_validated:
        stored = stored + details.get("in_validation", [])
    values, unknown = stored_attributes.decode(stored)
    if "n_averaged" in weights and not hasattr(model, "n_averaged"):
        values = {_within_average(path): each for path, each in values.items()}
        unknown = [_within_average(path) for path in unknown]
    with in_mode(model, training=True):  # Modules drop their caches.
        put_weights(model, weights)
        attributes.put(model, values)
    if not unknown:
        return []
    now = attributes.Attributes(model)
    return [attributes.describe(path) for path in unknown if attributes.is_array(now[path])]


def _beside(given: Checkpoint, which: Which) -> Checkpoint | None:
    """Another checkpoint of the same run, in its folder or among its artifacts."""
    folder = given.path.parent
    if any(each.path == given.path for each in list_checkpoints(folder)):
        return chosen(folder, which)
    artifacts = folder if given.path.name == names.CHECKPOINTS else folder.parent
    other = Checkpoint(kind_of(which), 0, artifacts / place_of(which))
    return other if other.files() else None


def _within_average(path: attributes.Path) -> attributes.Path:
    return (path[0].partition(".")[2], *path[1:])


def _delivered_run(checkpoint: str) -> str:
    return RunFolder(Path(checkpoint).parents[1]).address().run_id or checkpoint
