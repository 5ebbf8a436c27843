"""What `Rates` keeps for each parameter group, and the form in which it is saved."""

from dataclasses import dataclass
from typing import Any, Self, TypedDict

from trackstop.controllers.decay import Cut


class SavedRate(TypedDict):
    """A `GroupRate` in a saved state, where `applied` has the key "shown"."""

    shown: float
    full: float
    scheduled: float
    scale: float


class SavedRates(TypedDict):
    """The state of `Rates`. `stepped_by_user` holds indices into `schedulers`."""

    rates: list[SavedRate]
    steps: list[int]
    schedulers: list[dict[str, Any]]
    stepped_by_user: list[int]


@dataclass
class GroupRate:
    """One group's rate, in three layers. Schedulers see only the first, so they undo no cut.

    Attributes:
        scheduled: The rate as the schedulers in `decay` have set it.
        full: `scheduled` times `scale`. It is stored, not computed, so that a floor is met exactly.
        applied: `full` times the warm-up's share. The optimizer holds this one.
        scale: The product of the cuts so far.
    """

    scheduled: float
    full: float
    applied: float
    scale: float = 1.0

    def cut(self, cut: Cut, group: int) -> None:
        """Lower the rate, which is that of the group with this index."""
        lowered = cut.apply(self.full, group)
        self.scale *= lowered / self.full if self.full else cut.factor
        self.full = lowered

    def set_scheduled(self, scheduled: float) -> None:
        """Take a scheduler's rate, and keep the cuts on top of it."""
        if scheduled != self.scheduled:
            self.scheduled, self.full = scheduled, scheduled * self.scale

    def set_by_user(self, applied: float, full: float) -> None:
        """Take a rate that the training script has put into the optimizer."""
        self.applied, self.full = applied, full
        self.scheduled = full / self.scale if self.scale else full

    def saved(self) -> SavedRate:
        """As plain data."""
        return SavedRate(
            shown=self.applied, full=self.full, scheduled=self.scheduled, scale=self.scale
        )

    @classmethod
    def from_saved(cls, saved: SavedRate) -> Self:
        """Undo `saved`."""
        return cls(saved["scheduled"], saved["full"], saved["shown"], saved["scale"])
