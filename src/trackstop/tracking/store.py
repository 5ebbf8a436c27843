"""Opening an MLflow store without touching MLflow's global state."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList

from trackstop.errors import TrackstopError
from trackstop.uris import redact, resolve_uri, sqlite_file, sqlite_uri

T = TypeVar("T")


def connect(
    tracking_uri: str | os.PathLike[str] | None = None, *, create: bool = False
) -> MlflowClient:
    """Return a client for the given, configured or default store.

    Args:
        tracking_uri: The store; None for the one that MLflow would use.
        create: Whether a missing SQLite database is created rather than reported.
    """
    uri = resolve_uri(tracking_uri)
    file = sqlite_file(uri)
    if file is not None and not _is_built(file):
        if not create:
            raise TrackstopError(
                f"There is no MLflow store at {file}. Work in the folder where you trained, or "
                "name the store with tracking_uri, --tracking-uri or MLFLOW_TRACKING_URI."
            )
        _build(file)
    try:
        return MlflowClient(uri)
    except (MlflowException, ImportError) as error:
        if advice := _advice(uri, error):
            raise TrackstopError(advice) from None
        raise


def every(search: Callable[..., PagedList[T]], **query: Any) -> Iterator[T]:
    """Yield the results of an MLflow search across all of its pages."""
    token = None
    while True:
        page = search(**query, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _is_built(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def _build(file: Path) -> None:
    """Create the schema under another name: MLflow's own creation survives no race or kill."""
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.draft")
    lock = file.with_name(f"{file.name}.lock")
    with FileLock(lock):
        if not _is_built(file):
            draft.unlink(missing_ok=True)
            # In memory, the hundreds of schema changes cost no disk syncs.
            with closing(sqlite3.connect(":memory:")) as memory:
                engine = sqlalchemy.create_engine(
                    "sqlite://", creator=lambda: memory, poolclass=sqlalchemy.StaticPool
                )
                _initialize_tables(engine)
                with closing(sqlite3.connect(draft)) as disk:
                    memory.backup(disk)
            # Opening a store adds the default experiment, which is a race too.
            SqlAlchemyStore(sqlite_uri(draft), "./mlruns").engine.dispose()
            draft.replace(file)
    # Whoever still waits on the lock, or takes a new one, finds the store built.
    try:
        lock.unlink(missing_ok=True)
    except PermissionError:  # On Windows, while another process has it open.
        return


def _advice(uri: str, error: Exception) -> str | None:
    where, text = redact(uri), str(error)
    if isinstance(error, ImportError):
        return f"The store {where} needs a driver that is not installed ({text}): install it."
    if "database schema" in text:
        return (
            f"The store {where} was made by another version of MLflow than the installed "
            f"{mlflow.__version__}. If it is older, back it up and run `mlflow db upgrade "
            f"{where}`; if it is newer, run `pip install --upgrade mlflow`."
        )
    if "MLFLOW_ALLOW_FILE_STORE" in text:
        return (
            f"{where} is an old MLflow file store, which MLflow refuses by default. Convert it "
            "with `mlflow migrate-filestore`, choose a database with "
            "MLFLOW_TRACKING_URI=sqlite:///mlflow.db, or set MLFLOW_ALLOW_FILE_STORE=true."
        )
    if "unsupported URI" in text:
        return (
            f"MLflow does not support the tracking URI {where}. Use http(s)://host:port, "
            "sqlite:///file or another database URI."
        )
    return None
