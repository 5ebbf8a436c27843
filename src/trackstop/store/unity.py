"""Unity Catalog behind the calls of any other registry.

It forbids some characters in tags and limits their number, has its own codes for errors, and
searches only by name, with results that lack their tags.
"""

import re
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import mlflow
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from trackstop.errors import TrackstopError
from trackstop.store import names
from trackstop.store.client import Client
from trackstop.store.uris import is_databricks, local_path

Tagged = TypeVar("Tagged", RegisteredModel, ModelVersion)

MOST_TAGS = 50
LONGEST_TAG = 1000

_LONGEST_KEY = 255
_REQUESTS_AT_ONCE = 8
_USUAL_CODES = {"ALREADY_EXISTS": "RESOURCE_ALREADY_EXISTS", "NOT_FOUND": "RESOURCE_DOES_NOT_EXIST"}
_default_store = threading.RLock()


def stored_key(key: str) -> str:
    """A tag's key as Unity Catalog takes it. One of trackstop's own can be read back.

    >>> stored_key("trackstop.pending.eu-west"), stored_key("team/owner")
    ('trackstop__pending__eu_dash_west', 'team_owner')
    """
    if not key.startswith(names.PREFIX):
        return re.sub(r"[.,\-=/:]", "_", key).strip()[:_LONGEST_KEY]
    stored = key.replace(".", "__").replace("-", "_dash_")
    if _own_key(stored) != key:
        raise TrackstopError(
            f"Unity Catalog cannot store the tag {key!r}. Choose an alias without '__' or "
            "'_dash_', and with no '_' at either end."
        )
    return stored


def _own_key(stored: str) -> str:
    if not stored.startswith("trackstop__"):
        return stored
    return stored.replace("_dash_", "-").replace("__", ".")


@contextmanager
def _usual_errors() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        error.error_code = _USUAL_CODES.get(error.error_code, error.error_code)
        raise


class UnityCatalogClient(Client):
    """A client whose registry is Unity Catalog. The calls that trackstop makes are adapted."""

    def create_registered_model(self, name: str, *args: Any, **kwargs: Any) -> RegisteredModel:
        with _usual_errors():
            return super().create_registered_model(name, *args, **kwargs)

    def get_registered_model(self, name: str) -> RegisteredModel:
        with _usual_errors():
            stored = super().get_registered_model(name)
        return _with_tags(stored)

    def set_registered_model_tag(self, name: str, key: str, value: Any) -> None:
        super().set_registered_model_tag(name, stored_key(key), value)

    def delete_registered_model_tag(self, name: str, key: str) -> None:
        super().delete_registered_model_tag(name, stored_key(key))

    def create_model_version(  # type: ignore[override]
        self, name: str, source: str, run_id: str, tags: Mapping[str, str], **kwargs: Any
    ) -> ModelVersion:
        own_first = sorted(tags, key=lambda key: not key.startswith(names.PREFIX))
        # Half of the room is left for the tags of those who review the version.
        fitting = {stored_key(key): tags[key][:LONGEST_TAG] for key in own_first[: MOST_TAGS // 2]}
        # MLflow takes the folder of a file URI for a download of its own, and deletes it.
        source = str(local_path(source) or source)
        if not is_databricks(self.tracking_uri):  # It would look the source up again by this id.
            kwargs["model_id"] = None
        with self.as_default():
            return super().create_model_version(name, source, run_id, fitting, **kwargs)

    def get_model_version(self, name: str, version: str) -> ModelVersion:
        with _usual_errors():
            return _with_tags(super().get_model_version(name, version))

    def get_model_version_by_alias(self, name: str, alias: str) -> ModelVersion:
        with _usual_errors():
            return _with_tags(super().get_model_version_by_alias(name, alias))

    def search_model_versions(self, *args: Any, **kwargs: Any) -> Any:
        with _usual_errors():
            return super().search_model_versions(*args, **kwargs)

    def with_tags(self, found: list[ModelVersion]) -> list[ModelVersion]:
        """The results of a search, each fetched whole."""
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(
                pool.map(lambda each: self.get_model_version(each.name, each.version), found)
            )

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Make this MLflow's global store, through which parts of its own client go."""
        with _default_store:
            before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
            mlflow.set_tracking_uri(self.tracking_uri)
            try:
                yield
            finally:
                mlflow.set_tracking_uri(before)  # type: ignore[arg-type]


def _with_tags(entity: Tagged) -> Tagged:
    """A copy of a registered model or a version, with trackstop's tags under their own keys."""
    message = entity.to_proto()
    for tag in message.tags:
        tag.key = _own_key(tag.key)
    copy: Tagged = type(entity).from_proto(message)
    return copy
