"""Where a run comes from and where it belongs, read without a request to MLflow."""

import getpass
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trackstop.compat.mlflow import active_experiment_id
from trackstop.store.uris import redact, resolve_uri

_hosts_in_use: set[str] = set()
_lock = threading.Lock()


@dataclass(frozen=True)
class Host:
    """An MLflow run of the user's, which a training logs to or, if `nested`, under."""

    run_id: str
    nested: bool
    ours_to_end: bool


def find_host(uri: str, run_id: str | None, *, nested: bool) -> Host | None:
    """The run that `run_id` names, the active run, or that of the environment."""
    ours_to_end = False
    # A run that is active in one store means nothing in another.
    if run_id is None and uri == resolve_uri():
        mlflow = sys.modules.get("mlflow")
        if mlflow is not None and (active := mlflow.active_run()):
            run_id = active.info.run_id
        else:  # As with `mlflow.start_run`, a run named by the environment is ours to end.
            run_id, ours_to_end = os.environ.get("MLFLOW_RUN_ID"), True
    if not run_id:
        return None
    if not nested:  # A run holds one training; later ones become its children.
        with _lock:
            nested = run_id in _hosts_in_use
            _hosts_in_use.add(run_id)
    return Host(run_id, nested, ours_to_end)


def default_experiment() -> tuple[str | None, str | None]:
    """The name or the id of the experiment that MLflow's own calls would use."""
    chosen = active_experiment_id()
    if chosen is None and (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return name, None
    return None, chosen or os.environ.get("MLFLOW_EXPERIMENT_ID") or None


def source_tags() -> dict[str, str]:
    """MLflow's usual tags for the user, the script and its git commit."""
    script = sys.argv[0] if sys.argv and sys.argv[0] else "<console>"
    notebook = "ipykernel" in sys.modules and "ipykernel" in script
    tags = {"mlflow.source.name": script, "mlflow.source.type": "NOTEBOOK" if notebook else "LOCAL"}
    with suppress(OSError, KeyError):  # A container's user may have no name.
        tags["mlflow.user"] = getpass.getuser()
    return tags | _git_tags(Path.cwd() if notebook else Path(script).absolute().parent)


@cache
def _git_tags(folder: Path) -> dict[str, str]:
    queries = {
        "commit": ["rev-parse", "HEAD"],
        "branch": ["branch", "--show-current"],
        "repoURL": ["remote", "get-url", "origin"],
    }
    tags = {}
    with suppress(OSError, subprocess.SubprocessError):
        for name, query in queries.items():
            answer = subprocess.run(
                ["git", *query], cwd=folder, capture_output=True, timeout=5, check=True
            )
            if text := answer.stdout.decode(errors="replace").strip():
                tags[f"mlflow.source.git.{name}"] = redact(text)
    return tags
