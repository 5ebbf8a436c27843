"""Adding to a run whose block has been left."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trackstop.run import ending
from trackstop.run.opening import OpenRun, lock_folder, open_journal
from trackstop.run.recorder import Recorder
from trackstop.run.store_options import StoreOptions

_log = logging.getLogger("trackstop")


@contextmanager
def reopened(run: OpenRun, store: StoreOptions) -> Iterator[Recorder | None]:
    """Hold the run's journal for a moment, and then have what was added delivered.

    The ending stands. If MLflow did not get all of the run in time before, nobody waits again.
    Without the run's folder there is no journal: a new one would make the run look killed.
    """
    folder = run.folder
    if not (folder.journal.exists() or folder.receipt.exists()):
        _log.warning(
            "trackstop: this is not added to the run, because its folder %s has been deleted. "
            "Log it before that, or with MlflowClient and run.result.run_id.",
            folder.path,
        )
        yield None
        return
    with ExitStack() as resources:
        resources.callback(_deliver, run, store)  # The last, so that the shipper can clean up.
        lock_folder(folder, store, resources)
        if not folder.journal.exists():  # The receipt's summary has more than the trainer's.
            run.history.become(folder.history())
        recorder = open_journal(folder, run.history, run.start, resources, for_training=False)
        yield recorder
        recorder.points.flush()
        recorder.require_written()


def _deliver(run: OpenRun, store: StoreOptions) -> None:
    if store.offline or run.folder.is_training():
        return
    was_delivered = run.shipper.is_over
    run.shipper.send_again()
    if was_delivered:
        run.shipper.wait(time.monotonic())
        if run.folder.delivered_history() is None:
            ending.warn_of_pending(run)
