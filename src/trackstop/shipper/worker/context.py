"""What all parts of one job share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trackstop.journal.folder import RunFolder
from trackstop.shipper.log import ShipperLog
from trackstop.shipper.worker.heartbeat import Heartbeat


@dataclass(frozen=True)
class JobContext:
    """The run that a job works on, and its ways of telling how that goes.

    Attributes:
        folder: The run.
        uri: The store, with its credentials.
        heartbeat: Takes the signs of progress.
        log: The shipper's log in the folder.
        notify: Shows the user a warning.
    """

    folder: RunFolder
    uri: str = field(repr=False)
    heartbeat: Heartbeat
    log: ShipperLog
    notify: Callable[[str], None]
