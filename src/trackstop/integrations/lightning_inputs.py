"""Which module of a LightningModule is served, and showing the packager its inputs."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging.options import Register


def servable(module: LightningModule, register: str | Register) -> tuple[nn.Module, Register]:
    """The module itself if it has a `forward`, else the one child that holds all parameters."""
    register = Register(register) if isinstance(register, str) else register
    if type(module).forward is not LightningModule.forward:
        example = module.example_input_array if register.example is None else register.example
        return module, replace(register, example=example)
    everything = set(module.parameters())
    for child in module.children():
        if set(child.parameters()) == everything and type(child).forward is not nn.Module.forward:
            return child, register
    raise TrackstopError(
        f"{type(module).__name__} has no forward, and no one child with all of its parameters, so "
        "there is nothing to register. Define forward as the prediction that is to be served."
    )


class InputProbe:
    """Finds what the first training step gives a child, for a module that no step calls itself.

    Under DDP the first call is Lightning's own, which runs a whole step.
    """

    def __init__(self, module: LightningModule, wrapped: bool) -> None:
        self._module = module
        self._calls: list[tuple[nn.Module, Any, Any]] = []
        self._awaits_step_call = wrapped  # Lightning's own call comes first.
        self._hooks = ExitStack()
        for each in module.modules():
            if each is module or next(each.parameters(), None) is not None:
                with suppress(RuntimeError):  # A scripted module takes no hooks.
                    hook = each.register_forward_pre_hook(self._note, with_kwargs=True)
                    self._hooks.callback(hook.remove)

    def close(self) -> None:
        """Remove the hooks."""
        self._hooks.close()

    def inputs(self) -> tuple[Any, Any] | None:
        """After the first training step: the arguments, unless that step called the module."""
        self.close()
        if not self._calls or any(module is self._module for module, _, _ in self._calls):
            return None
        return self._calls[0][1:]

    def _note(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._awaits_step_call:
            self._awaits_step_call = False
        elif module is self._module or not self._calls:
            self._calls.append((module, args, kwargs))
