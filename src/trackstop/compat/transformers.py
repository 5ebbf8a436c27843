"""The private names of Transformers, and the Trainer that it keeps from its callbacks."""

import inspect
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from trackstop.compat.fallback import warn_missing

if TYPE_CHECKING:  # Packaging imports this module for any model.
    from transformers import Trainer, TrainerCallback


class LoopMethods(NamedTuple):
    """The names of the Trainer's methods that together span `train`, once it has begun."""

    epoch: str = "_run_epoch"
    evaluation: str = "_evaluate"  # A scheduled one, with all of its data sets.
    ending: str = "_finalize_training"


def calling_trainer() -> "Trainer | None":
    """The Trainer whose callback hook is running, if there is one.

    Hooks get the model, optimizer and scheduler, but neither the Trainer nor its other callbacks,
    and they hear of no exception. Without this look up the stack, a crashed run would stay open,
    `report_to="mlflow"` would write each metric twice, and the Trainer's schedule would undo
    `decay`.
    """
    from transformers import Trainer

    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer):
            return caller
    return None


def loop_methods(trainer: "Trainer | None") -> LoopMethods | None:
    """The methods to wrap in `trainer`; None if any is gone, or there is no Trainer."""
    methods = LoopMethods()
    for name in methods:
        if not hasattr(trainer, name):
            warn_missing(
                "Transformers",
                f"Trainer.{name}" if trainer else "Trainer that calls the callback",
                "an exception does not end the run, and a check holds only the monitored metrics",
            )
            return None
    return methods


def resumed_checkpoint() -> Path | None:
    """The folder that the Trainer whose hook is running resumes from. Hooks are not told."""
    from transformers import Trainer

    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        folder = frame.f_locals.get("resume_from_checkpoint")
        if isinstance(frame.f_locals.get("self"), Trainer) and isinstance(folder, str | Path):
            return Path(folder)
    return None


def checkpoint_method(trainer: "Trainer") -> str | None:
    """The name of the method that writes each checkpoint. On SIGTERM, no hook hears of it."""
    for name in ("_get_output_dir", "_save_checkpoint"):
        if not hasattr(trainer, name):
            warn_missing("Transformers", f"Trainer.{name}", "the average starts anew at a resume")
            return None
    return "_save_checkpoint"


def checkpoint_folder(trainer: "Trainer", trial: Any) -> Path:
    """Where the method of `checkpoint_method` writes, if it is called now."""
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

    name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
    return Path(trainer._get_output_dir(trial=trial), name)


def take_over_ending(logger: "TrainerCallback") -> bool:
    """Keep an `MLflowCallback` from ending its run, and return whether it would have."""
    would_end = getattr(logger, "_auto_end_run", None)
    if would_end is None:
        consequence = "the logger ends its run as it sees fit, and opens a new one at a resume"
        warn_missing("Transformers", "MLflowCallback._auto_end_run", consequence)
        return False
    logger._auto_end_run = False  # type: ignore[attr-defined]
    return bool(would_end)


@dataclass(frozen=True)
class OutputRegistration:
    """What a Transformers model's constructor does: ``home.<table>[model] = outputs``.

    Without that entry, the model returns no hidden states or attentions.
    """

    home: ModuleType
    table: str
    outputs: object


def output_registration(module: nn.Module) -> OutputRegistration | None:
    """The entry that `module` needs in a new process, or None if it needs none."""
    home = sys.modules.get("transformers.utils.output_capturing")
    outputs = getattr(module, "_can_record_outputs", None)
    if home is None or not outputs or not hasattr(home, "_CAN_RECORD_REGISTRY"):
        return None
    return OutputRegistration(home, "_CAN_RECORD_REGISTRY", outputs)
