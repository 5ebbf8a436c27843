"""`Average`, and the object that keeps a run's average up to date and lends it to the model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trackstop.errors import TrackstopError, require, require_number
from trackstop.model.modes import in_mode
from trackstop.model.shards import reshard
from trackstop.optim.average_loads import LoadWatch
from trackstop.optim.average_tensors import AveragedTensors, averageable, put_values
from trackstop.optim.average_window import Window
from trackstop.optim.optimizers import layers
from trackstop.optim.steps import StepObserver


@dataclass(frozen=True)
class Average:
    """Validate and keep an average of the weights. Pass it as `average`.

    The average follows the optimizer's steps, and training itself is unchanged. By default its
    window grows with the run: step n has the weight ``7 / (n + 6)``, so the average is on the
    whole an eighth of the run behind. Validate and check inside `Run.averaged`.

    Args:
        decay: Make it an exponential moving average, in which each step has the weight
            ``1 - decay``. From 0 to below 1.
        device: Where the average is kept, such as "cpu"; by default beside each weight.

    Example:
        >>> import trackstop as ts
        >>> stop = ts.EarlyStopping(2, min_delta=0.01, relative=True)
        >>> with ts.track(model, optimizer, average=ts.Average(), stop=stop) as run:
        ...     for epoch in run.epochs(100):
        ...         train_one_epoch()
        ...         with run.averaged():
        ...             run.check(val_loss=evaluate(model))
        ... # doctest: +SKIP
    """

    decay: float | None = None
    _: KW_ONLY
    device: str | torch.device | None = None

    def __post_init__(self) -> None:
        if self.decay is not None:
            require_number("decay", self.decay, 0, 1, ends="[)")
        if self.device is not None:
            expected = "a device that this machine has, such as 'cpu'"
            require(_can_hold_values(self.device), "device", self.device, expected)


def require_average(average: object) -> None:
    """Refuse a value that `average=` does not take."""
    expected = "ts.Average(), or ts.Average(decay=0.999) for an EMA"
    require(isinstance(average, Average | None), "average", average, expected)


class Averager:
    """A run's average on one rank. Building it validates the options, and installs nothing.

    Args:
        settings: The user's `Average`.
        model: The tracked model.
        optimizers: Those whose steps the average follows.
        sparse_weights: Weights whose exact zeros the average must have too.

    Attributes:
        is_in_model: Whether the model holds the average, and this object the training weights.
    """

    def __init__(
        self,
        settings: Average,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        sparse_weights: Sequence[Tensor] = (),
    ) -> None:
        _require_averageable(optimizers)
        self.is_in_model = False
        self._model, self._optimizers = model, list(dict.fromkeys(optimizers))
        self._window = Window(settings.decay, len(self._optimizers), bool(sparse_weights))
        self._tensors = AveragedTensors(settings.device, sparse_weights)
        self._loads = LoadWatch(model)
        # The ids of the parameters that were not frozen at some step of the latest check's span.
        # `requires_grad` alone will not do: a GAN turns it off for each network in turn.
        self._trained: set[int] = set()

    def attach(self, steps: StepObserver, undo: ExitStack) -> None:
        """Follow steps and loads. Closing `undo` ends that, and puts the training weights back."""
        undo.callback(
            steps.subscribe(before=self._before_step, after=self._after_step, needed_by="average=")
        )
        self._loads.attach(undo)
        undo.callback(self.swap_out)

    def count_check(self) -> None:
        """The average has been judged."""
        self._window.count_check()

    def swap_in(self) -> None:
        """Give the model the average. What has been frozen since the last check is left alone."""
        if self.is_in_model:
            return
        self._follow_loads()
        with self._writing_weights():
            live = averageable(self._model)
            self.is_in_model = True
            self._tensors.swap_in({name: live[name] for name in self._changing(live)})

    def swap_out(self) -> None:
        """Give the model its training weights back, but for those that were loaded meanwhile."""
        if not self.is_in_model:
            return
        with self._writing_weights():
            self._tensors.swap_out(averageable(self._model), self._loads.take())
            self.is_in_model = False

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Have the training weights in the model for the block, whatever it holds around it."""
        was_in_model = self.is_in_model
        self.swap_out()
        yield
        if was_in_model:
            self.swap_in()

    def restart(self) -> None:
        """While set aside: the model's weights have been replaced, and the average is those."""
        self._loads.take()
        self._tensors.restart(averageable(self._model))

    def release(self) -> None:
        """Free the average."""
        self._tensors.clear()

    def state_dict(self) -> dict[str, Any]:
        """While set aside: the counters, and this rank's own tensors, which are not copied."""
        reshard(self._model)
        self._follow_loads()
        live = averageable(self._model)
        return {
            "window": self._window.state_dict(),
            "trained": [name for name, each in live.items() if id(each) in self._trained],
            "tensors": self._tensors.state_dict(),
        }

    def portable_state(self, *, gather: bool) -> dict[str, Any]:
        """`state_dict` as a copy on the CPU. Shards are left out unless all ranks `gather` them.

        While the model holds the average, its own state lacks the training weights, so this has
        them too.
        """
        with_training_weights = self.is_in_model
        with self.set_aside():
            state = self.state_dict()
            live = averageable(self._model)
            state["tensors"] = self._tensors.whole(live, gather=gather)
            if with_training_weights:
                state["training"] = self._tensors.whole_values(live, gather=gather)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Undo `state_dict` or `portable_state`, whose training weights go into the model."""
        if "training" in state:
            with self._writing_weights():
                put_values(state["training"], averageable(self._model))
        live = averageable(self._model)
        self._loads.take()
        self._window.load_state_dict(state["window"])
        self._trained = {id(live[name]) for name in state["trained"] if name in live}
        self._tensors.load_state_dict(state["tensors"], live)

    def _before_step(self, *_: object) -> None:
        if self.is_in_model:
            raise TrackstopError(
                "The optimizer was stepped inside run.averaged(), which would train the average. "
                "Keep only validation and run.check in that block."
            )
        self._follow_loads()

    def _after_step(self, optimizer: Optimizer) -> None:
        if _was_skipped(optimizer):
            return
        if self._window.begin_step():
            self._trained.clear()
        for group in optimizer.param_groups:
            self._trained.update([id(each) for each in group["params"] if each.requires_grad])
        weight = self._window.end_step(self._optimizers.index(optimizer))
        if weight is not None:
            live = averageable(self._model)
            self._tensors.update(live, self._changing(live), weight)

    def _changing(self, live: Mapping[str, Tensor]) -> list[str]:
        """The names of the running statistics, and of the weights that are being trained."""
        return [
            name
            for name, each in live.items()
            if each.requires_grad or id(each) in self._trained or not isinstance(each, nn.Parameter)
        ]

    def _follow_loads(self) -> None:
        if loaded := self._loads.take():
            live = averageable(self._model)
            self._tensors.restart({name: each for name, each in live.items() if id(each) in loaded})

    @contextmanager
    def _writing_weights(self) -> Iterator[None]:
        """Modules drop caches, and undo merges of their weights, when they leave eval mode."""
        reshard(self._model)
        torch.clear_autocast_cache()
        with in_mode(self._model, training=True):
            yield


def _was_skipped(optimizer: Optimizer) -> bool:
    """GradScaler calls a fused optimizer even to skip a step. A GPU is not waited for to ask."""
    found_inf = getattr(optimizer, "found_inf", None)
    return isinstance(found_inf, Tensor) and found_inf.is_cpu and bool(found_inf)


def _can_hold_values(device: str | torch.device) -> bool:
    try:
        return not torch.empty(0, device=device).is_meta
    except (RuntimeError, TypeError, AssertionError, ImportError):  # It depends on the build.
        return False


def _require_averageable(optimizers: Sequence[Optimizer]) -> None:
    if not optimizers:
        raise ValueError("average= needs the optimizer: call ts.track(model, optimizer, ...).")
    for optimizer in (layer for each in optimizers for layer in layers(each)):
        if callable(getattr(optimizer, "eval", None)):
            raise ValueError(
                f"{type(optimizer).__name__} moves the weights to an average of its own in eval(), "
                "so average= would spoil its training. Leave average= out, and call "
                "optimizer.eval() before validating."
            )
