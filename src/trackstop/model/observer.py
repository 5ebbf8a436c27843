"""The one observer of the model's calls.

It owns the hooks, so that subscribers need not know about wrappers, torch.compile, TorchScript or
copies of the model. It installs nothing until somebody subscribes.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Lock, get_ident
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

from trackstop.compat import torch as torch_compat
from trackstop.compat.lightning import is_running_step_as_forward
from trackstop.model.hooks import hide_from_copies, switch_of

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
OnOutput = Callable[[object], None]


class ObservedCall(NamedTuple):
    """One ``model(*args, **kwargs)``. The arguments are the user's own: copy what you keep.

    Attributes:
        training: It was made in training mode and with gradients. Any other may be validation.
        eval_mode: The model was in eval mode.
        compiled: It was made inside compiled code and is reported late. There, gradients alone
            tell training from validation.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool
    eval_mode: bool = False
    compiled: bool = False


class InputSubscriber(Protocol):
    """Is told what the model is called with.

    Attributes:
        wants_training_calls: While this is false, a training step does not call `on_call`.
    """

    wants_training_calls: bool

    def on_call(self, call: ObservedCall) -> OnOutput | None:
        """Look at a call before `forward` runs, or at a compiled one afterwards.

        Returns:
            What to call with the output of a validation call, or with None if it raises.
        """


@dataclass(slots=True)
class _RunningCall:
    """A validation call that has not returned. `depth` counts the calls within it."""

    thread: int
    listeners: list[OnOutput]
    hook: RemovableHandle | None = None
    depth: int = 0


