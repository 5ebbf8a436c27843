"""The private names of Lightning and Transformers that observing and packaging a model need."""

import sys
from dataclasses import dataclass
from types import ModuleType

from torch import nn

FABRIC_CHILD = "_original_module"
"""The name of the user's module inside Fabric's wrapper."""

TRAINER_ATTRIBUTES = ("_trainer", "_fabric")
"""The attributes in which a LightningModule holds what trains it."""


def is_running_step_as_forward(module: nn.Module) -> bool:
    """Whether Lightning has put a whole step in the place of `forward`, as it does under DDP."""
    return getattr(vars(module).get("forward"), "__name__", None) == "wrapped_forward"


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
