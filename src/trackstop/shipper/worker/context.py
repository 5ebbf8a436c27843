"""What all parts of one job share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from trackstop.errors import TrackstopError
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import Position
from trackstop.journal.records import now
from trackstop.shipper.log import ShipperLog
from trackstop.shipper.worker.heartbeat import Heartbeat
from trackstop.store.holders import Claim, Phase
from trackstop.system import identity


class SupersededError(TrackstopError):
    """The run has gone on without this folder, so nothing more of it may be sent."""


class StartAgainError(Exception):
    """Something has been learned of the store with which the journal must be translated anew."""


@dataclass(frozen=True)
class JobContext:
    """The run that a job works on, and its ways of telling how that goes.

    Attributes:
        folder: The run.
        uri: The store, with its credentials.
        heartbeat: Takes the signs of progress.
        log: The shipper's log in the folder.
        notify: Shows the user a warning.
        trainer_pid: The process that trains the run; None for a run that another has left.
        found: Tells the trainer that its resume key has this run, resumed so often.
        is_dropped: Says whether the trainer has given up on the job.
    """

    folder: RunFolder
    uri: str = field(repr=False)
    heartbeat: Heartbeat
    log: ShipperLog
    notify: Callable[[str], None]
    trainer_pid: int | None
    found: Callable[[str, int], None]
    is_dropped: Callable[[], bool]

    @property
    def is_live(self) -> bool:
        """Whether the order came from the run's own trainer."""
        return self.trainer_pid is not None

    @property
    def folder_digest(self) -> str:
        """What stands for the folder in a claim."""
        return identity.digest_of(os.path.realpath(self.folder.path))

    def claim(self, position: Position, phase: Phase) -> Claim:
        """This job's claim to its run, as of now."""
        claim = Claim(position.attempt, position.records, phase, now())
        if phase == "over":
            return claim
        processes = map(identity.process, filter(None, [self.trainer_pid, os.getpid()]))
        return replace(
            claim,
            machine=identity.machine(),
            processes=list(filter(None, processes)),
            folder=self.folder_digest,
        )
