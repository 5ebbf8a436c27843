"""What every format does."""

from pathlib import Path
from typing import Protocol

from trackstop.packaging.options import Register
from trackstop.packaging.sizes import ProbedModel


class FormatError(Exception):
    """A format cannot hold the model. The message is a clause that says why."""


class Format(Protocol):
    """One way to store a model. Both methods raise `FormatError` if it cannot hold this one.

    Attributes:
        failure: The words that introduce a `FormatError` to the user.
        fix: The sentence that follows, if no other format is left to try.
    """

    failure: str
    fix: str

    def write(self, probed: ProbedModel, folder: Path, register: Register) -> None:
        """Write the whole package, with its manifest, into the empty `folder`."""

    def verify(self, probed: ProbedModel, folder: Path, register: Register) -> None:
        """Load the package as its users will, and compare its outputs with the model's."""
