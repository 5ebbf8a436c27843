"""One run's counterpart in MLflow: finding or creating it, and sending to it exactly once."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

from trackstop.journal.folder import RunFolder
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Record
from trackstop.shipper.worker.heartbeat import Pulse
from trackstop.shipper.worker.placement import Placement
from trackstop.shipper.worker.translate import Entity, identity_tags
from trackstop.store import failures, names
from trackstop.store.connection import connect
from trackstop.store.uris import redact, sqlite_file

Step = Callable[[], object]

# Up to so many refused points of a series are each tried; of more, three stand for all.
_FEW = 8


class Remote:
    """The connection of one run. Any method may fail, and may then be called again."""

    def __init__(
        self, folder: RunFolder, uri: str, pulse: Pulse, notify: Callable[[str], None]
    ) -> None:
        self.folder, self.uri, self.pulse, self.notify = folder, uri, pulse, notify
        self.receipt = Receipt.load(folder.receipt)
        self.refused = folder.notes / "refused.jsonl"
        self._token = ""
        # Unless it made the run, a copy of the folder may have made things that the receipt lacks.
        self._made_run = False
        with pulse.computing() if sqlite_file(uri) else nullcontext():
            self.client = cast(MlflowClient, _Beating(connect(uri, create=True), pulse))

    @property
    def run_id(self) -> str:
        """The run, once it has been opened."""
        assert self.receipt.run_id
        return self.receipt.run_id

    @property
    def experiment_id(self) -> str:
        """The run's experiment, once it has been opened."""
        assert self.receipt.experiment_id
        return self.receipt.experiment_id

    def save(self) -> None:
        """Note progress for good."""
        self.receipt.save(self.folder.receipt)
        self.pulse.delivered()

    def open(self, start: Record) -> None:
        """Find, adopt or create the run. A store that does not know it gets all of it again."""
        before, where = self.receipt, redact(self.uri)
        placement, self._token = Placement(self.client, where, self.notify), start["token"]
        if placement.run(before.run_id):
            before.tracking_uri = where
            return
        host = placement.host(start)
        holder = host.data.tags.get(names.TOKEN, self._token) if host else None
        adopted = holder == self._token and not start["nested"]
        if host and adopted:
            experiment_id, run_id = host.info.experiment_id, host.info.run_id
            self.client.set_tag(run_id, names.TOKEN, self._token)
        else:
            experiment_id = placement.experiment(start, host)
            run_id = self._create_run(start, experiment_id, host.info.run_id if host else None)
        if before.run_id:
            self.receipt = Receipt(attempts=before.attempts)
            self.refused.unlink(missing_ok=True)
        self.receipt.tracking_uri, self.receipt.adopted = where, adopted and not start["ends_host"]
        self.receipt.experiment_id, self.receipt.run_id = experiment_id, run_id
        self.save()

    def once(self, what: str, find: Callable[[], list[str]], create: Callable[[], str]) -> str:
        """Create a thing that MLflow would make twice if asked twice, and return its id.

        An answer can be lost after the server has acted, so every attempt is noted first and a
        later one searches.
        """
        attempts = self.receipt.attempts.get(what, 0)
        if (attempts or not self._made_run) and (found := find()):
            return found[0]
        self.receipt.attempts[what] = attempts + 1
        self.receipt.save(self.folder.receipt)
        return create()

    def twins(self, what: str, find: Callable[[], list[str]], kept: str) -> set[str]:
        """What else `once` has created: a request can still act after it has timed out."""
        return set(find()) - {kept} if self.receipt.attempts.get(what, 0) > 1 else set()

    def remove_twin_runs(self, start: Record) -> None:
        """Delete the empty runs that requests which had been given up went on to create."""
        find = partial(self._find_runs, start, self.experiment_id)
        for twin in self.twins("run", find, self.run_id):
            self.client.delete_run(twin)

    def send(self, entities: Sequence[Entity]) -> None:
        """Log a batch. If it is refused, find the records at fault and set them aside."""
        if self._refusal(entities):
            self._sift(entities)

    def require_writable(self) -> None:
        """Raise if the server refuses even a harmless write: then no record is at fault."""
        self._log([RunTag(names.TOKEN, self._token)])

    def uploads(self, location: str, root: Path, place: str = "") -> Iterator[Step]:
        """A step for each file under `root`, so that a failure repeats only the one.

        Args:
            location: The artifact URI of a run or a logged model.
            root: The folder whose files go there.
            place: The path there under which they go.
        """

        # The client's own uploads would keep to the URI and login that first reached the run.
        @cache
        def repository() -> ArtifactRepository:
            profiled = add_databricks_profile_info_to_artifact_uri(location, self.uri)
            return get_artifact_repository(profiled, tracking_uri=self.uri)

        def upload(file: Path) -> None:
            parts = (place, *file.parent.relative_to(root).parts)
            with self.pulse.moving(file.stat().st_size):
                repository().log_artifact(str(file), "/".join(filter(None, parts)) or None)

        files = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".tmp")
        return (partial(upload, file) for file in sorted(files))

    def _log(self, entities: Sequence[Entity]) -> None:
        self.client.log_batch(
            self.run_id,
            [entity for entity in entities if isinstance(entity, Metric)],
            [entity for entity in entities if isinstance(entity, Param)],
            [entity for entity in entities if isinstance(entity, RunTag)],
            synchronous=True,
        )

    def _refusal(self, entities: Sequence[Entity]) -> str | None:
        """Log a batch, or return why the server, which takes other things, will not have it."""
        try:
            self._log(entities)
        except MlflowException as error:
            if not failures.is_refusal(error):
                raise
            self.require_writable()
            return failures.brief(error, self.uri)
        return None

    def _sift(self, refused: Sequence[Entity]) -> None:
        """Halve a refused batch: by series first, since a refusal usually concerns a whole one."""
        series = list(dict.fromkeys(map(_series, refused)))
        if len(series) > 1:
            half = set(series[: len(series) // 2])
            self.send([entity for entity in refused if _series(entity) in half])
            self.send([entity for entity in refused if _series(entity) not in half])
            return
        middle = len(refused) // 2
        if len(refused) == 1 or len(refused) > _FEW:
            samples = sorted({0, middle, len(refused) - 1})
            reasons = [self._refusal([refused[index]]) for index in samples]
            if all(reasons):
                self._set_aside(refused, str(reasons[0]))
                return
        if middle:
            self.send(refused[:middle])
            self.send(refused[middle:])

    def _find_runs(self, start: Record, experiment_id: str) -> list[str]:
        query = f"tags.`{names.TOKEN}` = '{start['token']}'"
        runs = self.client.search_runs([experiment_id], query)
        # Of twins, the one that has been written to comes first.
        return [run.info.run_id for run in sorted(runs, key=lambda run: -len(run.data.tags))]

    def _create_run(self, start: Record, experiment_id: str, parent: str | None) -> str:
        tags = identity_tags(start)
        if user := start["tags"].get("mlflow.user"):
            tags["mlflow.user"] = user
        if parent:
            tags["mlflow.parentRunId"] = parent

        def create() -> str:
            run = self.client.create_run(experiment_id, start["time"], tags, start["name"])
            self._made_run = True
            return str(run.info.run_id)

        return self.once("run", partial(self._find_runs, start, experiment_id), create)

    def _set_aside(self, entities: Sequence[Entity], why: str) -> None:
        if not self.refused.exists():
            self.notify(
                f"MLflow refused {entities[0].key!r} ({why}). It is set aside, with any others, in "
                f"the run's artifact {names.NOTES}/{self.refused.name}; the rest is delivered."
            )
        self.refused.parent.mkdir(exist_ok=True)
        with self.refused.open("a") as file:
            for entity in entities:
                fields = {key: value for key, value in dict(entity).items() if value is not None}
                file.write(json.dumps({"kind": type(entity).__name__, **fields, "why": why}) + "\n")


def _series(entity: Entity) -> tuple[type, str, bool]:
    """What a server is likely to treat alike: one key's finite points, or its others."""
    return type(entity), entity.key, isinstance(entity, Metric) and math.isfinite(entity.value)


class _Beating:
    """A client that counts each answer as progress, however slow the server is."""

    def __init__(self, client: MlflowClient, pulse: Pulse) -> None:
        self._client, self._pulse = client, pulse

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._client, name)
        if not callable(member):
            return member

        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.monotonic()
            answer = member(*args, **kwargs)
            self._pulse.answered(time.monotonic() - began)
            return answer

        return call
