"""Logging a packaged model and registering it, each exactly once."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from mlflow.exceptions import MlflowException

from trackstop.registry.versions import ALIASES_THEN
from trackstop.shipper.worker.logged_model import LoggedModel
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.store import failures, names
from trackstop.store.registries import versions_of
from trackstop.store.unity import UnityCatalogClient

_LONGEST_TAG = 1000  # What every registry takes.
_NOT_USERS = ("mlflow.", names.PREFIX)
_OF_SOURCE = ("mlflow.user", "mlflow.source.")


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
        model: Its files.
        version: The registered version, once there is one.
        refusal: Why the registry would not take it.
    """

    run: RemoteRun
    name: str
    token: str
    tags: Mapping[str, str]
    params: Mapping[str, str] = field(default_factory=dict)
    description: str | None = None
    model: LoggedModel = field(init=False)
    version: int | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        self.model = LoggedModel(self.run, self.token)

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
        self.model.create(self.name, self.tags, self.params)

    def register(self) -> None:
        """Make it a version. If the registry refuses that for good, it stays a logged model."""
        run = self.run
        ready = partial(self._find_versions, only_whole=True)
        try:
            self.version = int(
                run.create_once(f"version {self.token}", ready, self._create_version)
            )
        except MlflowException as error:
            if not (failures.is_refusal(error) or failures.is_denied(error)):
                raise
            run.require_writable()
            why = failures.brief(error, run.context.uri)
            if failures.is_denied(error):
                why += ": your login may log runs, but not add versions to this model"
            self.refusal = (
                f"The registry refused {self.name!r} ({why}). "
                f"The model is logged as {self.model.uri}."
            )
            run.context.notify(self.refusal)

    def link_version(self) -> None:
        """Link the logged model to its version."""
        if self.version is not None:
            self.model.link_to_version(self.name, self.version)

    def remove_duplicates(self) -> None:
        """Delete what requests that had been given up went on to create."""
        self.model.remove_duplicates()
        if self.version is not None:
            what, kept = f"version {self.token}", str(self.version)
            for version in self.run.duplicates(what, self._find_versions, kept):
                self.run.client.delete_model_version(self.name, version)

    def _create_version(self) -> str:
        client, model = self.run.client, self.model
        holders: dict[str, int] = {}
        try:
            client.create_registered_model(self.name)
        except MlflowException as error:
            # Whoever may not create models may still add to one that is there.
            if error.error_code != "RESOURCE_ALREADY_EXISTS" and not failures.is_denied(error):
                raise
            try:
                aliases = client.get_registered_model(self.name).aliases
            except MlflowException as later:
                raise (error if failures.is_gone(later) else later) from None
            holders = {alias: int(version) for alias, version in aliases.items()}
        tags = {**self.tags, names.MODEL_ID: model.model_id} if model.model_id else dict(self.tags)
        # MLflow keeps no time for a move by hand. This tells `promote` which came first.
        if len(holders_now := json.dumps(holders)) <= _LONGEST_TAG:
            tags[ALIASES_THEN] = holders_now
        # A `models:/` source would be resolved through MLflow's global URI. Some registries have
        # the client copy the files within this call.
        with self.run.context.heartbeat.transferring(0):
            version = client.create_model_version(
                self.name,
                model.location,
                self.run.run_id,
                tags,
                description=self.description,
                model_id=model.model_id,
            )
        return str(version.version)

    def _find_versions(self, *, only_whole: bool = False) -> list[str]:
        """Where the client copies the files, a version that was cut short is never completed."""
        client = self.run.untimed_client
        found = versions_of(client, self.name, self.run.run_id)
        if only_whole and isinstance(client, UnityCatalogClient):
            found = [each for each in found if each.status == "READY"]
        return sorted(
            (str(v.version) for v in found if v.tags.get(names.TOKEN) == self.token), key=int
        )
