"""Delivering the runs that are waiting on disk."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trackstop.checkpoints.files import newest
from trackstop.errors import TrackstopError, require_number
from trackstop.journal.file import read_records
from trackstop.journal.folder import RunFolder, folders_with_journals, resolve_directory
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Start
from trackstop.shipper import processes
from trackstop.shipper.launch import has_login
from trackstop.shipper.shipment import Shipment
from trackstop.store.uris import redact, resolve_uri, sqlite_file, with_credentials
from trackstop.system.shell import shell_command

State = Literal["pending", "running", "delivered", "superseded"]


@dataclass(frozen=True)
class Synced:
    """One run that was pending, as `sync` returns it.

    Attributes:
        folder: Its files.
        experiment: Its experiment's name, if it gave one.
        name: Its name, if it gave one.
        tracking_uri: Where it is bound, without credentials.
        state: "delivered"; "running" if it is still being trained; "superseded" if the run has gone
            on without this folder; else "pending".
        run_id: The MLflow run, if there is one yet.
        version: The model version, if it registered one.
        problem: Why it has not been delivered.

    Example:
        >>> import trackstop as ts
        >>> [run.problem for run in ts.sync() if run.state == "pending"]  # doctest: +SKIP
        []
    """

    folder: str
    experiment: str | None = None
    name: str | None = None
    tracking_uri: str | None = None
    state: State = "pending"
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
            for, and an offline run that named none to the one that MLflow would use now. The
            environment's login goes only to a store that is named here or configured for MLflow.
        dry_run: Only list what is pending.
        timeout: Seconds without progress after which to give up.

    Returns:
        Each run that was pending, with its state now.

    Example:
        >>> import trackstop as ts
        >>> for run in ts.sync("copied-runs", tracking_uri="sqlite:///mlflow.db"):  # doctest: +SKIP
        ...     print(run.state, run.version)
        delivered 1
    """
    require_number("timeout", timeout, 0, ends="(]")
    root = resolve_directory(directory)
    if directory is not None and not root.is_dir():
        raise TrackstopError(f"There is no folder {root}: name the one that holds the runs.")
    if not any(folders_with_journals(root)) and (root / "mlruns" / "trackstop").is_dir():
        root = root / "mlruns" / "trackstop"
    pending, unreadable = _find_pending(root)
    shipments = [_shipment(run, tracking_uri, timeout) for run in pending]
    if not dry_run:
        _deliver([each for each in shipments if not (each.blocked or _is_followed(each.folder))])
    return [*map(_report, pending, shipments), *unreadable]


def send_leftovers(directory: Path, uri: str, timeout: float) -> list[Shipment]:
    """Start delivering the abandoned runs in `directory` that were bound for `uri`."""
    pending, _ = _find_pending(directory)
    taken = {shipment.folder for shipment in processes.underway()}
    shipments = []
    for run in pending:
        with suppress(OSError):  # In a shared directory, it may be another user's.
            if run.store == redact(uri) and not (run.folder in taken or run.folder.is_training()):
                shipments.append(processes.send(Shipment(run.folder, uri, timeout, "deliver")))
    return shipments


def sync_command(directory: Path) -> str:
    """The command line that delivers what is pending in `directory`."""
    with suppress(FileNotFoundError):  # The working directory may have been deleted.
        if directory == resolve_directory(None):
            return shell_command("trackstop", "sync")
    return shell_command("trackstop", "sync", str(directory))


@dataclass(frozen=True)
class _PendingRun:
    """`store` is the one that it is bound for, if any, without credentials."""

    folder: RunFolder
    start: Start
    store: str | None


def _find_pending(directory: Path) -> tuple[list[_PendingRun], list[Synced]]:
    """The pending runs, oldest first, and the folders that cannot be read."""
    pending, unreadable = [], []
    for folder in folders_with_journals(directory):
        try:
            if folder.is_pending() and (start := folder.start()):
                store = folder.address().tracking_uri or start.tracking_uri
                pending.append(_PendingRun(folder, start, store))
            elif problem := _lost_journal(folder):
                unreadable.append(Synced(str(folder.path), problem=problem))
        except (TrackstopError, OSError) as error:
            unreadable.append(Synced(str(folder.path), problem=str(error)))
    return sorted(pending, key=lambda run: run.start.time), unreadable


def _lost_journal(folder: RunFolder) -> str | None:
    """The problem of a run that has left files, but no start record by which to deliver them."""
    if folder.start() or folder.delivered_history():
        return None
    best = newest(folder.path, "best")
    if not (best or newest(folder.path, "state") or any(read_records(folder.journal))):
        return None  # It ended before it had recorded anything.
    with suppress(OSError):  # A copy that is read-only cannot be locked.
        if folder.is_training():
            return None
    problem = (
        f"Its journal, {folder.journal}, is empty or has lost its start, as after a power cut, "
        "so the run cannot be delivered."
    )
    if best:
        problem += f" Its best weights are in {best.files()[0]}, which ts.load_weights reads."
    return f"{problem} Restore the journal from a copy, or delete the folder to give the run up."


def _shipment(run: _PendingRun, chosen: str | os.PathLike[str] | None, timeout: float) -> Shipment:
    uri = resolve_uri(chosen) if chosen else with_credentials(run.store)
    shipment = Shipment(run.folder, uri, timeout, "deliver", quiet=True)
    if not chosen:
        # Anyone may have written the folder, so the store that it names gets no login.
        shipment.anonymous = uri != resolve_uri() and has_login()
        if (file := sqlite_file(uri)) and uri != resolve_uri() and not file.parent.is_dir():
            shipment.blocked = True
            shipment.problem = (
                f"It was bound for a store in {file.parent}, which is not on this machine, or has "
                "been moved. Name the store with --tracking-uri."
            )
    return shipment


def _is_followed(folder: RunFolder) -> bool:
    """Whether this very process is training the run, and delivering it."""
    return any(each.folder == folder for each in processes.underway()) and folder.is_training()


def _deliver(shipments: list[Shipment]) -> None:
    try:
        processes.wait([processes.send(each) for each in shipments], time.monotonic())
    finally:
        for shipment in (each for each in shipments if not each.over):
            processes.withdraw(shipment.folder)
            shipment.problem = shipment.problem or f"No progress for {shipment.timeout:g} s."
            if shipment.anonymous and shipment.blocked:
                shipment.problem += (
                    " The environment's login was not sent, because only the run's folder names "
                    "this store: name it in MLFLOW_TRACKING_URI, or with --tracking-uri."
                )


def _report(run: _PendingRun, shipment: Shipment) -> Synced:
    folder = run.folder
    state: State = "pending" if folder.is_pending() else "delivered"
    if shipment.superseded:
        state = "superseded"
    with suppress(OSError):  # A copy that is read-only cannot be locked.
        if state == "pending" and shipment.problem is None and folder.is_training():
            state = "running"
    return Synced(
        folder=str(folder.path),
        experiment=run.start.experiment,
        name=run.start.name,
        tracking_uri=redact(shipment.uri),
        state=state,
        run_id=folder.address().run_id,
        version=Receipt.load(folder.receipt).outcome.version,
        problem=shipment.problem if state in ("pending", "superseded") else None,
    )