class CallObserver:
    """Tells its subscribers about the calls of `model`, until `close`.

    Calls that `forward` makes of the model itself during validation are not reported.

    Attributes:
        trains_in_eval_mode: While this is true, every call with gradients counts as training.
        misses_calls: Whether validation calls have overlapped in threads, as under DataParallel.
            Only one of those at a time is reported.
        traced_weight: A weight of which compiled validation is to copy a few values.
        traced_values: That copy, unless compiled training has followed.
    """

    def __init__(self, model: nn.Module) -> None:
        self.trains_in_eval_mode = self.misses_calls = False
        self.traced_weight: Tensor | None = None
        self.traced_values: Tensor | None = None
        self._one_call = Lock()
        self._model = model
        self._is_compiled_in_place = False
        self._running: _RunningCall | None = None
        self._subscribers: list[InputSubscriber] = []
        self._compiled_training: _Arguments | None = None
        self._compiled_validation: _Arguments | None = None
        self._hooks = ExitStack()

    def subscribe_to_inputs(self, subscriber: InputSubscriber) -> None:
        """Report each call of the model to `subscriber`, before the user's hooks can change it."""
        if not self._subscribers:
            self._add_input_hook()
        self._subscribers.append(subscriber)

    def subscribe_to_outputs(
        self, path: Sequence[nn.Module], on_output: Callable[[object], None]
    ) -> Callable[[], None]:
        """Call `on_output` with each output of a module, and return the function that ends this.

        Compiled code reports nothing. If `path` goes through a torch.compile wrapper, whose hooks
        run outside the compiled code, the wrapper's output is reported instead.

        Args:
            path: The modules from the model down to the one to watch, which may be the model.
            on_output: What to call.
        """
        wrappers = [m for m in path if torch_compat.inside_compile_wrapper(m) is not None]
        watched = wrappers[0] if wrappers else path[-1]
        subscription = self._hooks.enter_context(ExitStack())
        hide_from_copies(_add_output_hook(watched, on_output), subscription)
        return subscription.close

    def watch_layer(self, layer: nn.Module, on_output: OnOutput) -> Callable[[bool], None]:
        """As `subscribe_to_outputs`, but return a function that turns the reports off and on."""
        hook = _add_output_hook(layer, on_output)
        hide_from_copies(hook, self._hooks)
        return switch_of(hook)

    @property
    def is_in_validation_call(self) -> bool:
        """Whether a validation call of the model has begun and not yet returned."""
        return self._running is not None

    def report_compiled_calls(self) -> None:
        """Report the last training call and the last validation call made inside compiled code."""
        if self._running:  # Ctrl-C has left it without its hook being called.
            self._end_call(self._running, None)
        if self._compiled_training is None and self._compiled_validation is None:
            return
        waiting = [(self._compiled_validation, False), (self._compiled_training, True)]
        self._compiled_training = self._compiled_validation = None
        for arguments, training in waiting:
            for subscriber in self._subscribers:
                if arguments and (subscriber.wants_training_calls or not training):
                    subscriber.on_call(ObservedCall(*arguments, training, compiled=True))

    def on_close(self, callback: Callable[[], None]) -> None:
        """Have `close` call this, for a subscriber with hooks of its own."""
        self._hooks.callback(callback)

    def close(self) -> None:
        """Report what is waiting, and remove the hooks. It can be called more than once."""
        with self._hooks:
            self.report_compiled_calls()
        self._subscribers.clear()

    def _add_input_hook(self) -> None:
        # Inside the wrappers that validation often bypasses, but outside a compiled one.
        model = self._model
        while isinstance(model, DataParallel | DistributedDataParallel | AveragedModel):
            model = model.module
        if isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
            return
        torch_compat.never_compile_alone(CallObserver._before_call.__code__)
        torch_compat.never_compile_alone(CallObserver._after_call.__code__)
        if undo := torch_compat.run_around_compiled_call(
            model, self._before_call, self._after_call
        ):
            self._is_compiled_in_place = True
            self._hooks.callback(undo)
        else:
            hook = model.register_forward_pre_hook(
                self._before_call, prepend=True, with_kwargs=True
            )
            hide_from_copies(hook, self._hooks)

    def _before_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if is_dynamo_compiling():
            # A bare assignment adds no guard to the user's graph, and does not break it.
            if torch.is_grad_enabled():
                self._compiled_training, self.traced_values = (args, kwargs), None
            else:
                self._compiled_validation = (args, kwargs)
                if self.traced_weight is not None:
                    self.traced_values = first_values(self.traced_weight)
            return
        if torch.is_grad_enabled() and (module.training or self.trains_in_eval_mode):
            for subscriber in self._subscribers:
                if subscriber.wants_training_calls and _is_real(module, args, kwargs):
                    subscriber.on_call(ObservedCall(args, kwargs, training=True))
        elif (running := self._running) and running.thread == get_ident():
            running.depth += 1
        elif _is_real(module, args, kwargs):
            self._begin_call(module, ObservedCall(args, kwargs, False, not module.training))

    def _begin_call(self, module: nn.Module, call: ObservedCall) -> None:
        if not self._one_call.acquire(blocking=False):
            self.misses_calls = True
            return
        running = self._running = _RunningCall(get_ident(), [])
        # Only for this call, so that training steps do not pay for a second hook.
        if not self._is_compiled_in_place:
            running.hook = module.register_forward_hook(self._after_call, always_call=True)
        for subscriber in self._subscribers:
            if listener := subscriber.on_call(call):
                running.listeners.append(listener)

    def _after_call(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        running = self._running
        if is_dynamo_compiling() or running is None or running.thread != get_ident():
            return
        if running.depth:
            running.depth -= 1
        else:
            self._end_call(running, output)

    def _end_call(self, running: _RunningCall, output: object) -> None:
        self._running = None
        if running.hook:
            running.hook.remove()
        try:
            for listener in running.listeners:
                listener(output)
        finally:
            self._one_call.release()


def first_values(weight: Tensor) -> Tensor:
    """A copy of the first few values of `weight`."""
    return weight.detach().reshape(-1)[:16].clone()


def _add_output_hook(module: nn.Module, on_output: OnOutput) -> RemovableHandle:
    # A plain, typed function, so that torch.jit.script can compile it, to nothing.
    def report(_, inputs: tuple[Tensor], output: Tensor) -> None:  # type: ignore[no-untyped-def]
        if not is_scripting():  # noqa: SIM102
            if not torch.compiler.is_compiling():
                on_output(output)

    return module.register_forward_hook(report)


def _is_real(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is a call of `forward` on values, rather than a trace or a whole step."""
    if is_running_step_as_forward(module):
        return False
    if torch.jit.is_tracing() or torch_compat.in_fake_mode():  # type: ignore[attr-defined, no-untyped-call]
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return not any(map(torch_compat.has_no_values, tensors))
