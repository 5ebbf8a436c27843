"""Accelerate's private names."""

from typing import Any


def undo_mixed_precision(attributes: dict[str, Any]) -> None:
    """In a copy of a module's attributes, put back the `forward` that Accelerate wrapped."""
    if "_original_forward" in attributes:
        attributes["forward"] = attributes.pop("_original_forward")
