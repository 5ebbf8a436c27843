"""Accelerate's private names."""

from typing import Any

WRAPPED_FORWARD = "_original_forward"
"""Where a module keeps its own `forward` while Accelerate runs that under autocast."""


def undo_mixed_precision(attributes: dict[str, Any]) -> None:
    """In a copy of a module's attributes, put back the `forward` that Accelerate wrapped."""
    if WRAPPED_FORWARD in attributes:
        attributes["forward"] = attributes.pop(WRAPPED_FORWARD)
