"""The checkpoints that a run goes on from, as all its ranks see them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from trackstop.checkpoints import statefile
from trackstop.checkpoints.files import (
    Checkpoint,
    list_checkpoints,
    newest,
    ranked,
    whole_checkpoints,
)
from trackstop.checkpoints.resume_state import FrozenReader, ResumeState
from trackstop.model.ranks import Ranks


@dataclass
class ResumePoint:
    """A moment in the history of a run's folder. With neither field given, it is the present.

    Attributes:
        state: The resume state of that moment.
        unfinished: What was saved after it, in the epoch that is trained again.
    """

    folder: Path
    state: Checkpoint | None = None
    unfinished: list[Checkpoint] = field(default_factory=list)

    @classmethod
    def of_newest_state(cls, folder: Path) -> Self:
        """That of the newest whole state, or without one the run's beginning."""
        state, found = newest(folder, "state"), list_checkpoints(folder)
        return cls(folder, state, [e for e in found if state is None or e.serial > state.serial])

    def best_checks(self) -> list[Checkpoint]:
        """The weights that were kept at that moment, from the best down."""
        earlier = [each for each in whole_checkpoints(self.folder) if each not in self.unfinished]
        return ranked(earlier, before=self.state)

    def best(self) -> Checkpoint | None:
        """The first of them."""
        return next(iter(self.best_checks()), None)

    def read_through_lead(self, ranks: Ranks, frozen: FrozenReader) -> ResumeState:
        """Rank 0 reads the state of all ranks, which cannot see its disk. Every rank calls it."""
        checkpoint, on_lead = self.state, []
        assert checkpoint

        def read() -> None:
            state = ResumeState.read(checkpoint, 0, frozen)
            if others := [statefile.read(file) for file in checkpoint.files()[1:]]:
                state = replace(state, common={**state.common, "other_ranks": others})
            on_lead.append(state)

        ranks.from_lead(read)
        return ranks.spread(on_lead)[0].of_rank(ranks.rank)
