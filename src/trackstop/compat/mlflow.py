"""MLflow's private names and internal modules.

The training process imports this module and must not load MLflow, so every name is looked up
when it is needed.
"""

import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trackstop.compat.fallback import warn_missing

if TYPE_CHECKING:
    from sqlalchemy import Engine

_FLUENT = "mlflow.tracking.fluent"
_DB_UTILS = "mlflow.store.db.utils"
_SQL_STORE = "mlflow.store.tracking.sqlalchemy_store"
_EXAMPLE_FILE, _SERVING_FILE = "input_example.json", "serving_input_example.json"


class ModelMetadata(Protocol):
    """What is used here of an `mlflow.models.Model`."""

    saved_input_example_info: Any


@dataclass(frozen=True)
class SqlStore:
    """The parts of MLflow's SQL back end that its client does not offer.

    Attributes:
        create_engine: Connects to a URI with MLflow's settings, such as MySQL's certificates.
        has_all_tables: Whether a database has every table of the installed release.
        verify_schema: Raises unless a database has the schema of the installed release.
        create_tables: Creates the schema in a database.
        open: Opens a URI with an artifact root, and returns a store that has an `engine`.
    """

    create_engine: Callable[[str], "Engine"]
    has_all_tables: Callable[["Engine"], bool]
    verify_schema: Callable[["Engine"], None]
    create_tables: Callable[["Engine"], None]
    open: Callable[[str, str], Any]


@dataclass(frozen=True)
class FluentCalls:
    """Where functions such as `mlflow.log_metric` get their run and their client.

    Attributes:
        active_run: `mlflow.active_run`.
        run_to_log_to: The active run, or else a new one. A stand-in gets its caller's name.
        client: `MlflowClient`.
        end_run: `mlflow.end_run`.
    """

    active_run: Callable[[], Any]
    run_to_log_to: Callable[..., Any]
    client: Callable[..., Any]
    end_run: Callable[..., None]


def fluent_calls() -> FluentCalls | None:
    """MLflow's own; None if this release has them elsewhere."""
    found = _find_all(
        "MLflow's own calls in the block open a run of their own",
        f"{_FLUENT}.active_run",
        f"{_FLUENT}._get_or_start_run",
        f"{_FLUENT}.MlflowClient",
        f"{_FLUENT}.end_run",
    )
    return FluentCalls(*found) if found else None


@contextmanager
def replaced_fluent_calls(
    stand_ins: FluentCalls, before_logging_a_model: Callable[[], None]
) -> Iterator[None]:
    """Have MLflow's functions use stand-ins, under whatever name a script has imported them."""
    mlflow, fluent = sys.modules["mlflow"], sys.modules[_FLUENT]
    model_class = importlib.import_module("mlflow.models").Model
    log_model = vars(model_class)["log"].__func__

    def run_to_log_to() -> Any:
        # Only the caller's name tells a function that logs from one that needs the run's true id.
        return stand_ins.run_to_log_to(sys._getframe(1).f_code.co_name)

    @wraps(log_model)
    def log_model_once_ready(*args: object, **kwargs: object) -> Any:
        before_logging_a_model()  # It makes its client before it asks for the active run.
        return log_model(*args, **kwargs)

    with ExitStack() as undo:
        for owner, name, replacement in (
            (mlflow, "active_run", stand_ins.active_run),
            (fluent, "active_run", stand_ins.active_run),
            (mlflow, "end_run", stand_ins.end_run),
            (fluent, "_get_or_start_run", run_to_log_to),
            (fluent, "MlflowClient", stand_ins.client),
            (model_class, "log", classmethod(log_model_once_ready)),
        ):
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, replacement)
        yield


def active_experiment_id() -> str | None:
    """The experiment that the script chose with `mlflow.set_experiment`, without a request."""
    if "mlflow" not in sys.modules:
        return None
    fluent = sys.modules.get(_FLUENT)
    # `set_experiment` also sets this variable, though a script may have inherited it instead.
    return getattr(fluent, "_active_experiment_id", os.environ.get("MLFLOW_EXPERIMENT_ID") or None)


def save_input_example(model: ModelMetadata, example: Any, folder: str | os.PathLike[str]) -> None:
    """Write `example` into a model's folder as `save_model` does, and name it in `model`.

    It is an array, a dict of arrays, a DataFrame or plain data.
    """
    values = example.values() if isinstance(example, Mapping) else [example]
    if hasattr(example, "columns"):
        request = json.dumps({"dataframe_split": example.to_dict("split", index=False)})
        kind = {"type": "dataframe", "pandas_orient": "split"}
    elif all(hasattr(each, "__array__") for each in values):
        models = importlib.import_module("mlflow.models")
        request, kind = models.convert_input_example_to_serving_input(example), {"type": "ndarray"}
    else:
        request, kind = json.dumps({"inputs": example}), {"type": "json_object"}
    [inputs] = json.loads(request).values()
    Path(folder, _SERVING_FILE).write_text(request, encoding="utf-8")
    Path(folder, _EXAMPLE_FILE).write_text(json.dumps(inputs), encoding="utf-8")
    model.saved_input_example_info = {
        "artifact_path": _EXAMPLE_FILE,
        "serving_input_path": _SERVING_FILE,
        **kind,
    }


