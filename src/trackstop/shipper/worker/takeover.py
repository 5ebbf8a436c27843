"""Before a run with a resume key trains: finding out where it goes on from, and claiming it."""

import random
import shutil
import time
from pathlib import Path

from mlflow.entities import Run

from trackstop.checkpoints.files import newest
from trackstop.checkpoints.integrity import DamagedFileError
from trackstop.checkpoints.saved_copy import SavedCopy, read_saved_copy
from trackstop.errors import TrackstopError
from trackstop.journal.folder import FETCHED_JOURNAL
from trackstop.journal.history import History, Position
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Address
from trackstop.shipper.messages import Takeover
from trackstop.shipper.worker import finding, restoring, saving
from trackstop.shipper.worker.context import JobContext, SupersededError
from trackstop.shipper.worker.fetch import download_ranked
from trackstop.shipper.worker.holder import Holder
from trackstop.shipper.worker.placement import Placement
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.stored_points import latest_steps
from trackstop.store import names
from trackstop.store.holders import Claim, current_claim
from trackstop.store.uris import redact

_LOOK_SECONDS = 0.5


class KeyLookup:
    """One attempt at an order to take over. What it fetches goes to the folder `download`."""

    def __init__(self, context: JobContext, order: Takeover) -> None:
        self._context, self._folder, self._order = context, context.folder, order
        self._run = RemoteRun(context, order.start)
        self._client, self._where = self._run.client, redact(context.uri)
        self._placement = Placement(self._client, self._where, lambda text: None)
        self._local = self._folder.history()
        self._other_settings: Run | None = None
        self._awaited: str | None = None  # A run whose holder may yet finish it.

    def carry_out(self) -> None:
        """Return once the trainer can go on with what is in the folder, or has given up.

        Raises:
            TrackstopError: The run is alive elsewhere, or its copy is damaged.
        """
        watch = finding.Watch(self._context)
        while not self._context.is_dropped():
            runs = self._candidates()
            if runs and not watch.is_free(runs[0]):
                self._awaited = runs[0].info.run_id
                self._announce(runs[0])
            elif self._go_on(runs[0] if runs else None, runs):
                return
            self._context.heartbeat.beat()
            time.sleep(_LOOK_SECONDS * (1 + random.random()))  # Rivals must not stay in step.

    def _candidates(self) -> list[Run]:
        """The folder's own run, or else those of the key with the same settings, newest first."""
        start = self._local.start or self._order.start
        if self._local.start and (known := self._folder.address().run_id):
            run = self._placement.run(known)
            return [run] if run and current_claim(run.data.tags) else []
        experiment = self._placement.experiment(start, self._placement.host(start))
        runs = finding.runs_with_key(self._client, experiment, str(start.resume_key))
        if self._local.start:
            return [run for run in runs if run.data.tags.get(names.TOKEN) == start.token]
        runs = [run for run in runs if run.data.tags.get(names.TOKEN) != start.token]
        same = [run for run in runs if finding.has_same_settings(run, self._order)]
        self._other_settings = runs[0] if runs and not same else None
        return same

    def _go_on(self, run: Run | None, seen: list[Run]) -> bool:
        """Act on a run that nobody holds. Return False if another has been quicker."""
        order, claim = self._order, current_claim(run.data.tags) if run else None
        if run is None or claim is None:
            return self._local.start is not None or self._create(seen)
        run_id, is_finished = run.info.run_id, finding.has_finished(run)
        was_unfinished = run_id == self._awaited
        if self._local.start is None and is_finished and not (order.extend or was_unfinished):
            return self._create(seen)
        if self._is_current(claim) and not order.needs_state:
            return True
        wanted = saving.is_wanted(order.start.saving, run.info.artifact_uri, self._folder)
        began_here = self._local.start is not None or self._folder.address().run_id == run_id
        if not (began_here or claim.saved or wanted or is_finished):
            return self._create(seen, without_files=run)
        self._announce(run)
        copy = read_saved_copy(self._client, run_id, claim.saved)
        if self._is_current(claim) and not (copy and copy.state):
            return True
        draft = self._folder.download.with_name("download.draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            with self._context.heartbeat.transferring(0):
                receipt = self._restore(run, claim, copy, draft)
            return self._claim(run, claim, receipt, draft)
        except DamagedFileError as error:
            raise TrackstopError(
                f"This run cannot go on from MLflow, where {error.file} is damaged: {error.why}. "
                "To train afresh, use another resume key."
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _is_current(self, claim: Claim) -> bool:
        """Whether the folder has all that the run's last holder had."""
        theirs = Position(claim.attempt, claim.records)
        has_reached = self._local.has_reached(theirs) or self._folder.has_claimed(theirs)
        return self._local.start is not None and has_reached

    def _announce(self, run: Run) -> None:
        self._context.found(run.info.run_id, int(run.data.tags.get(names.RESUMES, 0)))

    def _restore(self, run: Run, claim: Claim, copy: SavedCopy | None, draft: Path) -> Receipt:
        """Put into `draft` what is to replace the folder's files, and return their receipt."""
        start, info = self._order.start, run.info
        adopted = info.run_id == start.host_run and not start.ends_host
        address = Address(self._where, info.experiment_id, info.run_id, adopted)
        journal = draft / FETCHED_JOURNAL
        if finding.has_finished(run):
            # Unless it was kept to be extended, the copy is older than the run's ending.
            if copy and claim.saved and self._order.extend:
                restoring.download_copy(self._client, info.run_id, claim.saved, copy, draft)
            else:
                restoring.write_first_record(run, start, address, draft)
                if names.BEST_VALUE in run.data.tags:
                    download_ranked(self._client, info.run_id, draft)
            history = History.of(journal)
            journal.unlink()
            return restoring.receipt_of_finished(run, claim, history, address, draft)
        if copy and claim.saved and not self._has_later_state(claim, copy):
            restoring.download_copy(self._client, info.run_id, claim.saved, copy, draft)
            receipt = Receipt(address=address, offset=copy.offset, seal=copy.seal)
            # No further than the journal, since new artifacts are numbered on from there.
            delivered = max(copy.last_artifact, claim.last_artifact)
            receipt.last_artifact = min(delivered, History.of(journal).last_artifact)
            has_state = copy.state is not None
        elif self._local.start:
            self._run.receipt.address = address
            return self._run.receipt
        else:
            restoring.write_first_record(run, start, address, draft)
            receipt = Receipt(address=address)
            has_state = newest(self._folder.path, "state") is not None
        if not has_state:
            self._context.notify(
                f"The run {info.run_id} ended before it had uploaded a resume state, so it goes "
                "on from its beginning."
            )
        return receipt

    def _has_later_state(self, claim: Claim, copy: SavedCopy) -> bool:
        """Whether the folder, though it lacks some records, has the better state."""
        own = newest(self._folder.path, "state")
        if own is None or self._local.start is None or self._order.needs_state:
            return False
        same_line = claim.attempt in self._local.attempts
        return copy.state is None or (same_line and own.serial >= copy.state.serial)

    def _claim(self, run: Run, claim: Claim, receipt: Receipt, draft: Path) -> bool:
        """Take the run over, unless its claim has changed during the download."""
        run = self._client.get_run(run.info.run_id)
        if current_claim(run.data.tags) != claim or self._context.is_dropped():
            return False
        replaces_files = receipt is not self._run.receipt
        self._run.receipt, receipt.stored_steps = receipt, latest_steps(run)
        if not finding.has_finished(run):
            history = History.of(draft / FETCHED_JOURNAL) if replaces_files else self._local
            receipt.position = Position(self._order.resume.attempt, history.count + 1)
            if not replaces_files:
                self._run.save_receipt()
            try:
                Holder(self._run).take_over(run.data.tags)
            except SupersededError:
                self._run = RemoteRun(self._context, self._order.start)
                return False
        if replaces_files:
            # It goes with the new files. Beside the old ones, it would vouch for those.
            receipt.save(draft / self._folder.receipt.name)
            draft.rename(self._folder.download)
        return True

    def _create(self, seen: list[Run], without_files: Run | None = None) -> bool:
        """Create the run now, so that a rival which starts at the same moment meets it."""
        self._run.open()
        known = {run.info.run_id for run in seen} | {self._run.run_id}
        if any(run.info.run_id not in known for run in self._candidates()):
            if self._run.is_new:  # Both may step back. Then the one that returns first wins.
                self._client.delete_run(self._run.run_id)
            self._folder.receipt.unlink()
            self._run = RemoteRun(self._context, self._order.start)
            return False
        if without_files:
            self._context.notify(
                f"The unfinished run {without_files.info.run_id} has this resume key, but its "
                "checkpoints were not uploaded and its folder is not here, so a separate run "
                "starts. To go on with it, pass the directory= that it had."
            )
        other = self._other_settings
        if other and not finding.has_finished(other):
            changed = list(finding.changes_from(other, self._order.start))
            self._context.notify(
                f"The unfinished run {other.info.run_id} has this resume key, but other settings "
                f"({', '.join(changed[:5])}), so a separate run starts. To go on with it, put them "
                "back or name them in ts.Resume(key, ignore=...)."
            )
        return True
