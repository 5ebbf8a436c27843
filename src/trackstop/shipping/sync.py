"""Delivering the runs that are waiting on disk."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trackstop.errors import TrackstopError, require_number
from trackstop.journal.folder import RunFolder, folders_with_journals, resolve_directory
from trackstop.journal.receipt import Receipt
from trackstop.shell import shell_command
from trackstop.shipping.process import Shipment, is_underway, wait, withdraw
from trackstop.uris import redact, resolve_uri, with_credentials


@dataclass(frozen=True)
class Synced:
    """One run that was pending.

    Attributes:
        folder: Its files.
        experiment: Its experiment's name, if it gave one.
        name: Its name, if it gave one.
        tracking_uri: Where it is bound, without credentials.
        state: "delivered"; "running" if it is still being trained; else "pending".
        run_id: The MLflow run, if there is one yet.
        version: The model version, if it registered one.
        problem: Why it is still pending.
    """

    folder: str
    experiment: str | None = None
    name: str | None = None
    tracking_uri: str | None = None
    state: str = "pending"
    run_id: str | None = None
    version: int | None = None
    problem: str | None = None


def sync(
    directory: str | os.PathLike[str] | None = None,
    *,
    tracking_uri: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    timeout: float = 60,
) -> list[Synced]:
    """Deliver every pending run in `directory` (default: mlruns/trackstop), oldest first.

    Args:
        directory: A folder of runs, or the folder of one run.
        tracking_uri: Where to deliver. By default each run goes to the store that it was bound
            for, and an offline run that named none to the one that MLflow would use now.
        dry_run: Only list what is pending.
        timeout: Seconds without progress after which to give up.

    Returns:
        Each run that was pending, with its state now.
    """
    require_number("timeout", timeout, 0, ends="(]")
    root = resolve_directory(directory)
    if directory is not None and not root.is_dir():
        raise TrackstopError(f"There is no folder {root}: name the one that holds the runs.")
    if not any(folders_with_journals(root)) and (root / "mlruns" / "trackstop").is_dir():
        root = root / "mlruns" / "trackstop"
    unreadable: list[Synced] = []
    shipments, starts = [], []
    for folder, bound in _pending(root, unreadable):
        starts.append(folder.start())
        uri = resolve_uri(tracking_uri) if tracking_uri else with_credentials(bound)
        shipments.append(Shipment(folder, uri, timeout, "deliver"))
    if not dry_run:
        try:
            wait([shipment.send() for shipment in shipments], time.monotonic())
        finally:
            for shipment in shipments:
                if not shipment.over:
                    shipment.problem = shipment.problem or f"No progress for {timeout:g} s."
                    withdraw(shipment.folder)
    named = zip(shipments, starts, strict=True)
    return [*(_report(s, start["experiment"], start["name"]) for s, start in named), *unreadable]


def send_leftovers(directory: Path, uri: str, timeout: float) -> list[Shipment]:
    """Start delivering the abandoned runs in `directory` that were bound for `uri`."""
    return [
        Shipment(folder, uri, timeout, "deliver").send()
        for folder, bound in _pending(directory, [])
        if bound == redact(uri) and not is_underway(folder) and not folder.is_training()
    ]


def sync_command(directory: Path) -> str:
    """The command line that delivers what is pending in `directory`."""
    named = [] if directory == resolve_directory(None) else [str(directory)]
    return shell_command("trackstop", "sync", *named)


def _pending(directory: Path, unreadable: list[Synced]) -> Iterator[tuple[RunFolder, str | None]]:
    """Yield each pending run with the store that it is bound for."""
    found = []
    for folder in folders_with_journals(directory):
        try:
            if folder.is_pending() and (start := folder.start()):
                bound = Receipt.load(folder.receipt).tracking_uri or start["tracking_uri"]
                found.append((start["time"], folder, bound))
        except (TrackstopError, OSError, ValueError) as error:
            unreadable.append(Synced(str(folder.path), problem=str(error)))
    for _, folder, bound in sorted(found, key=lambda entry: entry[0]):
        yield folder, bound


def _report(shipment: Shipment, experiment: str | None, name: str | None) -> Synced:
    folder, receipt = shipment.folder, Receipt.load(shipment.folder.receipt)
    state = "pending" if folder.is_pending() else "delivered"
    if state == "pending" and shipment.problem is None and folder.is_training():
        state = "running"
    return Synced(
        str(folder.path),
        experiment,
        name,
        redact(shipment.uri),
        state,
        receipt.run_id,
        receipt.outcome.get("version"),
        shipment.problem if state == "pending" else None,
    )
