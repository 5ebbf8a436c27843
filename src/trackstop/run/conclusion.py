"""Why a run ended, and what becomes of its model."""

from dataclasses import dataclass

from trackstop.events import Stopped
from trackstop.journal.records import ModelToRegister


@dataclass(frozen=True)
class Conclusion:
    """What the end record is made from.

    Attributes:
        note: Why the model was packaged as code, or is not registered.
        packaging_failed: Whether there was a model to register, and it could not be packaged.
    """

    stop: Stopped
    model: ModelToRegister | None = None
    note: str | None = None
    packaging_failed: bool = False
