"""Opening an MLflow store without touching MLflow's global state."""

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trackstop.compat.mlflow import SqlStore, sql_store
from trackstop.errors import TrackstopError
from trackstop.store import sqlite
from trackstop.store.client import Client
from trackstop.store.failures import brief
from trackstop.store.unity import UnityCatalogClient
from trackstop.store.uris import (
    has_unity_catalog,
    local_path,
    redact,
    resolve_uri,
    sqlite_file,
    sqlite_uri,
)
from trackstop.system.shell import shell_command

if TYPE_CHECKING:
    from mlflow.store.entities import PagedList

T = TypeVar("T")

_DATABASE = re.compile(r"(sqlite|postgresql|mysql|mssql)[+:]")
_POLL_SECONDS = 0.1
_BUSY_SECONDS = 20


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
    if file is None:
        return _open(uri)
    if not sqlite.is_built(file):
        if not create:
            raise TrackstopError(
                f"There is no MLflow store at {file}. Work in the folder where you trained, or "
                "name the store with tracking_uri, --tracking-uri or MLFLOW_TRACKING_URI."
            )
        sqlite.build(file)
    sqlite.reconnect_when_replaced()
    while create and sqlite.was_just_written(file) and _is_unfinished(uri):
        time.sleep(_POLL_SECONDS)
    if create and not sqlite.is_built(file):  # It was an empty file that nobody went on with.
        sqlite.build(file)
    return _open(uri)


def every(search: Callable[..., "PagedList[T]"], **query: object) -> Iterator[T]:
    """Yield the results of an MLflow search across all of its pages."""
    token = None
    while True:
        page = search(**query, page_token=token)
        yield from page
        if not (token := page.token):
            return


@contextmanager
def default_setting(variable: str, value: str) -> Iterator[None]:
    """Set one of MLflow's environment variables within the block, unless the user has set it."""
    if variable in os.environ:
        yield
        return
    os.environ[variable] = value
    try:
        yield
    finally:
        os.environ.pop(variable, None)


def _open(uri: str) -> MlflowClient:
    try:
        if _DATABASE.match(uri) and (backend := sql_store()):
            _check_database(uri, backend)
        return UnityCatalogClient(uri) if has_unity_catalog(uri) else Client(uri)
    except (MlflowException, ImportError) as error:
        if advice := _advice(uri, error):
            raise TrackstopError(advice) from None
        raise


def _is_unfinished(uri: str) -> bool:
    """Whether an SQLite store lacks what the creation of one ends with: the default experiment."""
    with closing(sqlite3.connect(str(sqlite_file(uri)), timeout=_BUSY_SECONDS)) as database:
        try:
            return database.execute("SELECT 1 FROM experiments").fetchone() is None
        except sqlite3.DatabaseError as error:
            return "no such table" in str(error)


def _check_database(uri: str, backend: SqlStore) -> None:
    """Look at a database before MLflow does.

    MLflow would retry a wrong password for minutes. It would also migrate an older store unasked,
    which no kill may interrupt and which locks the older clients out.
    """
    import sqlalchemy

    try:
        engine = backend.create_engine(uri)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise MlflowException("It is an unsupported URI.") from None
    try:
        is_mlflows = sqlalchemy.inspect(engine).has_table("runs")
        if is_mlflows and not backend.has_all_tables(engine):  # Early releases always say so.
            backend.verify_schema(engine)
    except sqlalchemy.exc.DBAPIError as error:
        raise MlflowException(brief(error.orig or error, uri)) from None
    finally:
        engine.dispose()


def _advice(uri: str, error: Exception) -> str | None:
    where, text = redact(uri), str(error)
    if isinstance(error, ImportError):
        return f"The store {where} needs a driver that is not installed ({text}): install it."
    if "database schema" in text:
        return (
            f"The store {where} was made by another version of MLflow than the installed "
            f"{mlflow.__version__}. If it is older, back it up and run "
            f"`{shell_command('mlflow', 'db', 'upgrade', where)}`; if it is newer, run "
            "`pip install --upgrade mlflow`."
        )
    if "not a database" in text:
        return f"The store {where} is not a database: name another, or move that file away."
    if "MLFLOW_ALLOW_FILE_STORE" in text:
        source = local_path(uri) or Path(uri)
        target = sqlite_uri(source.with_name("mlflow.db"))
        convert = ["mlflow", "migrate-filestore", "--source", str(source), "--target", target]
        move = shell_command("trackstop", "sync", "--tracking-uri", target)
        return (
            f"{where} is an old MLflow file store, which MLflow refuses by default. Convert it "
            f"with `{shell_command(*convert)}`, set MLFLOW_TRACKING_URI to that target, and move "
            f"waiting runs there with `{move}`. Or keep it, and set MLFLOW_ALLOW_FILE_STORE=true."
        )
    if "unsupported URI" in text:
        return (
            f"MLflow does not support the tracking URI {where}. Use http(s)://host:port, "
            "sqlite:///file or another database URI."
        )
    return None
