"""What rank 0 sees to as training moves on, so that the run's journal is there and open."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from trackstop.checkpoints.manager import CheckpointManager
from trackstop.errors import TrackstopError
from trackstop.run.opening import OpenRun, lock_folder
from trackstop.run.store_options import StoreOptions

_log = logging.getLogger("trackstop")


@dataclass(frozen=True)
class Upkeep:
    """`resources` holds the folder's lock until the block is left."""

    run: OpenRun
    store: StoreOptions
    checkpoints: CheckpointManager
    resources: ExitStack

    def before_progress(self) -> None:
        """An epoch or a check is about to count, so a run that is being extended goes on now."""
        self.mend_folder()
        if self.run.extend and self.run.history.end:
            self.run.extend()
            self.run.shipper.send_again()

    def mend_folder(self) -> None:
        """Write a folder again that has been deleted, as by `git clean`."""
        run = self.run
        if run.recorder is None or run.folder.journal.exists():
            return
        with suppress(OSError, TrackstopError):  # It is tried again, and told at the end.
            lock_folder(run.folder, self.store, self.resources)
            run.recorder.write_again()
            self.checkpoints.write_best_again()
            run.shipper.send_again()
            _log.warning(
                "trackstop: %s was deleted, so its journal is written again, and so are the best "
                "weights if they are in memory.",
                run.folder.path,
            )
