"""Noticing validation that the model's own hook does not see as it runs.

A script may call `forward`, another method or a submodule, or call the model in compiled code.
"""

from collections.abc import Callable

import torch
from torch import nn

from trackstop.model.observer import CallObserver, first_values


class LayerWatch:
    """Watches one trained layer in place of the model. It begins switched on.

    Args:
        model: The tracked model, which is not sharded.
        observer: Its observer.
        on_validation: Is called when the layer runs in eval mode without gradients, other than
            within a call of the model.
        on_training: Is called when it runs with gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        observer: CallObserver,
        on_validation: Callable[[], None],
        on_training: Callable[[], None],
    ) -> None:
        self._observer = observer
        self._switch: Callable[[bool], None] | None = None
        layer = _last_trained_layer(model)
        if layer is None:
            return

        def on_output(_: object) -> None:
            if observer.is_in_validation_call:
                return
            if torch.is_grad_enabled():
                on_training()
            elif not layer.training:
                on_validation()

        observer.traced_weight = next(each for each in layer.parameters() if each.requires_grad)
        self._switch = observer.watch_layer(layer, on_output)

    def switch(self, *, on: bool) -> None:
        """Watch the layer, or leave it alone."""
        if self._switch:
            self._switch(on)

    def compiled_call_had_other_weights(self) -> bool:
        """Whether the weights have changed since a compiled validation after the last check."""
        observer = self._observer
        values, observer.traced_values = observer.traced_values, None
        if values is None or observer.traced_weight is None:
            return False
        try:
            return not torch.allclose(values, first_values(observer.traced_weight), 0, 0, True)
        except RuntimeError:  # A CUDA graph has reused the memory, or the model has been moved.
            return False


def _last_trained_layer(model: nn.Module) -> nn.Module | None:
    # A hook anywhere inside an encoder layer would turn off its fast path.
    fused = [each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer)]
    excluded = {inner for each in fused for inner in each.modules()}
    for layer in reversed(list(model.modules())):
        own = list(layer.parameters(recurse=False))
        is_trained = any(each.requires_grad for each in own)
        is_plain = all(type(each) is nn.Parameter for each in own)
        takes_hooks = layer not in excluded and not isinstance(layer, torch.jit.ScriptModule)
        if is_trained and is_plain and takes_hooks:
            return layer
    return None
