"""What a check learns of its validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trackstop.model.attributes import Attributes
from trackstop.packaging.recording import Recorded


@dataclass
class Validated:
    """What a check's validation ran on.

    Attributes:
        recorded: The call to serve, on rank 0.
        attributes: As they were before its first call.
        weights: Reads its weights, if the model holds others now.
        doubt: Why its weights are not known for sure, if they are not.
        is_lost: Whether they are known to be others than those that the check keeps.
        drew_random: Whether its first call used torch's generator.
    """

    recorded: Recorded | None = None
    attributes: Attributes | None = None
    weights: Callable[[], dict[str, Any]] | None = None
    doubt: str | None = None
    is_lost: bool = False
    drew_random: bool = False
