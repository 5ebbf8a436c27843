"""Which module of a LightningModule is served, and showing the packager its inputs."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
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
    """Calls the module once with the inputs of its first training step, if no step does.

    The packager learns from the first call in eval mode. It sees none if steps go straight to a
    child, and under DDP it would see Lightning's own call, which runs a whole step.
    """

    def __init__(self, module: LightningModule, wrapped: bool) -> None:
        self._module, self._wrapped = module, wrapped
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

    def perform(self) -> None:
        """After the first training step: make the call."""
        self.close()
        module, calls = self._module, self._calls
        own = [call for call in calls if call[0] is module]
        if not calls or (own and not self._wrapped):
            return
        _, args, kwargs = (own or calls)[0]
        modes = {each: each.training for each in module.modules()}
        devices = [module.device] if module.device.type == "cuda" else []
        try:
            module.eval()
            # If forward refuses a child's inputs, packaging says so and asks for an example.
            with torch.no_grad(), torch.random.fork_rng(devices), suppress(Exception):
                module(*args, **kwargs)
        finally:
            for each, training in modes.items():
                each.training = training

    def _note(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._awaits_step_call:
            self._awaits_step_call = False
        elif module is self._module or not self._calls:
            self._calls.append((module, args, kwargs))
