"""Where a run's loop is, and how a script that is run again finds its way back there."""

import math
import sys
from dataclasses import dataclass, field
from typing import TypedDict

_NO_LIMIT = sys.maxsize


class SavedPosition(TypedDict):
    """The fields of a `Position` that outlive its process."""

    epoch: int
    next_epoch: int
    in_epoch: bool
    limits: list[int]
    checks_outside_epochs: int


@dataclass
class Position:
    """Counts epochs. They come from `run.epochs` or a framework; without either, from checks.

    In `run.steps`, an epoch is the steps up to and including one with a check.

    Attributes:
        epoch: The epoch that a check made now belongs to.
        next_epoch: The first epoch that `run.epochs` or the framework has not begun.
        in_epoch: Whether one of their epochs has been begun and not ended.
        limits: The limit of each loop that this process has entered.
        checks_outside_epochs: How many checks were in no such epoch, as a baseline is.
        resumed_limits: Until a resumed script is back at its loop: the `limits` that it had.
        checks_to_skip: How many checks it will repeat on the way, which have been counted.
    """

    epoch: int = 0
    next_epoch: int = 0
    in_epoch: bool = False
    limits: list[int] = field(default_factory=list)
    checks_outside_epochs: int = 0
    resumed_limits: list[int] = field(default_factory=list)
    checks_to_skip: int = 0

    @property
    def has_loop(self) -> bool:
        """Whether a loop says when epochs end. Until one does, each check ends an epoch."""
        return bool(self.limits)

    @property
    def is_catching_up(self) -> bool:
        """Whether the script is running again what came before the loop that was cut short."""
        return bool(self.resumed_limits)

    @property
    def epochs_left(self) -> float:
        """How many epochs the loop's limit allows after this one."""
        return self.limits[-1] - 1 - self.epoch if self.has_loop else math.inf

    def enter_loop(self, limit: int, *, repeat_epoch: bool = True) -> None:
        """A loop starts. The epoch that a restored position was in is repeated, or goes on."""
        if repeat_epoch and self.in_epoch and not self.has_loop:
            self.next_epoch -= 1
            self.in_epoch = False
        self.limits.append(limit)

    def follow_loop(self, limit: int | None) -> None:
        """A framework's loop has this limit now, or none."""
        self.limits = [_NO_LIMIT if limit is None else limit]

    def begin_epoch(self, epoch: int) -> None:
        """The loop begins an epoch."""
        self.epoch, self.next_epoch, self.in_epoch = epoch, epoch + 1, True

    def end_epoch(self) -> None:
        """The loop, or without one a check, ends the epoch."""
        if self.has_loop:
            self.in_epoch = False
        else:
            self.epoch += 1

    def count_check(self) -> None:
        """A check has been made."""
        if not self.in_epoch:
            self.checks_outside_epochs += 1

    def skip_check(self) -> bool:
        """Whether a check made now repeats one from before the resume. If so, it is used up."""
        if self.checks_to_skip == 0:
            return False
        self.checks_to_skip -= 1
        return True

    def skip_loop(self, limit: int) -> bool:
        """Whether a loop entered now was over before the resume. If so, it counts as entered."""
        finished_limits, number = self.resumed_limits[:-1], len(self.limits)
        if number < len(finished_limits) and finished_limits[number] == limit:
            self.limits.append(limit)
            return True
        return False

    def stop_catching_up(self) -> None:
        """From here on, what the script does is new."""
        self.resumed_limits, self.checks_to_skip = [], 0

    def saved(self) -> SavedPosition:
        """The position as plain data."""
        return SavedPosition(
            epoch=self.epoch,
            next_epoch=self.next_epoch,
            in_epoch=self.in_epoch,
            limits=list(self.limits),
            checks_outside_epochs=self.checks_outside_epochs,
        )

    def restore(self, saved: SavedPosition) -> None:
        """Undo `saved`. The script has to enter its loop again."""
        self.epoch, self.next_epoch = saved["epoch"], saved["next_epoch"]
        self.in_epoch = saved["in_epoch"]
        self.checks_outside_epochs = saved["checks_outside_epochs"]

    def resume(self, saved: SavedPosition, *, stopped: bool) -> None:
        """Restore the end of an epoch, for a script that is run again from its top.

        Args:
            saved: The position there.
            stopped: Whether a rule had stopped the run by then.
        """
        self.restore(saved)
        if saved["limits"]:
            self.epoch = self.next_epoch
            self.resumed_limits = list(saved["limits"])
            self.checks_to_skip = self.checks_outside_epochs
        elif stopped:  # A plain loop learns that only from a check, which must then not count.
            self.checks_to_skip = 1
