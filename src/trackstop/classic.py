"""A drop-in for the `EarlyStopping` class that is copied from one PyTorch project to the next."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch

from trackstop.controllers import stopping
from trackstop.controllers.comparison import Ties
from trackstop.controllers.protocol import Observation
from trackstop.errors import require, require_choice, require_int, require_number
from trackstop.events import Event, Stopped
from trackstop.run.values import scalar
from trackstop.system.files import replacing

if TYPE_CHECKING:
    from trackstop.run.run import Run


class EarlyStopping:
    """Save the model when the validation loss improves, and say when patience has run out.

    A loss improves if it is at least `delta` below the last one that did, so with no `delta` a
    tie improves. NaN and infinity never do.

    Args:
        patience: Losses in a row without improvement after which `early_stop` is true.
        verbose: Also report each save.
        delta: The least gain that counts.
        path: The checkpoint's file, for calls that give no folder.
        trace_func: Receives the messages.
        ties: With "miss", a loss must be more than `delta` below, so a flat curve stops. That is
            how the `early-stopping-pytorch` package has judged since October 2024.
        run: A tracked run. Each call is then its check, and a stop is its reason.

    Attributes:
        counter: Losses in a row without improvement.
        best_score: The negated loss of the checkpoint; None before there is one.
        val_loss_min: That loss.
        best_val_loss: That loss too, but None before there is a checkpoint.
        early_stop: Whether to leave the loop.

    Example:
        >>> import os, torch
        >>> stopper = EarlyStopping(patience=1, path=os.devnull)
        >>> for val_loss in (0.5, 0.6):
        ...     stopper(val_loss, torch.nn.Linear(2, 1))
        EarlyStopping counter: 1 out of 1
        >>> stopper.early_stop
        True
    """

    def __init__(
        self,
        patience: int = 7,
        verbose: bool = False,
        delta: float = 0,
        path: str | os.PathLike[str] = "checkpoint.pt",
        trace_func: Callable[[str], object] = print,
        *,
        ties: Ties = "improve",
        run: "Run | None" = None,
    ) -> None:
        require_int("patience", patience, 0)
        require_number("delta", delta, 0)
        require(callable(trace_func), "trace_func", trace_func, "a function such as print")
        require_choice("ties", ties, ("improve", "miss"))
        self.ties = ties
        self.patience, self.verbose, self.delta = patience, verbose, delta
        self.path, self.trace_func, self.run = path, trace_func, run
        self.counter = 0
        self.best_score: float | None = None
        self.val_loss_min = math.inf
        self.early_stop = self._called = False

    @property
    def best_val_loss(self) -> float | None:
        """The loss that the next must beat. Setting it sets `best_score`."""
        return None if self.best_score is None else -float(self.best_score)

    @best_val_loss.setter
    def best_val_loss(self, loss: SupportsFloat | None) -> None:
        self.best_score = None if loss is None else -float(loss)

    def __call__(
        self,
        val_loss: SupportsFloat,
        model: torch.nn.Module,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        """Judge one loss. An improvement is in ``path/checkpoint.pth`` when the call returns."""
        loss = float(scalar("val_loss", val_loss))
        judge = partial(self._judge, loss, model, path)
        if self.run is None:
            stopped = any(isinstance(event, Stopped) for event in judge({}))
        else:
            stopped = self.run._check_classic(loss, judge).should_stop
        self.early_stop = self.early_stop or stopped

    def _judge(
        self,
        loss: float,
        model: torch.nn.Module,
        path: str | os.PathLike[str] | None,
        saved: dict[str, Any],
    ) -> Sequence[Event]:
        # The attributes are the state, because scripts reset and restore them.
        if not self._called:  # A resumed run has them.
            vars(self).update(saved)
        self._called = True
        rule = stopping.EarlyStopping(max(self.patience, 1), min_delta=self.delta)
        seen = Observation(0, 0, {"val_loss": loss}, "val_loss", "min", self.ties)
        ((_, counter), *_), events = rule.step([(self.best_val_loss, self.counter)], seen)
        if counter:
            self.trace_func(f"EarlyStopping counter: {counter} out of {self.patience}")
        else:
            self.save_checkpoint(loss, model, path)
            self.best_score = -loss
        self.counter = counter
        saved.update(counter=counter, best_score=self.best_score, val_loss_min=self.val_loss_min)
        return events

    def save_checkpoint(
        self,
        val_loss: SupportsFloat,
        model: torch.nn.Module,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        """Write the model's state dict atomically, as `torch.load` reads it."""
        loss = float(scalar("val_loss", val_loss))
        if self.verbose:
            self.trace_func(
                f"Validation loss decreased ({self.val_loss_min:.6f} --> {loss:.6f}).  "
                "Saving model ..."
            )
        file = Path(self.path) if path is None else Path(path) / "checkpoint.pth"
        file = file.resolve()  # A link is written through, and a device such as os.devnull to.
        file.parent.mkdir(parents=True, exist_ok=True)
        special = file.exists() and not file.is_file()
        with nullcontext(file) if special else replacing(file) as draft:
            torch.save(model.state_dict(), draft)
        self.val_loss_min = loss
