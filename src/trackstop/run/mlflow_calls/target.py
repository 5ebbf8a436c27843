"""A tracked run, as MLflow's own calls see it."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

from trackstop.errors import TrackstopError
from trackstop.journal.records import Address, new_token
from trackstop.run.logbook import Logbook
from trackstop.store.uris import resolve_uri

_URI_VARIABLE = "MLFLOW_TRACKING_URI"


@dataclass(eq=False)
class Target:
    """Takes what can go through the journal, and finds the stored run for all else.

    Attributes:
        logbook: The run's.
        uri: Its store, with the credentials.
        is_online: Whether this process has the run delivered.
        locate: Waits until MLflow has the run and what it has logged so far.
        outer_run: The script's own run that was active when the block was entered.
        placeholder_id: Stands for the run's id, which is not known until MLflow has answered.
        seems_ended: From `mlflow.end_run` until the next call that logs, no run is active, so
            that `while mlflow.active_run(): mlflow.end_run()` comes to an end.
    """

    logbook: Logbook
    uri: str = field(repr=False)
    is_online: bool
    locate: Callable[[], Address | None]
    outer_run: object
    placeholder_id: str = field(default_factory=new_token)
    seems_ended: bool = False
    pid: int = field(default_factory=os.getpid)
    thread: int = field(default_factory=threading.get_ident)

    def __post_init__(self) -> None:
        self._undo = ExitStack()
        self._last_read: Any = None

    def placeholder(self) -> Any:
        """As much of a run as MLflow's logging functions read."""
        info = SimpleNamespace(run_id=self.placeholder_id)
        return SimpleNamespace(info=info, inputs=None, outputs=None)

    def stored_run(self) -> Any:
        """The run from its store, which is MLflow's tracking URI from now until the block ends.

        Raises:
            TrackstopError: MLflow does not have the run.
        """
        address = self.locate() if self.is_online else None
        if address is None:
            raise TrackstopError(
                "This call of MLflow's needs the run to be in MLflow, but the run is offline, the "
                "store has not answered, this is not rank 0, or the resume key's run had finished. "
                "Use the calls that log metrics, params, tags and artifacts, which need no store, "
                "or make this one after the block."
            )
        mlflow = sys.modules["mlflow"]
        if resolve_uri() != self.uri:
            chosen = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
            self._undo.callback(_restore_uri, chosen, os.environ.get(_URI_VARIABLE))
            mlflow.set_tracking_uri(self.uri)
        self._last_read = mlflow.MlflowClient().get_run(address.run_id)
        return self._last_read

    def known_run(self) -> Any:
        """The run as it was last read, for calls that need only its id or its place."""
        return self._last_read or self.stored_run()

    def close(self) -> None:
        """Give MLflow its tracking URI back."""
        self._undo.close()


class LazyRun:
    """What `mlflow.active_run()` returns. The first read in a block waits for the store."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The tracked run ends with its own block."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._target.known_run(), name)


def _restore_uri(chosen: str | None, variable: str | None) -> None:
    """`set_tracking_uri` changes the environment too."""
    sys.modules["mlflow"].set_tracking_uri(None if chosen == variable else chosen)
    os.environ.pop(_URI_VARIABLE, None)
    if variable is not None:
        os.environ[_URI_VARIABLE] = variable
