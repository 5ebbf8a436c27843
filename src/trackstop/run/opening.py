"""Rank 0's taking hold of a run's folder: a new one, or that of a resume key or a bookmark."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from trackstop.checkpoints.files import newest
from trackstop.errors import TrackstopError
from trackstop.journal import records
from trackstop.journal.file import JournalWriter
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.run import databricks, provenance, resuming
from trackstop.run.host import default_experiment, find_host
from trackstop.run.params import flatten
from trackstop.run.progress import Bookmark
from trackstop.run.recorder import Recorder
from trackstop.run.store_options import StoreOptions
from trackstop.run.training_options import TrainingOptions
from trackstop.shipper.client import ShipperClient
from trackstop.store import names
from trackstop.store.masking import mask_text
from trackstop.store.uris import configured_uri, redact, resolve_uri

_log = logging.getLogger("trackstop")

# A shipper takes the trainer's lock for a moment, to see whether the trainer is alive.
_LOCK_SECONDS = 2


@dataclass(frozen=True)
class OpenRun:
    """A run whose folder this process holds.

    Attributes:
        uri: Its store, with the credentials.
        start: Its first record.
        history: The summary of its journal.
        recorder: None if the resume key's run had finished, so that nothing is recorded.
        extend: For a finished run that may be extended: cancels its ending, once it trains on.
    """

    folder: RunFolder
    uri: str = field(repr=False)
    start: records.Start
    history: History
    recorder: Recorder | None
    shipper: ShipperClient
    extend: Callable[[], None] | None = None

    def bookmark(self) -> Bookmark:
        """What finds this run again."""
        address = self.folder.address()
        return Bookmark(
            folder=self.folder.path.name,
            attempt=next(reversed(self.history.attempts), self.start.attempt),
            token=self.start.token,
            tracking_uri=address.tracking_uri,
            experiment_id=address.experiment_id,
            run_id=address.run_id,
            adopted=address.adopted,
        )


def open_run(
    store: StoreOptions, training: TrainingOptions, bookmark: Bookmark | None, resources: ExitStack
) -> OpenRun:
    """Lock the run's folder until `resources` is closed, and begin or continue its journal.

    Raises:
        TrackstopError: The folder cannot be had, or the run cannot go on with these settings.
    """
    uri = resolve_uri(store.tracking_uri)
    attempt = provenance.attempt_tags(training.secrets)
    start = _start_record(store, training, uri, attempt)
    databricks.require_fitting_names(uri, start, training.register)
    resume = records.Resume(0, {}, store.saving, records.new_token())
    folder = store.folder(start, bookmark["folder"] if bookmark else None)
    lock_folder(folder, store, resources)
    shipper = ShipperClient(folder, uri, store.timeout, offline=store.offline)
    if folder.journal.exists():
        JournalWriter(folder.journal).close()  # Closes a torn last line before it is read.
    history = folder.history()
    if store.key is not None:
        history, resume = resuming.find_state(folder, history, store, shipper, start, resume)
    changed = {}
    if history.start:
        changed = resuming.accepted_changes(history, start, store.ignore, restored=bool(bookmark))
    if bookmark and _was_taken_elsewhere(bookmark, history):
        address = _address_of(bookmark)
        if _fetch_instead(address, shipper) or history.start is None:
            history, start = History(), replace(start, token=bookmark["token"], continues=address)
    if history.start is None:
        recorder = open_journal(folder, history, start, resources)
        if bookmark:
            recorder.append(replace(resume, resumes=1))
        return OpenRun(folder, uri, start, history, recorder, shipper)
    if _best_has_been_cleaned_up(folder, history):
        shipper.fetch_best(folder.address())
    if not (history.resumable or bookmark or store.extend):
        return OpenRun(folder, uri, history.start, history, None, shipper)
    recorder = open_journal(folder, history, history.start, resources)
    resume = replace(resume, resumes=max(history.resumes, resume.resumes) + 1, changed=changed)
    reopen = partial(_record_resume, recorder, resume, attempt)
    if history.resumable or bookmark:
        reopen()
        return OpenRun(folder, uri, history.start, history, recorder, shipper)
    return OpenRun(folder, uri, history.start, history, recorder, shipper, reopen)


def open_journal(
    folder: RunFolder,
    history: History,
    start: records.Start,
    resources: ExitStack,
    *,
    for_training: bool = True,
) -> Recorder:
    """A run that goes on needs a new journal too, if its first was delivered and deleted."""
    is_new = folder.start() is None
    recorder = Recorder(folder, history, for_training=for_training)
    resources.callback(recorder.close)
    if is_new:
        recorder.append(history.start_of_next_journal() if history.start else start)
    return recorder


def _record_resume(recorder: Recorder, resume: records.Resume, attempt: dict[str, str]) -> None:
    """Also tag what this attempt's code, command and machine have that the first one's had not."""
    recorder.append(resume)
    assert recorder.history.start
    tags, first, known = {}, recorder.history.start.tags, recorder.history.late_tags
    for key, value in attempt.items():
        name = names.RESUMED + key.removeprefix(names.PREFIX).removeprefix("mlflow.source.")
        if known.get(name, first.get(key)) != value:
            tags[name] = value
    if tags:
        recorder.append(records.Tags(tags))


def _start_record(
    store: StoreOptions, training: TrainingOptions, uri: str, attempt: dict[str, str]
) -> records.Start:
    host = find_host(uri, store.run_id, nested=store.nested)
    experiment, experiment_id = store.experiment, None
    if experiment is None and host is None:
        experiment, experiment_id = default_experiment()
    tags = {}
    may_join_host = host and not (store.nested or host.is_taken)
    if may_join_host and store.name:
        tags["mlflow.runName"] = mask_text(store.name)
    if not may_join_host or experiment is not None:  # The user's own run has its source tags.
        tags |= provenance.source_tags()
    # An offline run that names no store goes wherever `sync` is later pointed.
    unbound = store.offline and configured_uri(store.tracking_uri) is None
    return records.Start(
        tracking_uri=None if unbound else redact(uri),
        experiment=experiment,
        experiment_id=experiment_id,
        name=store.name and mask_text(store.name),
        tags=tags | attempt | flatten("tags", store.tags),
        params=training.params,
        monitor=training.controllers.monitor,
        mode=training.controllers.mode,
        dataset=store.dataset and mask_text(store.dataset),
        resume_key=store.key,
        saving=store.saving,
        has_rates=bool(training.optimizers),
        siblings=training.sibling_params,
        host_run=host.run_id if host else None,
        nested=store.nested,
        host_is_taken=host.is_taken if host else False,
        ends_host=host.ours_to_end if host else False,
    )


def lock_folder(folder: RunFolder, store: StoreOptions, resources: ExitStack) -> None:
    """Take the trainer's lock until `resources` is closed."""
    try:
        folder.create()
        lock = folder.lock("trainer", _LOCK_SECONDS)
        if lock is None and folder.delivered_history():  # A shipper may be deleting large files.
            lock = folder.lock("trainer", store.timeout)
    except OSError as error:
        raise TrackstopError(
            f"The run's files cannot be written to {folder.path} ({error.strerror}). "
            "Pass directory= with a folder that has room and can be written to."
        ) from None
    if lock is None:
        raise TrackstopError(
            f"Another process or block is training this run (resume={store.key!r}, in "
            f"{folder.path}). Wait for it, end it, or give this one another resume key."
        )
    resources.callback(folder.clean_up)
    resources.callback(lock.release)


def _best_has_been_cleaned_up(folder: RunFolder, history: History) -> bool:
    had_best = history.end is not None and history.end.best is not None
    return had_best and not history.resumable and newest(folder.path, "best") is None


def _was_taken_elsewhere(bookmark: Bookmark, history: History) -> bool:
    """Whether the run's folder is not here, or is one that the run has left behind."""
    if history.start is None:
        return True
    return "attempt" in bookmark and bookmark["attempt"] not in history.attempts


def _address_of(bookmark: Bookmark) -> records.Address:
    return records.Address(
        bookmark["tracking_uri"], bookmark["experiment_id"], bookmark["run_id"], bookmark["adopted"]
    )


def _fetch_instead(address: records.Address, shipper: ShipperClient) -> bool:
    """Replace the folder's files by the run's best weights; return whether those could be had."""
    try:
        shipper.fetch_best(address, replacing=True)
    except TrackstopError as error:
        _log.warning("trackstop: %s The best is chosen from the checks on this machine.", error)
        return False
    return True
