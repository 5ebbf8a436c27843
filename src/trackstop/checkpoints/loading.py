"""Putting stored weights back into the user's own model."""

import os
import re
import tempfile
from pathlib import Path
from typing import TypeVar

import torch

from trackstop.checkpoints.files import Checkpoint
from trackstop.checkpoints.statefile import read_weights
from trackstop.checkpoints.weights import put_weights
from trackstop.errors import TrackstopError, require
from trackstop.events import Result
from trackstop.journal.folder import RunFolder
from trackstop.store.uris import with_credentials

Model = TypeVar("Model", bound=torch.nn.Module)


def load_weights(
    model: Model,
    source: Result | str | os.PathLike[str],
    *,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a run's best weights into `model`, in place, and return it. Nothing is unpickled.

    Args:
        model: A model built as the trained one was; it may be compiled, wrapped or on any device.
        source: A result, a run id, a ``models:/`` URI, or a result's `checkpoint`.
        tracking_uri: The MLflow store, instead of the result's, the configured or the default one.

    Raises:
        TrackstopError: The source has no best weights, or they do not fit the model.

    Example:
        >>> import torch, trackstop as ts
        >>> model = torch.nn.Linear(8, 2)
        >>> ts.load_weights(model, "models:/digits@champion")  # doctest: +SKIP
    """
    require(isinstance(model, torch.nn.Module), "model", type(model), "a torch.nn.Module")
    if isinstance(source, Result):
        if source.checkpoint is None:
            raise TrackstopError(f"This run has no best weights. {source.message}")
        tracking_uri = tracking_uri or with_credentials(source.tracking_uri)
        # The file of a run that was pending is gone once the run has been delivered.
        here = Path(source.checkpoint).exists()
        source = source.checkpoint if here else source.run_id or _delivered_run(source.checkpoint)
    ok = isinstance(source, str | os.PathLike)
    require(ok, "source", source, "run.result, a run id, a models:/ URI or a checkpoint's path")
    with tempfile.TemporaryDirectory() as scratch:
        if (file := Path(source)).is_file():
            files = [file]
            if re.fullmatch(r"best\.\d+-of-\d+\.safetensors", file.name):
                files = Checkpoint("best", 0, file.parent).files()
                require(bool(files), "source", source, "a shard that has all the others beside it")
        else:
            from trackstop.checkpoints.download import download_weights

            files = download_weights(os.fspath(source), Path(scratch), tracking_uri).files()
        put_weights(model, read_weights(files))
    return model


def _delivered_run(checkpoint: str) -> str:
    return RunFolder(Path(checkpoint).parents[1]).address().run_id or checkpoint
