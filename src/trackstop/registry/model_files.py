"""A version's files, from the client's own store: MLflow's global URIs are not used or changed."""

import importlib
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import mlflow.artifacts
import yaml

from trackstop.compat.mlflow import artifact_address
from trackstop.errors import TrackstopError
from trackstop.registry.versions import Versions
from trackstop.store.connection import default_setting
from trackstop.store.failures import brief
from trackstop.store.registries import files_of

if TYPE_CHECKING:
    from mlflow.pyfunc import PyFuncModel

# A bar for each small file would bury the verdict in a CI log. MLflow has no other switch.
_PROGRESS_BAR = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"
_IMPORTING = threading.RLock()


def read_signature(versions: Versions, number: int) -> dict[str, Any] | None:
    """The signature in a version's MLmodel; None if it has no such file, or no signature."""
    store = versions.client.tracking_uri
    with _fetching(versions, number) as location, _scratch() as folder:
        listed = mlflow.artifacts.list_artifacts(location, tracking_uri=store)
        if not any(Path(file.path).name == "MLmodel" for file in listed):
            return None
        file = mlflow.artifacts.download_artifacts(
            f"{location.rstrip('/')}/MLmodel", dst_path=folder, tracking_uri=store
        )
        signature: dict[str, Any] | None = yaml.safe_load(Path(file).read_bytes()).get("signature")
        return signature


@contextmanager
def loaded(versions: Versions, number: int) -> Iterator["PyFuncModel"]:
    """A version as a pyfunc model. Its code is forgotten afterwards, as the next has its own."""
    from mlflow import pyfunc  # Slow to import.

    with _scratch() as folder:
        try:
            with _fetching(versions, number) as location:
                store = versions.client.tracking_uri
                path = mlflow.artifacts.download_artifacts(
                    location, dst_path=folder, tracking_uri=store
                )
                own_code = _OwnCode(Path(path) / "code")
                with own_code.in_place():
                    model = pyfunc.load_model(path)
            if own_code.clashing:  # A model may import as it runs.
                model.predict = own_code.in_place()(model.predict)
            yield model
        finally:
            _forget_code(folder)


@contextmanager
def _fetching(versions: Versions, number: int) -> Iterator[str]:
    """Yield the artifact URI of a version, and explain any failure to use it."""
    client = versions.client
    with files_of(client, versions.name, number) as location:
        try:
            with default_setting(_PROGRESS_BAR, "false"):
                yield artifact_address(location, client.tracking_uri)
        except Exception as error:  # Each artifact store and each flavor has exceptions of its own.
            why = brief(error, client.tracking_uri)
            raise TrackstopError(
                f"The files of version {number} cannot be loaded ({why}). Get access to them and "
                "install what they need, or name a version and force it."
            ) from error


class _OwnCode:
    """A version's copies of modules that this process has imported too.

    Python would use the imported ones, and an older version would be scored with today's code.
    """

    def __init__(self, folder: Path) -> None:
        own = {f.relative_to(folder).parts[0].removesuffix(".py") for f in folder.rglob("*.py")}
        self.clashing = own & sys.modules.keys()
        self._set_aside: dict[str, ModuleType] = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Make imports find the version's copies, and the process's own again afterwards."""
        with _IMPORTING:
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        found = [name for name in list(sys.modules) if name.partition(".")[0] in self.clashing]
        taken_out = {name: sys.modules.pop(name) for name in found}
        sys.modules.update(self._set_aside)
        self._set_aside = taken_out


def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="trackstop-", ignore_cleanup_errors=True)


def _forget_code(folder: str) -> None:
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(folder)]
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module import things.
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder):
            del sys.modules[name]
    importlib.invalidate_caches()
