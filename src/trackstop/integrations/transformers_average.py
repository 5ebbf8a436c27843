"""A Trainer's checkpoints with `average=`.

One is ranked by the average's score, so its model is the average. What a resume needs instead goes
into a file beside it, since the Trainer's entries for callbacks cannot hold tensors.
"""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from transformers import Trainer

from trackstop.compat.transformers import (
    checkpoint_folder,
    checkpoint_method,
    loop_methods,
    resumed_checkpoint,
)
from trackstop.errors import TrackstopError
from trackstop.integrations.driver import Driver, overridden
from trackstop.system.files import replacing

_log = logging.getLogger("trackstop")

# Not a safetensors file, which some servers would take for a part of the model.
_FILE = "trackstop_average.pt"


def keep_in_checkpoints(driver: Driver, trainer: Trainer | None, undo: ExitStack) -> None:
    """Before the run begins: read the average of a resume, and save it until `undo` is closed."""
    if trainer is None or loop_methods(trainer) is None:
        raise TrackstopError(
            "This Trainer does not show when an evaluation begins, so the average cannot be put in "
            "for it. Leave average= out, or use a release of Transformers that trackstop supports."
        )
    if driver.loaded:
        _load(driver)
    if (method := checkpoint_method(trainer)) is None:
        return
    save_checkpoint = getattr(trainer, method)

    def save_with_average(model: torch.nn.Module, trial: Any, **options: Any) -> None:
        with driver.averaged():
            if not trainer.args.save_only_model:
                _save(driver, trainer, trial)
            save_checkpoint(model, trial, **options)

    undo.enter_context(overridden(trainer, method, save_with_average))


def _save(driver: Driver, trainer: Trainer, trial: Any) -> None:
    average = driver.average()
    if trainer.args.should_save:
        folder = checkpoint_folder(trainer, trial)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / _FILE) as draft:
            torch.save(average, draft)


def _load(driver: Driver) -> None:
    assert driver.loaded
    folder = resumed_checkpoint()
    if folder and (folder / _FILE).is_file():
        driver.load({**driver.loaded, "average": torch.load(folder / _FILE, weights_only=True)})
    else:
        _log.warning(
            "trackstop: the checkpoint has no %s, so training goes on from its average, and the "
            "average starts anew.",
            _FILE,
        )
