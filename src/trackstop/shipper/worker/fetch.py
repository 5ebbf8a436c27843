"""Bringing a delivered run's best weights back into its folder."""

import tempfile
from pathlib import Path

from trackstop.checkpoints.download import download_from_run
from trackstop.shipper.worker.context import JobContext
from trackstop.shipper.worker.remote_run import open_client


def fetch_best(context: JobContext, run_id: str) -> None:
    """Download them, and hand them to the trainer in one step, as the folder `download`."""
    client, folder = open_client(context), context.folder
    with tempfile.TemporaryDirectory(dir=folder.path, ignore_cleanup_errors=True) as draft:
        with context.heartbeat.transferring(0):
            fetched = download_from_run(client, run_id, Path(draft))
        fetched.path.rename(folder.download)