def pass_requests_unchanged(signature: object) -> None:
    """Mark a signature as MLflow does one from a type hint, whose input it leaves as it is."""
    if not hasattr(signature, "_is_signature_from_type_hint"):
        consequence = "a model that takes nested lists or a dict refuses its requests"
        warn_missing("MLflow", "ModelSignature._is_signature_from_type_hint", consequence)
        return
    signature._is_signature_from_type_hint = True


def artifact_uploader(location: str, uri: str) -> Callable[[str, str | None], None] | None:
    """A function that uploads a file to a path under the artifact URI `location`; None if unknown.

    The client's public uploads take a whole folder or a run, and keep to the store's URI and
    login with which they first reached that run.
    """
    repository = artifact_repository(
        location, uri, "an upload that fails starts again with its first file"
    )
    return repository.log_artifact if repository else None


def artifact_remover(location: str, uri: str) -> Callable[[str], None] | None:
    """A function that deletes a path under the artifact URI `location`; None if unknown."""
    repository = artifact_repository(
        location, uri, "older checkpoints stay among a run's artifacts"
    )
    return repository.delete_artifacts if repository else None


def artifact_repository(location: str, uri: str, consequence: str) -> Any:
    """MLflow's repository of the artifact URI `location`; None if unknown."""
    found = _find_all(
        consequence,
        "mlflow.store.artifact.artifact_repository_registry.get_artifact_repository",
        "mlflow.utils.uri.add_databricks_profile_info_to_artifact_uri",
    )
    if not found:
        return None
    repository_at, with_profile = found
    location = with_profile(artifact_address(location, uri), uri)
    if "tracking_uri" in inspect.signature(repository_at).parameters:
        return repository_at(location, tracking_uri=uri)
    return repository_at(location)


def artifact_address(location: str, uri: str) -> str:
    """An artifact URI of the store `uri`, as MLflow's functions must be given it.

    Early releases of MLflow 3 look for `mlflow-artifacts:` at their global URI, whatever is passed.
    """
    if not location.startswith("mlflow-artifacts:"):
        return location
    found = _find_all(
        "a server's artifacts may be looked for at MLflow's global URI",
        "mlflow.store.artifact.mlflow_artifacts_repo.MlflowArtifactsRepository",
    )
    if not found or "tracking_uri" in inspect.signature(found[0]).parameters:
        return location
    return str(found[0].resolve_uri(location, uri))


def databricks_login() -> dict[str, str]:
    """The variables that give a child process the login of the notebook or job that this is."""
    consequence = "a notebook must set DATABRICKS_HOST and DATABRICKS_TOKEN itself"
    found = _find_all(consequence, "mlflow.utils.databricks_utils.get_databricks_env_vars")
    try:
        variables: dict[str, str] = found[0]("databricks") if found else {}
    except Exception:  # Delivery then says that the login is missing.
        return {}
    return {name: value for name, value in variables.items() if "DATABRICKS" in name}


def sql_store() -> SqlStore | None:
    """MLflow's SQL back end; None if this release keeps any part of it elsewhere."""
    consequence = (
        "a database is opened unchecked: MLflow may upgrade an older one in place, and runs that "
        "start together may race to create a new one"
    )
    found = _find_all(
        consequence,
        f"{_DB_UTILS}.create_sqlalchemy_engine",
        f"{_DB_UTILS}._all_tables_exist",
        f"{_DB_UTILS}._verify_schema",
        f"{_DB_UTILS}._initialize_tables",
        f"{_SQL_STORE}.SqlAlchemyStore",  # Importing this module also declares the tables.
    )
    return SqlStore(*found) if found else None


def server_version(uri: str) -> str | None:
    """The release of the server at `uri`, asked with MLflow's credentials; None if unknown."""
    found = _find_all(
        "the UI opens with MLflow's own columns",
        "mlflow.utils.credentials.get_default_host_creds",
        "mlflow.utils.rest_utils.http_request",
    )
    if not found:
        return None
    credentials_for, request = found
    return str(request(credentials_for(uri), "/version", "GET").text)


def server_app(uri: str) -> Callable[..., Any] | None:
    """The web application of `mlflow ui` for the store `uri`; None if it cannot be set up.

    `mlflow ui` hands these settings to its workers in the environment, which this changes. Being
    that worker means that no process can be left behind.
    """
    settings = {
        "_MLFLOW_SERVER_FILE_STORE": uri,
        "_MLFLOW_SERVER_REGISTRY_STORE": os.environ.get("MLFLOW_REGISTRY_URI") or uri,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": os.environ.get(
            "MLFLOW_ARTIFACTS_DESTINATION", "./mlartifacts"
        ),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    # First, because importing anything from mlflow.server sets up the application.
    os.environ.update(settings)
    os.environ.update(_MLFLOW_SGI_NAME="uvicorn", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    consequence = "`trackstop ui` cannot serve the store itself"
    found = _find_all(consequence, "mlflow.server.fastapi_app.app", "mlflow.server.constants")
    if not found:
        return None
    app: Callable[..., Any] = found[0]
    known_variables = list(vars(found[1]).values())
    for variable in settings:
        if variable not in known_variables:  # It would serve some other store, and say nothing.
            warn_missing("MLflow", variable, consequence)
            return None
    return app


def _find_all(consequence: str, *names: str) -> list[Any] | None:
    """The objects with these dotted names; None, with a message, if any is gone."""
    found = []
    for name in names:
        module, _, attribute = name.rpartition(".")
        try:
            found.append(getattr(importlib.import_module(module), attribute))
        except (ImportError, AttributeError):
            warn_missing("MLflow", name, consequence)
            return None
    return found
