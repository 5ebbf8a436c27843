"""One run's counterpart in MLflow: finding or creating it, and creating things in it only once."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import cast

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from msgspec.structs import replace

from trackstop.checkpoints.files import FROZEN_FILE, frozen_file
from trackstop.journal.history import Position
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Address, FileReady, Start
from trackstop.shipper.worker.context import JobContext
from trackstop.shipper.worker.heartbeat import Heartbeat
from trackstop.shipper.worker.placement import Placement
from trackstop.shipper.worker.translate import Entity, identity_tags
from trackstop.shipper.worker.uploads import Upload
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.holders import Phase
from trackstop.store.uris import redact, sqlite_file


def open_client(context: JobContext) -> MlflowClient:
    """A client of the job's store, each of whose answers counts as progress."""
    return _timed(_connect(context), context)


def _connect(context: JobContext) -> MlflowClient:
    # A local store may have to be built, which takes seconds.
    with context.heartbeat.computing() if sqlite_file(context.uri) else nullcontext():
        return connect(context.uri, create=True)


def _timed(client: MlflowClient, context: JobContext) -> MlflowClient:
    return cast(MlflowClient, _TimedClient(client, context.heartbeat))


class RemoteRun:
    """The run in MLflow, and the receipt that refers to it. A method that fails can be repeated.

    Attributes:
        untimed_client: For requests whose answers are no progress of the delivery.
        is_new: Whether this has made the run. Otherwise a copy of the folder may have made things
            that the receipt lacks.
    """

    def __init__(self, context: JobContext, start: Start) -> None:
        self.context, self.start = context, start
        self.receipt = Receipt.load(context.folder.receipt)
        self.untimed_client = _connect(context)
        self.client = _timed(self.untimed_client, context)
        self.is_new = False

    @property
    def run_id(self) -> str:
        """The run, once it has been opened."""
        assert self.receipt.address.run_id
        return self.receipt.address.run_id

    @property
    def experiment_id(self) -> str:
        """The run's experiment, once it has been opened."""
        assert self.receipt.address.experiment_id
        return self.receipt.address.experiment_id

    @cached_property
    def artifact_uri(self) -> str:
        """Where its artifacts lie."""
        return str(self.client.get_run(self.run_id).info.artifact_uri)

    def upload_of(self, source: Path, place: str, announced: FileReady | None = None) -> Upload:
        """The upload of a folder's files to a place among its artifacts."""
        whole = partial(self.client.log_artifacts, self.run_id, str(source), place or None)
        return Upload(source, self.artifact_uri, place, whole, announced)

    def has_frozen(self, name: str) -> bool:
        """Whether it has this frozen file. A name is never used for other contents."""
        size = frozen_file(self.context.folder.path, name).stat().st_size
        stored = self.client.list_artifacts(self.run_id, f"{names.CHECKPOINTS}/{name}")
        return any(
            each.path.endswith(f"/{FROZEN_FILE}") and each.file_size == size for each in stored
        )

    def save_receipt(self) -> None:
        """Note progress for good."""
        self.receipt.save(self.context.folder.receipt)
        self.context.heartbeat.delivered()

    def open(self) -> None:
        """Find, adopt or create the run. A store that does not know it gets all of it again."""
        context, store = self.context, redact(self.context.uri)
        placement = Placement(self.client, store, context.notify)
        known = context.folder.address()
        stored = placement.run(known.run_id)
        # A receipt outlives a journal that was lost, and is then not that of the next.
        if stored and stored.data.tags.get(names.TOKEN) in (None, self.start.token):
            self.artifact_uri = stored.info.artifact_uri
            self.receipt.address = replace(known, tracking_uri=store)
        else:
            address = self._adopt_or_create(placement)
            self.receipt = Receipt(address=address, attempts=self.receipt.attempts)
            context.folder.refused.unlink(missing_ok=True)
            self.save_receipt()
        context.log.info(f"Delivering to the run {self.run_id} in {store}.")

    def log(self, entities: Sequence[Entity]) -> None:
        """Log one batch. Of several values of a tag, the last holds."""
        tags = {entity.key: entity for entity in entities if isinstance(entity, RunTag)}
        self.client.log_batch(
            self.run_id,
            [entity for entity in entities if isinstance(entity, Metric)],
            [entity for entity in entities if isinstance(entity, Param)],
            list(tags.values()),
            synchronous=True,
        )

    def require_writable(self) -> None:
        """Raise if the server refuses even a harmless write: then no record is at fault."""
        self.log([RunTag(names.TOKEN, self.start.token)])

    def create_once(
        self, what: str, find: Callable[[], list[str]], create: Callable[[], str]
    ) -> str:
        """Create a thing that MLflow would make twice if asked twice, and return its id.

        An answer can be lost after the server has acted, so every attempt is noted first and a
        later one searches.
        """
        attempts = self.receipt.attempts.get(what, 0)
        if (attempts or not self.is_new) and (found := find()):
            return found[0]
        self.receipt.attempts[what] = attempts + 1
        self.receipt.save(self.context.folder.receipt)
        return create()

    def duplicates(self, what: str, find: Callable[[], list[str]], kept: str) -> set[str]:
        """What else `create_once` has created: a request can still act after it has timed out."""
        return set(find()) - {kept} if self.receipt.attempts.get(what, 0) > 1 else set()

    def remove_duplicate_runs(self) -> None:
        """Delete the empty runs that requests which had been given up went on to create."""
        experiment_id = self.experiment_id
        for run_id in self.duplicates("run", lambda: self._find_runs(experiment_id), self.run_id):
            self.client.delete_run(run_id)

    def _adopt_or_create(self, placement: Placement) -> Address:
        start, host = self.start, placement.host(self.start)
        # The user's run takes one training. Later ones become its children.
        may_join = not (start.nested or start.host_is_taken)
        if host and may_join and host.data.tags.get(names.TOKEN) in (None, start.token):
            info = host.info
            self.client.set_tag(info.run_id, names.TOKEN, start.token)
            return Address(placement.where, info.experiment_id, info.run_id, not start.ends_host)
        experiment_id = placement.experiment(start, host)
        run_id = self._create_run(experiment_id, host.info.run_id if host else None)
        return Address(placement.where, experiment_id, run_id)

    def _find_runs(self, experiment_id: str) -> list[str]:
        query = f"tags.`{names.TOKEN}` = '{self.start.token}'"
        runs = self.client.search_runs([experiment_id], query)
        # Of duplicates, the one that has been written to comes first.
        return [run.info.run_id for run in sorted(runs, key=lambda run: -len(run.data.tags))]

    def _create_run(self, experiment_id: str, parent: str | None) -> str:
        start, tags = self.start, identity_tags(self.start)
        if user := start.tags.get("mlflow.user"):
            tags["mlflow.user"] = user
        phase: Phase = "training" if self.context.is_live else "ending"
        tags.update([self.context.claim(Position(start.attempt, 0), phase).as_tag(1)])
        if parent:
            tags["mlflow.parentRunId"] = parent

        def create() -> str:
            run = self.client.create_run(experiment_id, start.time, tags, start.name)
            self.is_new, self.artifact_uri = True, run.info.artifact_uri
            return str(run.info.run_id)

        return self.create_once("run", lambda: self._find_runs(experiment_id), create)


class _TimedClient:
    """Passes calls on to a client, and tells the heartbeat how long each answer took."""

    def __init__(self, client: MlflowClient, heartbeat: Heartbeat) -> None:
        self._client, self._heartbeat = client, heartbeat

    def __getattr__(self, name: str) -> object:
        member = getattr(self._client, name)
        if not callable(member):
            return member

        def call(*args: object, **kwargs: object) -> object:
            began = time.monotonic()
            answer = member(*args, **kwargs)
            self._heartbeat.answered(time.monotonic() - began)
            return answer

        return call
