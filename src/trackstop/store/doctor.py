"""Trying out what a run needs from a store, without leaving anything in it.

MLflow only marks a deleted run or experiment, and keeps it. So none is made: writing is tried with
a tag of the experiment, which takes the same right as a run, and can really be deleted.
"""

import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal

from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from trackstop.compat.mlflow import artifact_repository, server_version
from trackstop.errors import TrackstopError
from trackstop.store import failures
from trackstop.store.connection import connect, default_setting
from trackstop.store.unity import UnityCatalogClient
from trackstop.store.uris import (
    is_databricks,
    local_path,
    redact,
    resolve_uri,
    sqlite_file,
    sqlite_uri,
)

STEPS = ("reach", "write", "upload", "register")

_SETTINGS = {  # Quick and quiet.
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "8",
    "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT": "8",
    "AWS_MAX_ATTEMPTS": "1",
    "PGCONNECT_TIMEOUT": "8",
}
_FORBIDDEN = ("PERMISSION_DENIED", 403)
_RIGHTS = {
    "reach": "READ on the experiment, or name one of your own with --experiment",
    "write": "EDIT on the experiment, or name one of your own with --experiment",
    "upload": "EDIT on the experiment and access to its artifact store",
    "register": "the right to create registered models",
}
_OTHERWISE = {
    "reach": "Check the address and port, and that the store is running and can be reached from "
    "here.",
    "write": "Check that the store's database can be written to and has room.",
    "upload": "Check that the experiment's artifact location can be written to from here, or have "
    "the server take uploads with `mlflow server --serve-artifacts`.",
    "register": "Use a store with a database, which has a registry, and check MLFLOW_REGISTRY_URI.",
}


@dataclass(frozen=True)
class Finding:
    """How one step went. If it failed, `message` has the cause and the fix."""

    step: str
    status: Literal["ok", "failed", "skipped"]
    message: str


