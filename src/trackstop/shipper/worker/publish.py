"""Logging a packaged model and registering it, each exactly once."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from mlflow.entities import LoggedModelOutput, Metric
from mlflow.exceptions import MlflowException

from trackstop.journal.records import Record
from trackstop.shipper.worker.mlmodel import write_mlmodel
from trackstop.shipper.worker.remote_run import Remote, Step
from trackstop.store import failures, names


@dataclass
class Publication:
    """The way of one model into MLflow.

    Attributes:
        remote: Its run.
        end: The end record, which names the model.
        tags: The tags of the logged model and of its version.
        metrics: Gives the best check's points, as a logged model's.
        version: The registered version, once there is one.
        refusal: Why the registry would not take it.
    """

    remote: Remote
    end: Record
    tags: Mapping[str, str]
    metrics: Callable[..., list[Metric]]
    model_id: str = ""
    version: int | None = None
    refusal: str | None = None
    _location: str = ""

    def steps(self) -> Iterator[Step]:
        """What there is to do, in order. A step that fails can be repeated."""
        client = self.remote.client
        yield self._create
        yield self._complete
        yield from self.remote.uploads(self._location, self.remote.folder.model)
        yield lambda: client.finalize_logged_model(self.model_id, "READY")
        yield self._link
        yield lambda: self.remote.send(self.metrics(model_id=self.model_id))
        yield self._register
        if self.version is not None:
            # A server keeps this link from a model to its versions; a direct store does not.
            link = json.dumps([{"name": self.end["model"]["name"], "version": str(self.version)}])
            yield lambda: client.set_logged_model_tags(
                self.model_id, {"mlflow.modelVersions": link}
            )

    def remove_twins(self) -> None:
        """Delete what requests that had been given up went on to create."""
        remote, token = self.remote, self.end["token"]
        for twin in remote.twins(f"model {token}", self._find_models, self.model_id):
            remote.client.delete_logged_model(twin)
        for twin in remote.twins(f"version {token}", self._find_versions, str(self.version)):
            remote.client.delete_model_version(self.end["model"]["name"], twin)

    def _find_models(self) -> list[str]:
        query = f"tags.`{names.TOKEN}` = '{self.end['token']}'"
        models = self.remote.client.search_logged_models([self.remote.experiment_id], query)
        return [m.model_id for m in sorted(models, key=lambda model: model.status != "READY")]

    def _find_versions(self) -> list[str]:
        versions = self.remote.client.search_model_versions(f"run_id = '{self.remote.run_id}'")
        ours = (v.version for v in versions if v.tags.get(names.TOKEN) == self.end["token"])
        return sorted(map(str, ours), key=int)

    def _create(self) -> None:
        remote = self.remote

        def create() -> str:
            model = remote.client.create_logged_model(
                remote.experiment_id, "model", remote.run_id, dict(self.tags)
            )
            self._location = model.artifact_location
            return model.model_id

        self.model_id = remote.once(f"model {self.end['token']}", self._find_models, create)
        if not self._location:
            self._location = remote.client.get_logged_model(self.model_id).artifact_location

    def _complete(self) -> None:
        remote = self.remote
        with remote.pulse.computing():
            write_mlmodel(remote.folder.model, model_id=self.model_id, run_id=remote.run_id)

    def _link(self) -> None:
        remote = self.remote

        def find() -> list[str]:
            outputs = remote.client.get_run(remote.run_id).outputs
            linked = outputs.model_outputs if outputs else []
            return [output.model_id for output in linked if output.model_id == self.model_id]

        def create() -> str:
            output = LoggedModelOutput(self.model_id, self.end["best"]["index"])
            remote.client.log_outputs(remote.run_id, [output])
            return self.model_id

        remote.once(f"output {self.end['token']}", find, create)

    def _register(self) -> None:
        remote, name = self.remote, self.end["model"]["name"]

        def create() -> str:
            try:
                remote.client.create_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            # A `models:/` source would be resolved through MLflow's global URI.
            tags = {**self.tags, names.MODEL_ID: self.model_id}
            version = remote.client.create_model_version(
                name, self._location, remote.run_id, tags, model_id=self.model_id
            )
            return str(version.version)

        try:
            self.version = int(
                remote.once(f"version {self.end['token']}", self._find_versions, create)
            )
        except MlflowException as error:
            if not failures.is_refusal(error):
                raise
            remote.require_writable()
            self.refusal = (
                f"The registry refused {name!r} ({failures.brief(error, remote.uri)}). "
                f"The model is logged as models:/{self.model_id}."
            )
            remote.notify(self.refusal)
