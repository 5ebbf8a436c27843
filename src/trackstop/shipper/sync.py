"""Delivering the runs that are waiting on disk."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trackstop.errors import TrackstopError, require_number
from trackstop.journal.folder import RunFolder, folders_with_journals, resolve_directory
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Record
from trackstop.shipper.client import Shipment, is_underway, wait, withdraw
from trackstop.shipper.launch import has_login
from trackstop.store.uris import configured_uri, redact, resolve_uri, sqlite_file, with_credentials
from trackstop.system.shell import shell_command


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
    runs = [
        (_shipment(folder, bound, tracking_uri, timeout), start)
        for folder, start, bound in _pending(root, unreadable)
    ]
    if not dry_run:
        _deliver([s for s, _ in runs if not (s.blocked or _is_followed(s.folder))])
    return [*(_report(shipment, start) for shipment, start in runs), *unreadable]


def send_leftovers(directory: Path, uri: str, timeout: float) -> list[Shipment]:
    """Start delivering the abandoned runs in `directory` that were bound for `uri`."""
    shipments = []
    for folder, _, bound in _pending(directory, []):
        with suppress(OSError):  # In a shared directory, it may be another user's.
            if bound == redact(uri) and not is_underway(folder) and not folder.is_training():
                shipments.append(Shipment(folder, uri, timeout, "deliver").send())
    return shipments


def sync_command(directory: Path) -> str:
    """The command line that delivers what is pending in `directory`."""
    named = [] if directory == resolve_directory(None) else [str(directory)]
    return shell_command("trackstop", "sync", *named)


def _pending(
    directory: Path, unreadable: list[Synced]
) -> Iterator[tuple[RunFolder, Record, str | None]]:
    """Yield each pending run, oldest first, with its start and the store that it is bound for."""
    found = []
    for folder in folders_with_journals(directory):
        try:
            if folder.is_pending() and (start := folder.start()):
                bound = Receipt.load(folder.receipt).tracking_uri or start["tracking_uri"]
                found.append((folder, start, bound))
        except (TrackstopError, OSError) as error:
            unreadable.append(Synced(str(folder.path), problem=str(error)))
    yield from sorted(found, key=lambda entry: entry[1]["time"])


def _shipment(
    folder: RunFolder, bound: str | None, chosen: str | os.PathLike[str] | None, timeout: float
) -> Shipment:
    uri = resolve_uri(chosen) if chosen else with_credentials(bound)
    shipment = Shipment(folder, uri, timeout, "deliver", quiet=True)
    if not chosen:
        shipment.anonymous = configured_uri() not in (None, uri) and has_login()
        if (file := sqlite_file(uri)) and uri != resolve_uri() and not file.parent.is_dir():
            shipment.blocked = True
            shipment.problem = (
                f"It was bound for a store in {file.parent}, which is not on this machine, or has "
                "been moved. Name the store with --tracking-uri."
            )
    return shipment


def _is_followed(folder: RunFolder) -> bool:
    """Whether this very process is training the run, and delivering it."""
    return is_underway(folder) and folder.is_training()


def _deliver(shipments: list[Shipment]) -> None:
    try:
        wait([shipment.send() for shipment in shipments], time.monotonic())
    finally:
        for shipment in (each for each in shipments if not each.over):
            withdraw(shipment.folder)
            shipment.problem = shipment.problem or f"No progress for {shipment.timeout:g} s."
            if shipment.anonymous and shipment.blocked:
                shipment.problem += (
                    " The environment's login was not sent, because MLFLOW_TRACKING_URI names "
                    "another store: name this one there, or with --tracking-uri."
                )


def _report(shipment: Shipment, start: Record) -> Synced:
    folder = shipment.folder
    state = "pending" if folder.is_pending() else "delivered"
    with suppress(OSError):  # A copy that is read-only cannot be locked.
        if state == "pending" and shipment.problem is None and folder.is_training():
            state = "running"
    receipt = Receipt.load(folder.receipt)
    return Synced(
        str(folder.path),
        start["experiment"],
        start["name"],
        redact(shipment.uri),
        state,
        receipt.run_id,
        receipt.outcome.get("version"),
        shipment.problem if state == "pending" else None,
    )
