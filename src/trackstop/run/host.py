"""Where a run belongs, read without a request to MLflow."""

import os
import threading
from dataclasses import dataclass

from trackstop.compat.mlflow import active_experiment_id
from trackstop.run.mlflow_calls.routing import scripts_active_run
from trackstop.store.uris import resolve_uri

_hosts_in_use: set[str] = set()
_lock = threading.Lock()


@dataclass(frozen=True)
class Host:
    """An MLflow run of the user's, which a training logs to or under.

    Attributes:
        is_taken: Whether an earlier training of this process logs to it.
    """

    run_id: str
    is_taken: bool
    ours_to_end: bool


def find_host(uri: str, run_id: str | None, *, nested: bool) -> Host | None:
    """The run that `run_id` names, the active run, or that of the environment."""
    ours_to_end = False
    # A run that is active in one store means nothing in another.
    if run_id is None and uri == resolve_uri():
        if active := scripts_active_run():
            run_id = active.info.run_id
        else:  # As with `mlflow.start_run`, a run named by the environment is ours to end.
            run_id, ours_to_end = os.environ.get("MLFLOW_RUN_ID"), True
    if not run_id:
        return None
    with _lock:
        is_taken = run_id in _hosts_in_use
        if not nested:
            _hosts_in_use.add(run_id)
    return Host(run_id, is_taken, ours_to_end)


def default_experiment() -> tuple[str | None, str | None]:
    """The name or the id of the experiment that MLflow's own calls would use."""
    chosen = active_experiment_id()
    if chosen is None and (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return name, None
    return None, chosen or os.environ.get("MLFLOW_EXPERIMENT_ID") or None
