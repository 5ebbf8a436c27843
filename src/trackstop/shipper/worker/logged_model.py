"""Where a packaged model's files lie in MLflow: as a logged model, or else among its run's."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException

from trackstop.journal.records import FileReady
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.uploads import Upload
from trackstop.store import failures, names


def logged_model_name(name: str) -> str:
    """The registered name, without the characters that MLflow forbids in a logged model's.

    >>> logged_model_name("shop.demand 2%")
    'shop_demand 2_'
    """
    return re.sub(r"""[/:.%"']""", "_", name)


@dataclass
class LoggedModel:
    """The model of one ending. Each method can be repeated until it succeeds.

    A server before MLflow 3 has no logged models. There the files are artifacts of the run, and
    `model_id` stays None.

    Attributes:
        run: The model's run.
        token: That of the end record, by which it is found again.
        model_id: The logged model, once it has been created.
        location: The artifact URI of its files.
    """

    run: RemoteRun
    token: str
    model_id: str | None = None
    location: str = ""

    @property
    def uri(self) -> str:
        """What loads it."""
        return (
            f"models:/{self.model_id}"
            if self.model_id
            else f"runs:/{self.run.run_id}/{self._place}"
        )

    def create(self, name: str, tags: Mapping[str, str], params: Mapping[str, str]) -> None:
        """Create it, still without its files."""
        run = self.run

        def create() -> str:
            model = run.client.create_logged_model(
                run.experiment_id, logged_model_name(name), run.run_id, dict(tags), dict(params)
            )
            self.location = model.artifact_location
            return model.model_id

        try:
            self.model_id = run.create_once(f"model {self.token}", self._find, create)
        except MlflowException as error:
            if not failures.is_final(error):
                raise
            run.require_writable()
            self.location = f"{run.artifact_uri}/{self._place}"
        if self.model_id and not self.location:
            self.location = run.client.get_logged_model(self.model_id).artifact_location

    def upload_of(self, source: Path, announced: FileReady | None = None) -> Upload:
        """The upload of a folder's files into it."""
        if self.model_id is None:
            return self.run.upload_of(source, self._place, announced)
        whole = partial(self.run.client.log_model_artifacts, self.model_id, str(source))
        return Upload(source, self.location, "", whole, announced)

    def finalize(self) -> None:
        """Say that its files are all there."""
        if self.model_id:
            self.run.client.finalize_logged_model(self.model_id, "READY")

    def link_to_run(self, step: int) -> None:
        """Make it an output of the run, which is how the run's page finds it."""
        run, model_id = self.run, self.model_id
        assert model_id

        def find() -> list[str]:
            outputs = run.client.get_run(run.run_id).outputs
            linked = outputs.model_outputs if outputs else []
            return [output.model_id for output in linked if output.model_id == model_id]

        def create() -> str:
            run.client.log_outputs(run.run_id, [LoggedModelOutput(model_id, step)])
            return model_id

        run.create_once(f"output {self.token}", find, create)

    def link_to_version(self, name: str, version: int) -> None:
        """A direct store does not do that by itself."""
        if self.model_id:
            link = json.dumps([{"name": name, "version": str(version)}])
            self.run.client.set_logged_model_tags(self.model_id, {"mlflow.modelVersions": link})

    def remove_duplicates(self) -> None:
        """Delete what requests that had been given up went on to create."""
        if self.model_id:
            for model_id in self.run.duplicates(f"model {self.token}", self._find, self.model_id):
                self.run.client.delete_logged_model(model_id)

    @property
    def _place(self) -> str:
        """A run that goes on gets further versions, each with files of its own."""
        return f"model-{self.token[:8]}"

    def _find(self) -> list[str]:
        query = f"tags.`{names.TOKEN}` = '{self.token}'"
        models = self.run.client.search_logged_models([self.run.experiment_id], query)
        return [each.model_id for each in sorted(models, key=lambda each: each.status != "READY")]
