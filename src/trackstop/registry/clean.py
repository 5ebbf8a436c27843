"""Deleting a model's old versions, with the logged models that hold their files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trackstop.errors import require_int
from trackstop.registry.aliases import Alias, read_model
from trackstop.registry.claims import claim
from trackstop.registry.versions import Version, Versions
from trackstop.store import failures, names
from trackstop.store.connection import connect, every
from trackstop.store.queries import matching, plain_errors
from trackstop.store.unity import UnityCatalogClient


@dataclass(frozen=True)
class OldVersion:
    """A version that is not among the newest.

    Attributes:
        version: Its number.
        kept_because: Why it stays; None if it is deleted, or would be.
        model_id: The logged model that goes with it; None if it has none to itself.
    """

    version: int
    kept_because: str | None
    model_id: str | None = None


def clean(
    name: str, *, keep: int, delete: bool, tracking_uri: str | None = None
) -> Iterator[OldVersion]:
    """Go through all but the `keep` newest versions, oldest first, and yield each once it is done.

    Nothing is changed unless `delete` is set. A call that was cut short can be repeated.
    """
    names.require_model_name("name", name)
    require_int("keep", keep, 0)
    with plain_errors():
        client = connect(tracking_uri)
        needed = _needed(client, name)
        gone: set[int] = set()
        for version in reversed(Versions(client, name).all[keep:]):
            if version.stage in ("Staging", "Production"):
                needed[version.number] = f"it is in the stage {version.stage}"
            if version.number in needed:
                yield OldVersion(version.number, needed[version.number])
                continue
            gone.add(version.number)
            is_used = _is_shared(client, name, version, gone) or _holds_weights(client, version)
            model_id = None if is_used else version.model_id
            why = _delete(client, name, version, model_id) if delete else None
            if why:
                gone.remove(version.number)
            yield OldVersion(version.number, why, None if why else model_id)


def _needed(client: MlflowClient, name: str) -> dict[int, str]:
    """The holders and the rollback targets of every alias, each with the reason to keep it."""
    aliases = Alias.all_of(read_model(client, name))
    targets = {
        v: f"@{each.name} can be rolled back to it" for each in aliases for v in each.earlier
    }
    return targets | {each.holder: f"it holds @{each.name}" for each in aliases if each.holder}


def _is_shared(client: MlflowClient, name: str, version: Version, gone: set[int]) -> bool:
    """Whether a version that stays, such as a copy under another name, has the same files."""
    if isinstance(client, UnityCatalogClient):  # Each of its versions has a copy of its own.
        return False
    queries = [matching("source_path", version.source)]
    queries.append(matching("source_path", f"models:/{name}/{version.number}"))
    if version.run_id:
        queries.append(matching("run_id", version.run_id))
    for query in queries:
        for stored in every(client.search_model_versions, filter_string=query):
            other = Version.of(stored)
            stays = stored.name != name or other.number not in gone
            is_copy = other.source == f"models:/{name}/{version.number}"
            if stays and (is_copy or other.model_id == version.model_id):
                return True
    return False


def _holds_weights(client: MlflowClient, version: Version) -> bool:
    """Whether its logged model has the only copy of the best weights of a run that remains."""
    if version.run_id and version.model_id:
        with _unless_gone():
            run = client.get_run(version.run_id)
            is_there = run.info.lifecycle_stage == "active"
            return is_there and version.model_id in run.data.tags.get(names.WEIGHTS, "")
    return False


def _delete(client: MlflowClient, name: str, version: Version, model_id: str | None) -> str | None:
    """Delete a version, unless a promoter has come to need it; then return why."""
    with claim(client, name):
        if why := _needed(client, name).get(version.number):
            return why
        # The version goes last, as it is what leads a repeated call to the rest.
        if model_id:
            with _unless_gone():
                client.delete_logged_model(model_id)
        if version.score and version.run_id:
            with _unless_gone():
                _unlink_run(client, name, version)
        with _unless_gone():
            client.delete_model_version(name, str(version.number))
    return None


def _unlink_run(client: MlflowClient, name: str, version: Version) -> None:
    """Keep `compare` from showing a version that no longer exists."""
    tags = client.get_run(version.run_id).data.tags
    if (tags.get(names.MODEL_NAME), tags.get(names.MODEL_VERSION)) == (name, str(version.number)):
        client.delete_tag(version.run_id, names.MODEL_VERSION)


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if not failures.is_gone(error):
            raise
