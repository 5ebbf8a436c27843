"""Holding a run in MLflow: claiming it, renewing the claim, and noticing that another has it."""

import time

from mlflow.entities import Run
from msgspec.structs import replace

from trackstop.journal import records
from trackstop.journal.history import History, Position
from trackstop.shipper.worker.context import JobContext, SupersededError
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.stored_points import latest_steps
from trackstop.store import names
from trackstop.store.holders import (
    BEAT_SECONDS,
    LEASE_SECONDS,
    Claim,
    Phase,
    current_claim,
    holder_numbers,
)
from trackstop.system import identity

# Two that take a run over at the same moment write the same tag. The later write wins.
_SETTLING_SECONDS = 0.3
_LOOK_SECONDS = 1.0


def is_surely_gone(claim: Claim, context: JobContext) -> bool:
    """Whether a holder no longer writes, as far as that shows without waiting for its silence."""
    if claim.phase == "over":
        return True
    if claim.machine is None or claim.machine != identity.machine():
        return False
    if claim.folder == context.folder_digest:  # This job has that folder's lock.
        return True
    return all(identity.process(pid) != (pid, started) for pid, started in claim.processes)


class Holder:
    """The claim of one delivery. It must be `renew`ed before anything is written to the run.

    Attributes:
        number: Which of the run's holders this is.
        saved: The place of the newest whole copy in MLflow, which the claim passes on.
    """

    def __init__(self, run: RemoteRun) -> None:
        self.number = 0
        self.saved: str | None = None
        self._run, self._context = run, run.context
        self._phase: Phase = "training" if run.context.is_live else "ending"
        self._renewed: tuple[float, float] | None = None
        self._interval = BEAT_SECONDS
        # A journal that only adds a model to a run that has ended takes nothing over.
        self._is_guest = bool(run.start.continues) and not self._context.folder.history().resumes

    def renew(self, read: History, *, is_training: bool, at_once: bool = False) -> None:
        """Make sure that the run is still this folder's, and say so, if that is due.

        Args:
            read: The journal as far as it has been read.
            is_training: Whether the block is still open.
            at_once: Do not rely on a recent renewal.

        Raises:
            SupersededError: It is another's.
        """
        self._phase = "training" if is_training else "ending"
        if read.end and read.end.token == self._run.receipt.ended:
            self._phase = "over"  # What is added after the block does not reopen the run.
        if self._is_guest or not (at_once or self._is_due()):
            return
        moment, receipt = (time.monotonic(), time.time()), self._run.receipt
        stored = self._stored()
        tags = stored.data.tags
        claim = current_claim(tags)
        if claim and (not self._follows(claim, stored) or self._is_trained_elsewhere(claim)):
            raise self._superseded()
        if read.position and (not receipt.position or read.count >= receipt.position.records):
            receipt.position = read.position
        receipt.save(self._context.folder.receipt)  # It is never behind its own claim.
        self._take(tags, claim)
        self._renewed = moment
        # Reading a run takes seconds if it has thousands of metrics.
        cost = time.monotonic() - moment[0]
        self._interval = min(max(BEAT_SECONDS, 5 * cost), LEASE_SECONDS / 2)

    def take_over(self, tags: dict[str, str]) -> None:
        """Claim a run whose holder is dead, for a journal that will reach the receipt's position.

        Raises:
            SupersededError: A rival has done so at the same moment.
        """
        self._take(tags, current_claim(tags))

    def publish(self, saved: str | None) -> None:
        """Name a new copy. Once this returns, any later holder starts from that one."""
        self._require_own_claim()
        self._write(saved)
        self._require_own_claim()

    def release(self, *, with_copy: bool) -> None:
        """Say that the ending has been delivered."""
        self._phase = "over"
        if not self._is_guest:
            self._write(self.saved if with_copy else None)

    def _is_due(self) -> bool:
        if self._renewed is None:
            return True
        # The monotonic clock stands still while a machine is suspended.
        steady, wall = self._renewed
        return max(time.monotonic() - steady, abs(time.time() - wall)) >= self._interval

    def _stored(self) -> Run:
        return self._run.untimed_client.get_run(self._run.run_id)

    def _follows(self, claim: Claim, stored: Run) -> bool:
        """Whether this folder has all that the claim's holder had."""
        receipt, folder = self._run.receipt, self._context.folder
        theirs = Position(claim.attempt, claim.records)
        if folder.has_claimed(theirs):
            return True
        history = folder.history()
        # Going on from a checkpoint of the user's own is their decision, if it is the later one.
        is_chosen = self._run.start.resume_key is None and history.was_resumed_after(claim.attempt)
        if not history.has_reached(theirs):
            if not is_chosen:
                return False
            receipt.stored_steps = latest_steps(stored)
        receipt.position = history.position
        return True

    def _is_trained_elsewhere(self, claim: Claim) -> bool:
        """A copy of a folder has no trainer, which must not pass for the death of the run's.

        Nor has the folder of a machine that has just died, so a recent claim is watched.
        """
        context = self._context
        is_ours = (claim.machine, claim.folder) == (identity.machine(), context.folder_digest)
        if context.is_live or is_ours or claim.phase != "training":
            return False
        if is_surely_gone(claim, context) or context.folder.is_training():
            return False
        age = abs(records.now() - claim.time) / 1000
        dead_by = time.monotonic() + LEASE_SECONDS - age
        while time.monotonic() < dead_by:
            time.sleep(_LOOK_SECONDS)
            context.heartbeat.beat()
            if context.is_dropped() or current_claim(self._stored().data.tags) != claim:
                return True
        return False

    def _take(self, tags: dict[str, str], claim: Claim | None) -> None:
        run, position = self._run, self._run.receipt.position
        assert position
        numbers = holder_numbers(tags)
        is_new = claim is None or claim.attempt != position.attempt
        self.number = max(numbers, default=0) + is_new
        self._write(claim.saved if claim else None)
        if is_new and claim and run.start.resume_key is not None:
            time.sleep(_SETTLING_SECONDS)
            self._require_own_claim()
        for number in numbers:
            if number < self.number:
                run.untimed_client.delete_tag(run.run_id, f"{names.HOLDER}{number}")

    def _require_own_claim(self) -> None:
        claim, position = current_claim(self._stored().data.tags), self._run.receipt.position
        if claim and position and claim.attempt != position.attempt:
            raise self._superseded()

    def _write(self, saved: str | None) -> None:
        run = self._run
        assert run.receipt.position
        claim = self._context.claim(run.receipt.position, self._phase)
        claim = replace(claim, saved=saved, last_artifact=run.receipt.last_artifact)
        run.untimed_client.set_tag(run.run_id, *claim.as_tag(self.number), synchronous=True)
        self.saved = saved

    def _superseded(self) -> SupersededError:
        return SupersededError(
            f"The run {self._run.run_id} has gone on elsewhere without the folder "
            f"{self._context.folder.path}, so nothing more of that is sent. Delete it, unless you "
            "want its weights."
        )
