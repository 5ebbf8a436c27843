"""What happens around one optimizer's step: penalty gradients before, constraints after."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from trackstop.compat.torch import add_all, clamp_all, multiply_all, scaled_signs
from trackstop.errors import TrackstopError
from trackstop.model.shards import is_sharded, local
from trackstop.optim.optimizers import is_built_in
from trackstop.optim.regularizers.max_norm import MaxNorm, Units
from trackstop.optim.regularizers.penalties import Penalty
from trackstop.optim.steps import Arguments, StepObserver

Group = dict[str, Any]

# Elements per foreach call. It bounds the temporary memory; on a CPU it also keeps that in cache.
_CPU_BATCH, _DEVICE_BATCH = 1 << 18, 1 << 26


@dataclass
class Plan:
    """The regularizers that act on weights, each with its selected parameters."""

    gradients: list[tuple[Penalty, list[nn.Parameter]]] = field(default_factory=list)
    shrinks: list[tuple[Penalty, list[nn.Parameter]]] = field(default_factory=list)
    limits: list[tuple[MaxNorm, list[nn.Parameter], dict[int, Units]]] = field(default_factory=list)


class StepHooks:
    """Carries out a plan at each step of one optimizer.

    Groups, rates and frozen flags are read at every step, because loading a state dict replaces
    the groups, and fine-tuning thaws layers and adds groups as it goes.
    """

    def __init__(self, plan: Plan, optimizer: Optimizer) -> None:
        self._plan = plan
        self._optimizer = optimizer
        self._batch_skipped = False

    def attach(self, steps: StepObserver, undo: ExitStack) -> None:
        """Follow the steps; closing `undo` ends it."""
        before = self._before if self._plan.gradients else None
        undo.callback(
            steps.subscribe(
                before=before, after=self._after, moves_weights=True, needed_by="regularize="
            )
        )

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if optimizer is not self._optimizer:
            return None
        # A closure clears and recomputes the gradients, so the penalty has to follow it.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": partial(self._call_with_penalty, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._call_with_penalty, args[1]), *args[2:]), kwargs
        self._add_gradients()
        return None

    def _call_with_penalty(
        self, closure: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Call the step's closure, and add the penalty to the gradients and loss that it made."""
        loss = closure(*args, **kwargs)
        groups = self._optimizer.param_groups
        # This is how Lightning skips a batch.
        if loss is None and all(p.grad is None for group in groups for p in group["params"]):
            self._batch_skipped = True
            return None
        self._add_gradients()
        # A line search needs the value that goes with the gradient; torch's others never read it.
        may_read_loss = isinstance(self._optimizer, LBFGS) or not is_built_in(self._optimizer)
        if may_read_loss and isinstance(loss, Tensor | float):
            return loss + self._penalty_value()
        return loss

    @torch.no_grad()
    def _penalty_value(self) -> float:
        value = 0.0
        for penalty, selected in self._plan.gradients:
            share = penalty.share(selected)
            for group, batch in self._batches(selected):
                value += penalty.value(batch).item() * share * _direction(group)
        return value

    @torch.no_grad()
    def _add_gradients(self) -> None:
        # GradScaler leaves the unscaling to fused optimizers, and tells them the scale this way.
        scale = getattr(self._optimizer, "grad_scale", None)
        for penalty, selected in self._plan.gradients:
            l1, l2 = penalty.coefficients
            share = penalty.share(selected)
            for group, batch in self._batches(selected):
                factor = share * _direction(group)
                _add_gradient(batch, l1 * factor, 2 * l2 * factor, scale)

    @torch.no_grad()
    def _after(self, optimizer: Optimizer) -> None:
        if optimizer is not self._optimizer:
            return
        skipped, self._batch_skipped = self._batch_skipped, False
        if skipped:
            return
        for penalty, selected in self._plan.shrinks:
            strength: float | Tensor = penalty.coefficients[0] * penalty.share(selected)
            # A fused optimizer is called even when GradScaler skips the step.
            found_inf = getattr(optimizer, "found_inf", None)
            if found_inf is not None:
                strength = torch.where(found_inf == 0, strength, 0.0)
            for group, batch in self._batches(selected):
                _shrink([local(weight) for weight in batch], group["lr"], strength)
        for constraint, selected, layouts in self._plan.limits:
            for _group, batch in self._batches(selected):
                for weight in batch:
                    constraint.project(weight, layouts[id(weight)])

    def _batches(self, selected: Sequence[Tensor]) -> Iterator[tuple[Group, list[Tensor]]]:
        """The trainable ones that this optimizer holds, in lists fit for one foreach call."""
        wanted = set(map(id, selected))
        for group in self._optimizer.param_groups:
            alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
            for weight in group["params"]:
                if id(weight) in wanted and weight.requires_grad:
                    alike.setdefault((weight.device, weight.dtype), []).append(weight)
            for (device, _), weights in alike.items():
                limit = _CPU_BATCH if device.type == "cpu" else _DEVICE_BATCH
                for batch in _split(weights, limit):
                    yield group, batch


def _direction(group: Group) -> int:
    return -1 if group.get("maximize") else 1


def _split(weights: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    start = size = 0
    for end, weight in enumerate(weights, 1):
        size += weight.numel()
        if size >= limit or end == len(weights):
            yield weights[start:end]
            start, size = end, 0


def _add_gradient(
    batch: list[Tensor], of_sign: float, of_weight: float, scale: Tensor | None
) -> None:
    """Add ``(of_sign * sign(w) + of_weight * w) * scale`` to each gradient."""
    grads = [_gradient(weight) for weight in batch]
    weights = [local(weight) for weight in batch]
    if scale is not None:
        if weights[0].dtype == torch.float16:
            raise TrackstopError(
                "A scaled penalty could overflow float16 gradients after GradScaler has checked "
                "them. Keep the parameters in float32 and use torch.autocast."
            )
        scale = _scalar_on(weights[0].device, scale)
    if of_weight:
        add_all(grads, weights if scale is None else multiply_all(weights, scale), of_weight)
    if of_sign:
        add_all(grads, scaled_signs(weights, scale), of_sign)


def _gradient(weight: Any) -> Tensor:
    """The local part of the gradient, laid out like the weight."""
    grad = weight.grad
    if grad is None:  # In the loss, the penalty would reach a weight that this batch did not use.
        grad = weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    elif grad.is_sparse:
        raise TrackstopError(
            f"A penalty cannot be added to the sparse gradient of a {tuple(weight.shape)} "
            "parameter: leave it out with exclude=, or make its gradient dense."
        )
    elif is_sharded(grad) and grad.placements != weight.placements:
        grad = weight.grad = grad.redistribute(placements=weight.placements)
    return local(grad)


def _shrink(weights: list[Tensor], rate: float | Tensor, strength: float | Tensor) -> None:
    """Move each weight ``rate * strength`` towards zero, but not past it."""
    # Reading a tensor as a number would make the host wait for the device.
    if isinstance(rate, Tensor):
        rate = _scalar_on(weights[0].device, rate)
    if isinstance(strength, Tensor):
        strength = _scalar_on(weights[0].device, strength)
    distance = rate * strength
    if isinstance(distance, Tensor):
        add_all(weights, [weight.clamp(-distance, distance) for weight in weights], -1)
    else:
        add_all(weights, clamp_all(weights, distance), -1)


def _scalar_on(device: torch.device, value: Tensor) -> Tensor:
    return value.to(device, non_blocking=device.type == "cuda").reshape(())
