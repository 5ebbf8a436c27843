"""Combining `decay` with the Trainer's own schedule, which would overwrite every cut."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer

from trackstop.controllers.decay import Schedule
from trackstop.optim import schedulers
from trackstop.optim.optimizers import layers
from trackstop.optim.rates import Decay


class SchedulerStandIn:
    """What the Trainer holds while the run steps its scheduler.

    Stepping it does nothing, and it reports the rates that were really used. The rest, such as
    `state_dict` for checkpoints, is the scheduler's own.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        self.remember_rates()

    def remember_rates(self, *_: object) -> None:
        """Before each optimizer step: the Trainer asks after it, when the rates have moved on."""
        self._rates = [group["lr"] for group in self._scheduler.optimizer.param_groups]

    def step(self) -> None:
        """The run has stepped the scheduler already."""

    def get_last_lr(self) -> list[float]:
        """The rates of the latest optimizer step, cuts included."""
        return self._rates

    def __getattr__(self, name: str) -> Any:
        if name == "_scheduler":  # A copy is asked for attributes before it has any.
            raise AttributeError(name)
        return getattr(self._scheduler, name)


def with_trainers_schedule(
    decay: Sequence[Decay], trainer: Trainer, undo: ExitStack
) -> Sequence[Decay]:
    """`decay`, and the Trainer's scheduler if it would undo that. `undo` gives it back."""
    scheduler = trainer.lr_scheduler
    given = [getattr(item, "scheduler", item) for item in decay]
    if not isinstance(scheduler, LRScheduler) or scheduler in given:
        return decay
    if not schedulers.overwrites(scheduler):
        return decay
    stand_in = SchedulerStandIn(scheduler)
    undo.enter_context(
        layers(scheduler.optimizer)[-1].register_step_pre_hook(stand_in.remember_rates)
    )
    for holder in (trainer, trainer.callback_handler):  # The second shows it to other callbacks.
        holder.lr_scheduler = stand_in
        undo.callback(setattr, holder, "lr_scheduler", scheduler)
    return [*decay, Schedule(scheduler, every="step")]
