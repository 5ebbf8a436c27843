"""The x axis of a run that counts steps, and how a resumed loop finds its step again."""

from dataclasses import dataclass
from typing import Self, TypedDict

from trackstop.errors import TrackstopError


class SavedSteps(TypedDict):
    """The fields of a `StepAxis` that outlive its process."""

    step: int | None
    next_step: int
    has_loop: bool
    first_checked: int | None
    last_checked: int | None
    epoch_is_over: bool


@dataclass
class StepAxis:
    """Counts steps. They come from `run.steps`, or with each check.

    Attributes:
        step: The place of a check made now; None as long as the run counts no steps.
        next_step: The first step of `run.steps` that has not been trained.
        has_loop: Whether the run's loop is `run.steps`.
        first_checked: The step of the first check that had one.
        last_checked: That of the latest.
        epoch_is_over: Whether a check has been made, so that an epoch ends with this step.
        is_restored: Whether no check has been made since it was restored.
    """

    step: int | None = None
    next_step: int = 0
    has_loop: bool = False
    first_checked: int | None = None
    last_checked: int | None = None
    epoch_is_over: bool = False
    is_restored: bool = False

    @classmethod
    def restored(cls, saved: SavedSteps) -> Self:
        """Undo `saved`."""
        axis = cls(**saved, is_restored=True)
        if axis.has_loop:
            axis.step = axis.next_step
        return axis

    def saved(self, *, step_is_trained: bool) -> SavedSteps:
        """The axis as plain data. A step that is under way is repeated unless it is trained."""
        is_done = step_is_trained and self.step == self.next_step
        return SavedSteps(
            step=self.step,
            next_step=self.next_step + 1 if is_done else self.next_step,
            has_loop=self.has_loop,
            first_checked=self.first_checked,
            last_checked=self.last_checked,
            epoch_is_over=self.epoch_is_over,
        )

    @property
    def repeats_checked_step(self) -> bool:
        """Whether the loop's next step is one whose check came before the checkpoint."""
        return self.is_restored and self.next_step == self.last_checked

    def begin_step(self) -> int:
        """The loop begins its next step."""
        self.step = self.next_step
        return self.step

    def end_step(self) -> None:
        """The loop has run its step."""
        assert self.step is not None
        self.next_step = self.step + 1

    def repeats_check(self, given: int | None, *, is_new_epoch: bool) -> bool:
        """Whether a check at the step `given`, or else the loop's, was made before the resume.

        Args:
            given: The step that came with the check.
            is_new_epoch: Whether the check is in an epoch that the restored state had not begun.

        Raises:
            TrackstopError: The script's own step counter has started again.
        """
        step = self.step if given is None and self.has_loop else given
        if not self.is_restored or step is None or self.last_checked is None:
            return False
        if step < self.last_checked or (step == self.last_checked and is_new_epoch):
            raise TrackstopError(
                f"This run is resumed with the weights of step {self.last_checked}, but the loop "
                f"is at step {step}: its counter has started again. Nothing has been lost. Loop "
                "with `for step in run.steps(n)`, or start your own counter from run.step."
            )
        return step == self.last_checked

    def count_check(self, step: int | None) -> None:
        """A check has been made at this step."""
        self.is_restored = False
        if step is not None:
            self.last_checked = step
            if self.first_checked is None:
                self.first_checked = step
            if not self.has_loop:
                self.step = step