@dataclass
class Examination:
    """What `examine` returns. `server` is None for a database, or a server that does not tell."""

    store: str
    versions: dict[str, str | None]
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no step failed."""
        return all(finding.status != "failed" for finding in self.findings)


class _CannotUndoError(Exception):
    """A step is left out, since what it would write could not be deleted."""


def examine(tracking_uri: str | None = None, experiment: str | None = None) -> Examination:
    """Try to reach the store, write to it, upload to it and register in it."""
    uri = resolve_uri(tracking_uri)
    versions = {name: _installed(name) for name in ("trackstop", "torch")}
    versions |= {"mlflow": _installed("mlflow") or _installed("mlflow-skinny"), "server": None}
    result = Examination(redact(uri), versions)
    with ExitStack() as undo:
        for variable, value in _SETTINGS.items():
            undo.enter_context(default_setting(variable, value))
        trial = _Trial(uri, experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"), undo)
        reached = _attempt("reach", trial.reach, uri)
        result.findings.append(reached)
        for step in STEPS[1:]:
            if reached.status == "ok":
                result.findings.append(_attempt(step, getattr(trial, step), uri))
            else:
                result.findings.append(Finding(step, "skipped", "The store was not reached."))
        if uri.startswith("http") and reached.status == "ok":
            versions["server"] = _server_release(uri)
    return result


class _Trial:
    """The steps. Each returns a sentence, or raises."""

    _client: MlflowClient
    _experiment: Experiment

    def __init__(self, uri: str, experiment: str | None, undo: ExitStack) -> None:
        self._uri, self._wanted, self._undo = uri, experiment, undo
        self._name = f"trackstop-doctor-{uuid.uuid4().hex[:12]}"

    def reach(self) -> str:
        file, remark = sqlite_file(self._uri), ""
        is_new = file is not None and not (file.exists() and file.stat().st_size)
        # Opening a database makes `mlruns` in the working directory.
        place = _existing_parent(file) if file and is_new else None
        scratch = self._undo.enter_context(tempfile.TemporaryDirectory(dir=place))
        if file:
            self._undo.enter_context(chdir(scratch))
        if is_new:
            self._uri = sqlite_uri(Path(scratch, "mlflow.db"))
            remark = " The first run will make this store, so a temporary one beside it was tried."
        self._client = connect(self._uri, create=is_new)
        named = self._client.get_experiment_by_name(self._wanted) if self._wanted else None
        if self._wanted and named is None:
            remark += f" A run would create the experiment {self._wanted!r}, which is not there."
        default = "0" if is_new else os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if named is None and default == "0" and is_databricks(self._uri):
            raise TrackstopError(
                "Databricks has no default experiment: name one with --experiment."
            )
        self._experiment = named or self._client.get_experiment(default)
        if self._experiment.lifecycle_stage != "active":
            raise TrackstopError(
                f"The experiment {self._experiment.name!r} is deleted. Restore it with `mlflow "
                "experiments restore`, or name another with --experiment."
            )
        return f"Read the experiment {self._experiment.name!r}.{remark}"

    def write(self) -> str:
        client, number = self._client, self._experiment.experiment_id
        if not hasattr(client, "delete_experiment_tag"):
            raise _CannotUndoError("this MLflow cannot delete a tag")
        try:
            client.delete_experiment_tag(number, self._name)
        except MlflowException as error:
            if failures.is_final(error):
                raise _CannotUndoError("this server cannot delete a tag") from None
            if not failures.is_gone(error):
                raise
        client.set_experiment_tag(number, self._name, "")
        client.delete_experiment_tag(number, self._name)
        return "Set a tag of the experiment, and deleted it."

    def upload(self) -> str:
        location = self._experiment.artifact_location
        with tempfile.TemporaryDirectory() as folder, _keeping_folders(local_path(location)):
            repository = artifact_repository(location, self._uri, "uploads cannot be tried")
            if repository is None:
                raise _CannotUndoError("this MLflow cannot delete a file")
            try:
                repository.delete_artifacts(self._name)
            except Exception as error:  # Each kind of artifact store raises its own.
                if failures.code(error) in _FORBIDDEN or isinstance(error, NotImplementedError):
                    raise _CannotUndoError("you may not delete files of this experiment") from None
            file = Path(folder, self._name)
            file.write_text(self._name)
            repository.log_artifact(str(file))
            try:
                file.unlink()
                repository.download_artifacts(self._name, folder)
            finally:
                ending = self._delete(repository.delete_artifacts)
        return f"Put a file into {redact(location)}, read it back, {ending}"

    def register(self) -> str:
        if isinstance(self._client, UnityCatalogClient):
            self._client.search_registered_models(max_results=1)
            return "Reached Unity Catalog. The right to create a model depends on its schema."
        self._client.create_registered_model(self._name)
        return f"Registered a model, {self._delete(self._client.delete_registered_model)}"

    def _delete(self, delete: Callable[[str], object]) -> str:
        """The end of a sentence. A run needs no right to delete, so a refusal is no failure."""
        try:
            delete(self._name)
        except Exception as error:
            why = failures.brief(error, self._uri)
            return f"but could not delete it ({why}). Have {self._name!r} removed."
        return "and deleted it."


def _attempt(step: str, action: Callable[[], str], uri: str) -> Finding:
    try:
        return Finding(step, "ok", action())
    except _CannotUndoError as why:
        return Finding(step, "skipped", f"Not tried, since {why}, and it would stay behind.")
    except Exception as error:  # Whatever MLflow, a driver or a storage client raises is a finding.
        return Finding(step, "failed", _explain(step, error, uri))


def _explain(step: str, error: Exception, uri: str) -> str:
    if failures.code(error) in _FORBIDDEN and "Invalid Host header" in str(error):
        return "The server refuses this host name. Add it to the server's --allowed-hosts."
    if failures.code(error) in _FORBIDDEN:
        return f"The store denies permission. Ask its administrator for {_RIGHTS[step]}."
    has_fix, sentence = failures.diagnose(error, uri)
    if has_fix and not (failures.is_gone(error) or failures.is_refusal(error)):
        return sentence
    return f"It failed: {failures.brief(error, uri)}. {_OTHERWISE[step]}"


@contextmanager
def _keeping_folders(location: Path | None) -> Iterator[None]:
    """Remove the local folders that an upload makes, unless something else has landed in them."""
    missing = (
        [each for each in (location, *location.parents) if not each.exists()] if location else []
    )
    try:
        yield
    finally:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()


def _existing_parent(file: Path) -> Path:
    return next(folder for folder in file.parents if folder.exists())


def _server_release(uri: str) -> str | None:
    """A gateway may answer with a page of its own, or not at all."""
    try:
        answer = (server_version(uri) or "").strip()
    except MlflowException:
        return None
    return answer if re.fullmatch(r"\d[\w.+-]{0,40}", answer) else None


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
