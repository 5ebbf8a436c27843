"""What differs between registries."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from trackstop.store.connection import every
from trackstop.store.queries import matching
from trackstop.store.unity import UnityCatalogClient


def versions_of(client: MlflowClient, name: str, run_id: str | None = None) -> list[ModelVersion]:
    """The versions of a model with their tags; with `run_id`, only those of that run."""
    by_run = run_id is not None and not isinstance(client, UnityCatalogClient)
    query = matching("run_id", run_id) if run_id and by_run else matching("name", name)
    try:
        found = list(every(client.search_model_versions, filter_string=query))
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return []
    found = [each for each in found if run_id in (None, each.run_id)]
    if isinstance(client, UnityCatalogClient):
        return client.with_tags(found)
    return [each for each in found if each.name == name]


@contextmanager
def files_of(client: MlflowClient, name: str, number: int) -> Iterator[str]:
    """Yield the artifact URI at which the files of a version can be read within the block."""
    if isinstance(client, UnityCatalogClient):  # Its storage opens only with keys that it lends.
        with client.as_default():
            yield f"models:/{name}/{number}"
        return
    location = client.get_model_version_download_uri(name, str(number))
    if location.startswith("models:/m-"):
        location = client.get_logged_model(location.removeprefix("models:/")).artifact_location
    yield location
