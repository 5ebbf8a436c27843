"""Putting stored weights back into the user's own model."""

import os
import tempfile
from pathlib import Path
from typing import TypeVar

import torch

from trackstop.checkpoints.sources import Source, load_best, local_files, locate
from trackstop.errors import require

Model = TypeVar("Model", bound=torch.nn.Module)


def load_weights(
    model: Model,
    source: Source,
    *,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a run's best weights into `model`, in place, and return it. Nothing is unpickled.

    Plain attributes that had changed during training, such as a temperature, are set as well.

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
    source, tracking_uri = locate(source, tracking_uri)
    with tempfile.TemporaryDirectory() as scratch:
        if not (files := local_files(source)):
            from trackstop.checkpoints.download import download_weights

            files = download_weights(source, Path(scratch), tracking_uri).files()
        load_best(model, files)
    return model
