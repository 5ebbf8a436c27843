"""Logging a packaged model and registering it, each exactly once."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException

from trackstop.registry.versions import ALIASES_THEN
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.store import failures, names

_LONGEST_TAG = 1000  # What every registry takes.
_NOT_USERS = ("mlflow.", names.PREFIX)
_OF_SOURCE = ("mlflow.user", "mlflow.source.")


def logged_model_name(name: str) -> str:
    """The registered name, without the characters that MLflow forbids in a logged model's.

    >>> logged_model_name("shop.demand 2%")
    'shop_demand 2_'
    """
    return re.sub(r"""[/:.%"']""", "_", name)


@dataclass
class Publication:
    """The way of one model into MLflow. Each method can be repeated until it succeeds.

    Attributes:
        run: The model's run.
        name: The name to register it under.
        token: That of the end record, by which the model and its version are found again.
        tags: The tags of the logged model and of its version.
        params: Those of the logged model, which is where MLflow looks for a version's.
        description: That of the version.
        model_id: The logged model, once it has been created.
        location: The artifact URI of its files.
        version: The registered version, once there is one.
        refusal: Why the registry would not take it.
    """

    run: RemoteRun
    name: str
    token: str
    tags: Mapping[str, str]
    params: Mapping[str, str] = field(default_factory=dict)
    description: str | None = None
    model_id: str = ""
    location: str = ""
    version: int | None = None
    refusal: str | None = None

    def take_from_run(
        self, params: Mapping[str, str], tags: Mapping[str, str], description: str
    ) -> None:
        """Carry the run's params, the user's tags and where its code came from."""
        carried = {
            key: value[:_LONGEST_TAG]
            for key, value in tags.items()
            if key.startswith(_OF_SOURCE) or not key.startswith(_NOT_USERS)
        }
        self.params, self.tags, self.description = params, carried | dict(self.tags), description

    def create(self) -> None:
        """Create the logged model, still without its files."""
        run = self.run

        def create() -> str:
            name, tags = logged_model_name(self.name), dict(self.tags)
            model = run.client.create_logged_model(
                run.experiment_id, name, run.run_id, tags, dict(self.params)
            )
            self.location = model.artifact_location
            return model.model_id

        self.model_id = run.create_once(f"model {self.token}", self._find_models, create)
        if not self.location:
            self.location = run.client.get_logged_model(self.model_id).artifact_location

    def finalize(self) -> None:
        """Say that its files are all there."""
        self.run.client.finalize_logged_model(self.model_id, "READY")

    def link_to_run(self, step: int) -> None:
        """Make it an output of the run, which is how the run's page finds it."""
        run = self.run

        def find() -> list[str]:
            outputs = run.client.get_run(run.run_id).outputs
            linked = outputs.model_outputs if outputs else []
            return [output.model_id for output in linked if output.model_id == self.model_id]

        def create() -> str:
            run.client.log_outputs(run.run_id, [LoggedModelOutput(self.model_id, step)])
            return self.model_id

        run.create_once(f"output {self.token}", find, create)

    def register(self) -> None:
        """Make it a version. If the registry refuses that for good, it stays a logged model."""
        run = self.run
        try:
            what = f"version {self.token}"
            self.version = int(run.create_once(what, self._find_versions, self._create_version))
        except MlflowException as error:
            if not failures.is_refusal(error):
                raise
            run.require_writable()
            self.refusal = (
                f"The registry refused {self.name!r} ({failures.brief(error, run.context.uri)}). "
                f"The model is logged as models:/{self.model_id}."
            )
            run.context.notify(self.refusal)

    def link_version(self) -> None:
        """Link the logged model to its version, which a direct store does not do by itself."""
        if self.version is not None:
            link = json.dumps([{"name": self.name, "version": str(self.version)}])
            self.run.client.set_logged_model_tags(self.model_id, {"mlflow.modelVersions": link})

    def remove_duplicates(self) -> None:
        """Delete what requests that had been given up went on to create."""
        run, token = self.run, self.token
        for model_id in run.duplicates(f"model {token}", self._find_models, self.model_id):
            run.client.delete_logged_model(model_id)
        for version in run.duplicates(f"version {token}", self._find_versions, str(self.version)):
            run.client.delete_model_version(self.name, version)

    def _create_version(self) -> str:
        client = self.run.client
        holders: dict[str, int] = {}
        try:
            client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            aliases = client.get_registered_model(self.name).aliases
            holders = {alias: int(version) for alias, version in aliases.items()}
        tags = {**self.tags, names.MODEL_ID: self.model_id}
        # MLflow keeps no time for a move by hand. This tells `promote` which came first.
        if len(holders_now := json.dumps(holders)) <= _LONGEST_TAG:
            tags[ALIASES_THEN] = holders_now
        # A `models:/` source would be resolved through MLflow's global URI.
        version = client.create_model_version(
            self.name,
            self.location,
            self.run.run_id,
            tags,
            description=self.description,
            model_id=self.model_id,
        )
        return str(version.version)

    def _find_models(self) -> list[str]:
        query = f"tags.`{names.TOKEN}` = '{self.token}'"
        models = self.run.client.search_logged_models([self.run.experiment_id], query)
        return [each.model_id for each in sorted(models, key=lambda each: each.status != "READY")]

    def _find_versions(self) -> list[str]:
        versions = self.run.client.search_model_versions(f"run_id = '{self.run.run_id}'")
        ours = (each.version for each in versions if each.tags.get(names.TOKEN) == self.token)
        return sorted(map(str, ours), key=int)
