"""Noticing a validation pass that ran with dropout still on."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from trackstop.model.observer import CallObserver
from trackstop.optim.regularizers.selection import Place, layers
from trackstop.optim.steps import StepObserver

_DROPOUT_LAYERS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


def own_dropout(model: nn.Module) -> list[Place]:
    """The model's own active dropout layers that can be watched."""
    return [
        place
        for place in layers(model)
        if isinstance(place.target, _DROPOUT_LAYERS)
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
        self._path = place.path
        self._layer = place.path[-1]
        self._saw_suspect_pass = False
        self._saw_eval_pass = False
        self._watches_backward = True

    def attach(self, observer: CallObserver, steps: StepObserver, undo: ExitStack) -> None:
        """Start watching; closing `undo` ends it."""
        undo.callback(observer.subscribe_to_outputs(self._path, self._on_output))
        undo.callback(steps.subscribe(after=self._forget_passes))

    def validated_in_training_mode(self) -> bool:
        """Give the verdict on the passes since the last training step, and start afresh."""
        verdict = self._saw_suspect_pass and not self._saw_eval_pass
        self._forget_passes()
        # Following passes into backward costs a hook a step; one check shows how a script works.
        self._watches_backward = False
        return verdict

    def _on_output(self, output: object) -> None:
        if not self._layer.training:
            self._saw_eval_pass = True
        elif not torch.is_grad_enabled():
            self._saw_suspect_pass = True
        elif self._watches_backward and isinstance(output, Tensor) and output.grad_fn:
            self._saw_suspect_pass = True
            output.grad_fn.register_prehook(self._forget_passes)
        else:
            self._saw_suspect_pass = False

    def _forget_passes(self, *hook_arguments: object) -> None:
        self._saw_suspect_pass = False
        self._saw_eval_pass = False
