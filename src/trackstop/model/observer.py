"""The one observer of the model's calls."""

from contextlib import ExitStack

from torch import nn


class CallObserver:
    """Holds the hooks that watch `model` being called, until `close`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.hooks = ExitStack()

    def close(self) -> None:
        """Remove the hooks."""
        self.hooks.close()
