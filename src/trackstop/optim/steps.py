"""Observing the steps of optimizers, whatever wraps them. All that follows steps goes through here.

A step is a call of the innermost optimizer's `step`. That is where SAM's `second_step` ends, and a
call that Accelerate skips while it accumulates never gets there. The step is over when the
wrappers around it have returned, since they may move the weights again, as Lookahead does.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trackstop.compat.torch import run_hook_first, runs_step_hooks
from trackstop.errors import TrackstopError
from trackstop.model.shards import local
from trackstop.optim.optimizers import is_inner_step, layers, overrides_step

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""Those of a call of `step`. The first is the optimizer itself, as in torch's hooks."""

Before = Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], Arguments | None]
After = Callable[[Optimizer], None]

_NO_STEP_SEEN = (
    "The weights have changed, but step() of the optimizer given to ts.track was never called, so "
    "{features} can have no effect. Pass the optimizer whose step() runs. If there is none, as in "
    "the replay of a CUDA graph, keep step() out of the graph, or do without {features}."
)


@dataclass(eq=False)
class _Subscription:
    before: Before | None
    after: After | None
    moves_weights: bool
    needed_by: str | None


class StepObserver:
    """Tells its subscribers of each step of a run's optimizers, from `attach` to `detach`.

    Attributes:
        count: How many steps have begun, of all the optimizers together.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.count = 0
        self._optimizers = list(dict.fromkeys(optimizers))
        self._subscriptions: list[_Subscription] = []
        self._undo = ExitStack()
        self._norms: dict[int, float] = {}  # Of the weights, until a step is seen.

    def attach(self) -> None:
        """Install the hooks."""
        self.detach()
        for optimizer in self._optimizers:
            _Hooks(optimizer, self._before, self._after).attach(self._undo)

    def detach(self) -> None:
        """Remove the hooks. It can be called at any time."""
        self._undo.close()

    def subscribe(
        self,
        *,
        before: Before | None = None,
        after: After | None = None,
        moves_weights: bool = False,
        needed_by: str | None = None,
    ) -> Callable[[], None]:
        """Follow the steps, and return the function that ends this. Neither callback is compiled.

        A fused optimizer is stepped even when `GradScaler` skips the update; its `found_inf` is
        then a tensor that is not 0.

        Args:
            before: Gets the optimizer, as the run knows it, and the arguments of `step`. It may
                return other arguments.
            after: Gets the optimizer, once a step.
            moves_weights: Whether `after` changes the weights. It then runs before the others,
                and before the user's own hooks.
            needed_by: The option that would have no effect without steps, for `require_seen`.
        """
        subscription = _Subscription(before, after, moves_weights, needed_by)
        self._subscriptions.append(subscription)
        return lambda: self._subscriptions.remove(subscription)

    def note_weights(self) -> None:
        """Training may begin here. What has changed the weights so far was preparation."""
        if self._features_without_steps():
            self._norms = self._measure_weights()

    def require_seen(self, *, may_be_baseline: bool) -> None:
        """At a check: raise if an option needs steps, and the weights are trained without any.

        Args:
            may_be_baseline: Whether this is a first check outside any loop. The script may have
                loaded weights before it, so a change counts only if there are gradients too.
        """
        if not (features := self._features_without_steps()):
            return
        before, self._norms = self._norms, self._measure_weights()
        if may_be_baseline and all(weight.grad is None for weight in self._weights()):
            return
        if any(before.get(key, now) != now for key, now in self._norms.items()):
            raise TrackstopError(_NO_STEP_SEEN.format(features=" and ".join(features)))

    def _features_without_steps(self) -> list[str]:
        if self.count:
            return []
        return sorted({each.needed_by for each in self._subscriptions if each.needed_by})

    def _weights(self) -> list[Tensor]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [weight for group in groups for weight in group["params"]]

    @torch.no_grad()
    def _measure_weights(self) -> dict[int, float]:
        """By value, since the replay of a graph leaves no other trace."""
        norms = {}
        for weight in self._weights():
            values = local(weight)
            if type(values) in (Tensor, torch.nn.Parameter) and values.is_floating_point():
                norms[id(weight)] = float(torch.linalg.vector_norm(values).nan_to_num())
        return norms

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        self.count += 1
        for subscription in self._subscriptions:
            if subscription.before:
                args, kwargs = subscription.before(optimizer, args, kwargs) or (args, kwargs)
        return args, kwargs

    def _after(self, optimizer: Optimizer, moves_weights: bool) -> None:
        for subscription in self._subscriptions:
            if subscription.after and subscription.moves_weights == moves_weights:
                subscription.after(optimizer)


class _Hooks:
    """Calls `before` and `after` around the steps of one optimizer."""

    def __init__(
        self, optimizer: Optimizer, before: Before, after: Callable[[Optimizer, bool], None]
    ) -> None:
        self._optimizer, self._before, self._after = optimizer, before, after
        *self._wrappers, self._innermost = layers(optimizer)
        self._has_torch_hooks = runs_step_hooks(self._innermost)
        self._hooks_run_twice = self._has_torch_hooks and overrides_step(self._innermost)
        self._running_wrappers = 0
        self._step_is_unreported = False

    def attach(self, undo: ExitStack) -> None:
        innermost = self._innermost
        if self._has_torch_hooks:
            undo.enter_context(innermost.register_step_pre_hook(_uncompiled(self._begin)))
            for moves_weights in (True, False):
                hook = _uncompiled(functools.partial(self._end, moves_weights))
                handle = undo.enter_context(innermost.register_step_post_hook(hook))
                if moves_weights:
                    run_hook_first(handle)
        else:
            _replace_step(innermost, self._step_without_hooks, undo)
        for wrapper in self._wrappers:
            _replace_step(wrapper, self._step_of_wrapper, undo)

    def _begin(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._hooks_run_twice and is_inner_step(self._innermost):
            return None
        return self._before(self._optimizer, args, kwargs)

    def _end(self, moves_weights: bool, *_: object) -> None:
        if self._running_wrappers:
            self._step_is_unreported = True
        elif not (self._hooks_run_twice and is_inner_step(self._innermost)):
            self._after(self._optimizer, moves_weights)

    def _step_without_hooks(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = (self._innermost, *args), kwargs
        args, kwargs = self._begin(self._innermost, *given) or given
        loss = step(*args[1:], **kwargs)
        self._end(True)
        self._end(False)
        return loss

    def _step_of_wrapper(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._running_wrappers += 1
        try:
            loss = step(*args, **kwargs)
        finally:
            self._running_wrappers -= 1
        if self._step_is_unreported and not self._running_wrappers:
            self._step_is_unreported = False
            self._after(self._optimizer, True)
            self._after(self._optimizer, False)
        return loss


def _replace_step(optimizer: Any, around: Callable[..., Any], undo: ExitStack) -> None:
    """Have this one object call ``around(step, *args, **kwargs)``, as torch's schedulers do."""
    original, had_own_step = optimizer.step, "step" in vars(optimizer)
    call = _uncompiled(functools.partial(around, original))

    @functools.wraps(original)  # With the mark that a scheduler may have left on it.
    def step(_: object, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    def put_back() -> None:
        nonlocal call
        call = original  # A scheduler that was made in the block goes on calling `step`.
        if optimizer.step is replacement and had_own_step:
            optimizer.step = original
        elif optimizer.step is replacement:
            del optimizer.step

    step.__wrapped__ = getattr(type(optimizer), "step", original)  # GradScaler reads the signature.
    optimizer.step = replacement = MethodType(step, optimizer)
    undo.callback(put_back)


def _uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a hook out of a compiled optimizer step, at no cost to one that is not compiled."""
    untraced = torch.compiler.disable(hook)

    def call(*args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling():
            return untraced(*args, **kwargs)
        return hook(*args, **kwargs)

    return call
