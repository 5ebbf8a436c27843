"""A local SQLite store: creating it safely, and noticing that its file has been replaced."""

import os
import sqlite3
import time
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient

from trackstop.compat.mlflow import SqlStore, sql_store
from trackstop.store.uris import sqlite_uri

# MLflow's own creation of a store writes to it more often than this.
_QUIET_SECONDS = 5


def is_built(file: Path) -> bool:
    """Whether the file holds a database, or the beginning of one."""
    return file.exists() and file.stat().st_size > 0


def was_just_written(file: Path) -> bool:
    """Whether a script's own MLflow call may be creating this store now."""
    return file.exists() and abs(time.time() - file.stat().st_mtime) < _QUIET_SECONDS


def artifact_root(file: Path) -> str | None:
    """Where new experiments keep their artifacts, if MLflow's place, ./mlruns, is read-only."""
    usual = Path("mlruns")
    if os.access(usual if usual.exists() else usual.parent, os.W_OK):
        return None
    return str(file.with_name("mlruns"))


@cache
def reconnect_when_replaced() -> None:
    """Have a pooled connection opened anew if its file has been deleted and made again.

    MLflow keeps a store's connections for as long as the process lives, as in a notebook.
    """
    from sqlalchemy import Pool, event, exc

    @event.listens_for(Pool, "checkout")
    def require_same_file(connection: Any, record: Any, proxy: Any) -> None:
        if not isinstance(connection, sqlite3.Connection):
            return
        if "trackstop" not in record.info:
            _, _, path = connection.execute("PRAGMA database_list").fetchone()
            record.info["trackstop"] = path, _inode(path)
        path, opened = record.info["trackstop"]
        if _inode(path) not in (opened, None):
            raise exc.DisconnectionError(f"{path} has been replaced.")


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def build(file: Path) -> None:
    """Create an SQLite store, one process at a time."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = file.with_name(f"{file.name}.lock")
    with FileLock(lock):
        if not is_built(file):
            if backend := sql_store():
                _build_atomically(file, backend)
            else:
                MlflowClient(sqlite_uri(file)).search_experiments(max_results=1)
    # Whoever still waits on the lock, or takes a new one, finds the store built.
    with suppress(PermissionError):  # On Windows, while another process has it open.
        lock.unlink(missing_ok=True)


def _build_atomically(file: Path, backend: SqlStore) -> None:
    """Create the schema under another name: MLflow's own creation survives no race or kill."""
    import sqlalchemy

    draft = file.with_name(f"{file.name}.draft")
    for stale in (draft, draft.with_name(f"{draft.name}-journal")):
        stale.unlink(missing_ok=True)
    # In memory, the hundreds of schema changes cost no disk syncs.
    with closing(sqlite3.connect(":memory:")) as memory:
        engine = sqlalchemy.create_engine(
            "sqlite://", creator=lambda: memory, poolclass=sqlalchemy.StaticPool
        )
        backend.create_tables(engine)
        with closing(sqlite3.connect(draft)) as disk:
            memory.backup(disk)
    # Opening a store adds the default experiment, which is a race too.
    backend.open(sqlite_uri(draft), artifact_root(file) or "./mlruns").engine.dispose()
    # A script's own MLflow call may have begun to create the store, and must keep its file.
    if not (was_just_written(file) or is_built(file)):
        draft.replace(file)
    draft.unlink(missing_ok=True)
