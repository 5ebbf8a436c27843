"""Bringing a delivered run's best weights back into its folder."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient

from trackstop.checkpoints.download import download_checkpoint, download_from_run, present_place
from trackstop.checkpoints.files import Checkpoint
from trackstop.shipper.worker.context import JobContext
from trackstop.shipper.worker.remote_run import open_client


def fetch_best(context: JobContext, run_id: str) -> None:
    """Download them, and hand them to the trainer in one step, as the folder `download`."""
    client, folder = open_client(context), context.folder
    with tempfile.TemporaryDirectory(dir=folder.path, ignore_cleanup_errors=True) as draft:
        with context.heartbeat.transferring(0):
            download_ranked(client, run_id, Path(draft, "files"))
        Path(draft, "files").rename(folder.download)


def download_ranked(client: MlflowClient, run_id: str, folder: Path) -> None:
    """Download the weights of a run's best checks as the checkpoints of a folder."""
    rank = 2
    while download_checkpoint(
        client, run_id, present_place(client, run_id, rank), Checkpoint.at(folder, "top", rank - 2)
    ):
        rank += 1
    download_from_run(client, run_id, Checkpoint.at(folder, "best", rank - 2))
