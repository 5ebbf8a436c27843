"""A run's dealings with the shipper."""

import logging
import shutil
import time

from trackstop.checkpoints.files import list_checkpoints
from trackstop.controllers.siblings import SiblingCurve
from trackstop.errors import TrackstopError
from trackstop.journal.folder import RunFolder
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Address
from trackstop.shipper import processes
from trackstop.shipper.launch import has_login
from trackstop.shipper.messages import Takeover
from trackstop.shipper.shipment import Shipment
from trackstop.shipper.sync import send_leftovers
from trackstop.store.uris import redact, sqlite_file

_log = logging.getLogger("trackstop")

_LEAST_FETCH_SECONDS = 15
_LEAST_LOOKUP_SECONDS = 3
_POLL_SECONDS = 0.01


class ShipperClient:
    """Has one run delivered. It takes the run over from any earlier block of this process.

    Args:
        folder: The run, whose trainer's lock the caller holds.
        uri: The store, with its credentials.
        timeout: Seconds without progress after which waiting ends.
        offline: Start no shipper.
    """

    def __init__(self, folder: RunFolder, uri: str, timeout: float, *, offline: bool) -> None:
        self._folder, self._uri, self._timeout, self._offline = folder, uri, timeout, offline
        self._own = Shipment(folder, uri, timeout, "follow")
        self._sent: list[Shipment] = []
        self._waited_in_vain = False
        processes.withdraw(folder)

    @property
    def problem(self) -> str | None:
        """What holds up the run's delivery, if that is known."""
        return self._own.problem

    @property
    def is_superseded(self) -> bool:
        """Whether the run has gone on elsewhere, so that nothing more of this one is sent."""
        return self._own.superseded

    @property
    def is_over(self) -> bool:
        """Whether the shipper has finished with the run, or has never been given it."""
        return self._own.over or self._own not in self._sent

    def start(self, *, own_run: bool) -> None:
        """Start delivering the run, and whatever earlier ones left for the same store."""
        if self._offline:
            return
        if own_run:
            self._sent.append(processes.send(self._own))
        self._sent += send_leftovers(self._folder.path.parent, self._uri, self._timeout)

    def send_again(self) -> None:
        """Have the journal delivered anew, or what was added to it after the ending."""
        if self._offline:
            return
        warned_of = self._own.warned_of
        self._own = Shipment(self._folder, self._uri, self._timeout, "follow", warned_of=warned_of)
        self._sent = [processes.send(self._own)]

    def address(self) -> Address | None:
        """Where the run is in MLflow, or None. The timeout is waited out once at most."""
        if self._offline:
            return None
        deadline = time.monotonic() + (0 if self._waited_in_vain else self._timeout)
        while (address := self._folder.address()).run_id is None:
            if self._own.over or self._own.blocked or time.monotonic() >= deadline:
                self._waited_in_vain = True
                return None
            time.sleep(_POLL_SECONDS)
        return address

    def await_records(self) -> None:
        """Wait until MLflow has the journal's records so far, unless delivery is held up."""
        folder, deadline = self._folder, time.monotonic() + self._timeout
        size = folder.journal.stat().st_size
        while Receipt.load(folder.receipt).delivered(folder.journal) < size:
            if self._own.over or self._own.problem or time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)

    def new_siblings(self) -> dict[str, SiblingCurve]:
        """The curves of comparable runs that have arrived since the last call, by run id."""
        return processes.take_siblings(self._own) if self._own.siblings else {}

    def hurry(self) -> None:
        """Training is over: have what is in the journal sent now, and at full priority."""
        for shipment in self._sent:
            processes.hurry(shipment)

    def wait(self, block_left_at: float) -> None:
        """Wait for as long as delivery progresses. The time is on the monotonic clock."""
        # The time since was spent packaging, which is no silence of a server that has not stalled.
        stalled = self._own.warned_of == "stalled"
        processes.wait(self._sent, block_left_at if stalled else time.monotonic())

    def take_over(self, order: Takeover, *, has_folder: bool) -> int | None:
        """Ask MLflow for the run of a resume key, and bring the folder up to date with it.

        A folder that is here goes on by itself if the store fails to answer.

        Returns:
            How often the run had been resumed, if the store knew better than the folder.

        Raises:
            TrackstopError: The run is alive elsewhere, or is there and cannot be had.
        """
        folder, file = self._folder, sqlite_file(self._uri)
        if self._offline or (file and not file.exists()):
            return None
        timeout = max(self._timeout, _LEAST_LOOKUP_SECONDS)
        lookup = Shipment(folder, self._uri, timeout, "take over", quiet=True, takeover=order)
        shutil.rmtree(folder.download, ignore_errors=True)

        def can_do_without() -> bool:
            return has_folder and lookup.problem is not None and lookup.found is None

        try:
            processes.wait([processes.send(lookup)], time.monotonic(), can_do_without)
            is_answered = lookup.over
        finally:
            processes.withdraw(folder)
        problem = lookup.problem or f"{redact(self._uri)} does not answer."
        if not is_answered and lookup.found:
            retry = "" if lookup.blocked else " Its run is there: try again."
            raise TrackstopError(f"This run cannot be resumed now. {problem}{retry}")
        if not (is_answered or has_folder):
            _log.warning(
                "trackstop: MLflow could not be asked for a run with resume=%r, so a separate run "
                "starts. %s",
                *(order.start.resume_key, problem),
            )
        if is_answered and folder.download.exists():
            # A folder that has lost only its journal keeps its checkpoints, unless others come.
            if has_folder or list_checkpoints(folder.download):
                folder.set_aside()
            folder.take_download()
        return lookup.found.resumes if lookup.found else None

    def fetch_best(self, address: Address, *, replacing: bool = False) -> None:
        """Bring the best weights of a delivered run into its folder, `replacing` all else or not.

        Raises:
            TrackstopError: They cannot be had.
        """
        folder, uri = self._folder, address.tracking_uri
        if uri is None or uri == redact(self._uri):
            uri = self._uri
        timeout = max(self._timeout, _LEAST_FETCH_SECONDS)
        shipment = Shipment(folder, uri, timeout, "fetch", address.run_id, quiet=True)
        shipment.anonymous = uri != self._uri and has_login()
        shutil.rmtree(folder.download, ignore_errors=True)
        if address.run_id and not self._offline:
            processes.wait([processes.send(shipment)], time.monotonic())
            processes.withdraw(folder)
        if not folder.download.exists():
            raise TrackstopError(
                f"The best weights of this run ({address.run_id}) could not be fetched from "
                f"{redact(uri)}. {shipment.problem or ''} Try again when they can be; to train "
                "afresh, use another resume key."
            )
        if replacing:
            folder.set_aside()
        folder.take_download()
