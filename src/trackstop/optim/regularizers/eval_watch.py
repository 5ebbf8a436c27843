"""Noticing a validation pass that ran with dropout still on."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from trackstop.optim.regularizers.module_hooks import keep_private
from trackstop.optim.regularizers.selection import Place, layers


def own_dropout(model: nn.Module) -> list[Place]:
    """The model's own active dropout layers that can be watched."""
    return [
        place
        for place in layers(model)
        if isinstance(place.target, _DropoutNd)
        and place.target.p > 0
        # A hook anywhere inside this layer would turn off its fast path.
        and not place.matches(nn.TransformerEncoderLayer)
    ]


class EvalWatch:
    """Watches one layer for a pass in training mode from which nothing was learned.

    The mode at the check says nothing: scripts switch back to training after they validate, or
    check a training loss. So a pass is suspect if no backward pass or optimizer step followed it,
    and no pass in eval mode accompanied it.
    """

    def __init__(self, place: Place) -> None:
        self._layer = place.path[-1]
        # Hooks of a torch.compile wrapper run outside the compiled code.
        self._site = next((m for m in place.path if "_orig_mod" in m._modules), self._layer)
        self._suspect = self._evaluated = False
        self._follows_backward = True

    def attach(self, optimizers: Sequence[Optimizer], undo: ExitStack) -> None:
        """Install the hooks; closing `undo` removes them."""
        saw = self._saw

        # A plain, typed function, so that torch.jit.script can compile it, to nothing.
        def note(_, inputs: tuple[Tensor], output: Tensor) -> None:  # type: ignore[no-untyped-def]
            if not is_scripting():  # noqa: SIM102
                if not torch.compiler.is_compiling():
                    saw(output)

        keep_private(self._site.register_forward_hook(note), undo)
        for optimizer in optimizers:
            undo.enter_context(optimizer.register_step_post_hook(self._learned))

    def validated_in_training_mode(self) -> bool:
        """Give the verdict on the passes since the last training step, and start afresh."""
        verdict = self._suspect and not self._evaluated
        self._learned()
        # Following passes into backward costs a hook a step; one check shows how a script works.
        self._follows_backward = False
        return verdict

    def _saw(self, output: object) -> None:
        if not self._layer.training:
            self._evaluated = True
        elif not torch.is_grad_enabled():
            self._suspect = True
        else:
            self._suspect = False
            if self._follows_backward and isinstance(output, Tensor) and output.grad_fn:
                self._suspect = True
                output.grad_fn.register_prehook(self._learned)

    def _learned(self, *_: object) -> None:
        self._suspect = self._evaluated = False
