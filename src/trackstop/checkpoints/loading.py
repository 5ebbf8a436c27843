"""Putting stored weights back into the user's own model."""

import os
import tempfile
from pathlib import Path
from typing import TypeVar

import torch

from trackstop.checkpoints.sources import Source, load_best, local_files, locate
from trackstop.checkpoints.which import Which, checked
from trackstop.errors import require

Model = TypeVar("Model", bound=torch.nn.Module)


def load_weights(
    model: Model,
    source: Source,
    which: Which = "best",
    *,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a run's best weights into `model`, in place, and return it. Nothing is unpickled.

    Plain attributes that had changed during training, such as a temperature, are set as well.

    Args:
        model: A model built as the trained one was; it may be compiled, wrapped or on any device.
        source: A result, a run id, a ``models:/`` URI, or a result's `checkpoint`.
        which: "best", "last", or a rank from 1, among the weights that `Keep` has kept.
        tracking_uri: The MLflow store, instead of the result's, the configured or the default one.

    Raises:
        TrackstopError: The source lacks these weights, or they are damaged or do not fit.

    Example:
        >>> import torch, trackstop as ts
        >>> model = torch.nn.Linear(8, 2)
        >>> ts.load_weights(model, "models:/digits@champion")  # doctest: +SKIP
    """
    require(isinstance(model, torch.nn.Module), "model", type(model), "a torch.nn.Module")
    which = checked(which)
    source, tracking_uri = locate(source, tracking_uri, which)
    with tempfile.TemporaryDirectory() as scratch:
        if not (files := local_files(source, which)):
            from trackstop.checkpoints.download import download_weights

            files = download_weights(source, Path(scratch), tracking_uri, which).files()
        load_best(model, files)
    return model
