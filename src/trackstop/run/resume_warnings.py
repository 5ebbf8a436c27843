"""Warnings for step loops that a resume cannot bring back to where they were."""

import logging
from collections.abc import Iterable

import torch

from trackstop.compat.torch import is_amid_a_data_loader
from trackstop.journal.points import SeriesState

_log = logging.getLogger("trackstop")

_FIX = "Loop with `for step in run.steps(n)`, which goes on at the right step."


def warn_of_own_steps() -> None:
    """The script counts its steps itself, outside any loop of the run's."""
    _log.warning(
        "trackstop: resume= restores the weights, but cannot send a loop of your own to its "
        "step. %s",
        _FIX,
    )


def warn_of_nothing_saved() -> None:
    """A loop of `run.steps` is resumed that had logged, but never checked."""
    _log.warning(
        "trackstop: this run starts again from step 0, because run.steps saves its state at the "
        "steps that make a check, and it had made none. Call run.check every so often, with the "
        "training loss if there is no validation."
    )


def warn_if_batches_restart(saved: Iterable[object]) -> None:
    """Warn of a loader that is part of the way through, unless a source of data is `saved`."""
    if any(isinstance(each, Iterable) and not isinstance(each, torch.nn.Module) for each in saved):
        return
    if is_amid_a_data_loader():
        _log.warning(
            "trackstop: a resume goes on at the right step, but your DataLoader would start again "
            "from its first batch. Choose batches by the step or at random, or pass a loader with "
            "a state_dict, such as torchdata's StatefulDataLoader, in state=."
        )


def warn_if_restarted(before: SeriesState, now: SeriesState) -> None:
    """Warn if a key has been logged since the resume, and has got no further than it was."""
    for key, (next_step, count) in before.items():
        next_step_now, count_now = now.get(key, (next_step, count))
        if count_now > count and next_step_now <= next_step:
            _log.warning(
                "trackstop: this run is resumed with the weights of step %d, but %r is logged at "
                "step %d: the loop has started again, and trains its early steps twice. %s",
                *(next_step - 1, key, next_step_now - 1, _FIX),
            )
            return
