"""One run's counterpart in MLflow: finding or creating it, and sending to it exactly once."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from trackstop import names
from trackstop.errors import TrackstopError
from trackstop.journal.folder import RunFolder
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Record
from trackstop.tracking import failures
from trackstop.tracking.delivery.progress import Pulse
from trackstop.tracking.delivery.translate import Entity, identity_tags
from trackstop.tracking.store import connect
from trackstop.uris import redact, sqlite_file


class Remote:
    """The connection of one run. Any method may fail, and may then be called again.

    Attributes:
        unsure: Whether another process may have created things that the receipt does not know.
    """

    def __init__(
        self, folder: RunFolder, uri: str, pulse: Pulse, notify: Callable[[str], None]
    ) -> None:
        self.folder, self.uri, self.pulse, self.notify = folder, uri, pulse, notify
        self.receipt = Receipt.load(folder.receipt)
        self.refused = folder.notes / "refused.jsonl"
        self.unsure = True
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
        if before.run_id and before.tracking_uri == where:
            return
        self.unsure |= before.run_id is not None
        host = self.client.get_run(start["host_run"]) if start["host_run"] else None
        holder = host.data.tags.get(names.TOKEN, start["token"]) if host else None
        adopted = holder == start["token"] and not start["nested"]
        if host and adopted:
            experiment_id, run_id = host.info.experiment_id, host.info.run_id
            self.client.set_tag(run_id, names.TOKEN, start["token"])
        else:
            inherited = host.info.experiment_id if host else start["experiment_id"]
            experiment_id = self._experiment(start["experiment"], inherited)
            run_id = self._create_run(start, experiment_id)
        if before.run_id not in (None, run_id):
            self.receipt = Receipt(attempts=before.attempts)
        self.receipt.tracking_uri, self.receipt.adopted = where, adopted and not start["ends_host"]
        self.receipt.experiment_id, self.receipt.run_id = experiment_id, run_id
        self.save()

    def once(self, what: str, find: Callable[[], list[str]], create: Callable[[], str]) -> str:
        """Create a thing that MLflow would make twice if asked twice, and return its id.

        An answer can be lost after the server has acted, so every attempt is noted first and a
        later one searches.
        """
        attempts = self.receipt.attempts.get(what, 0)
        if (attempts or self.unsure) and (found := find()):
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
        """Log a batch. If it is refused, halve it until the records at fault are set aside."""
        try:
            self.client.log_batch(
                self.run_id,
                [entity for entity in entities if isinstance(entity, Metric)],
                [entity for entity in entities if isinstance(entity, Param)],
                [entity for entity in entities if isinstance(entity, RunTag)],
                synchronous=True,
            )
        except MlflowException as error:
            if not failures.is_refusal(error):
                raise
            if len(entities) == 1:
                self._set_aside(entities[0], failures.brief(error, self.uri))
            else:
                self.send(entities[: len(entities) // 2])
                self.send(entities[len(entities) // 2 :])

    def upload(self, path: Path, send: Callable[[str], object]) -> None:
        """Call `send` with a file or folder; the transfer counts as progress while it moves."""
        size = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
        with self.pulse.moving(size):
            send(str(path))

    def _experiment(self, name: str | None, otherwise: str | None) -> str:
        if name is None:
            experiment = self.client.get_experiment(otherwise or "0")
        elif (named := self.client.get_experiment_by_name(name)) is not None:
            experiment = named
        else:
            # Losing the race to create it raises, and the next round finds it.
            return self.client.create_experiment(name)
        if experiment.lifecycle_stage != "active":
            raise TrackstopError(
                f"The experiment {experiment.name!r} has been deleted from {redact(self.uri)}, "
                "and its name stays reserved. Restore it with `mlflow experiments restore "
                f"--experiment-id {experiment.experiment_id}`, or train under another name."
            )
        return str(experiment.experiment_id)

    def _find_runs(self, start: Record, experiment_id: str) -> list[str]:
        query = f"tags.`{names.TOKEN}` = '{start['token']}'"
        runs = self.client.search_runs([experiment_id], query)
        # Of twins, the one that has been written to comes first.
        return [run.info.run_id for run in sorted(runs, key=lambda run: -len(run.data.tags))]

    def _create_run(self, start: Record, experiment_id: str) -> str:
        tags = identity_tags(start)
        if user := start["tags"].get("mlflow.user"):
            tags["mlflow.user"] = user
        if start["host_run"]:
            tags["mlflow.parentRunId"] = start["host_run"]

        def create() -> str:
            run = self.client.create_run(experiment_id, start["time"], tags, start["name"])
            return str(run.info.run_id)

        return self.once("run", partial(self._find_runs, start, experiment_id), create)

    def _set_aside(self, entity: Entity, why: str) -> None:
        fields = {key: value for key, value in dict(entity).items() if value is not None}
        line = json.dumps({"kind": type(entity).__name__, **fields, "why": why}) + "\n"
        if not self.refused.exists():
            self.notify(
                f"MLflow refused {entity.key!r} ({why}). It is set aside, with any others, in the "
                f"run's artifact {names.NOTES}/{self.refused.name}; the rest is delivered."
            )
        self.refused.parent.mkdir(exist_ok=True)
        with self.refused.open("a") as file:
            file.write(line)


class _Beating:
    """A client that counts each answer as progress, however slow the server is."""

    def __init__(self, client: MlflowClient, pulse: Pulse) -> None:
        self._client, self._pulse = client, pulse

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._client, name)
        if not callable(member):
            return member

        def call(*args: Any, **kwargs: Any) -> Any:
            answer = member(*args, **kwargs)
            if not self._pulse.failures:
                self._pulse.beat()
            return answer

        return call
