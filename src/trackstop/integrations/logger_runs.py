"""The run that a framework's own MLflow logger has opened, through that logger's client."""

import logging
from typing import Any

from trackstop.events import Result
from trackstop.store.names import run_status

_log = logging.getLogger("trackstop")


def status_of(result: Result) -> str:
    """The status that the logger should end its run with."""
    return run_status(result.reason, has_best=result.best_value is not None)


def can_return(client: Any, fresh: str, earlier: str | None) -> bool:
    """Whether a logger that has opened `fresh` can go back to the run of a checkpoint."""
    from mlflow.exceptions import MlflowException

    if earlier in (None, fresh):
        return False
    try:
        return bool(client.get_run(earlier).info.lifecycle_stage == "active")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False


def retire(client: Any, fresh: str, *, own_params: bool) -> None:
    """End the run that a logger opened before a resume, and delete it if it holds nothing.

    Args:
        client: The logger's.
        fresh: That run.
        own_params: Whether its params are only those that the logger writes to every run.
    """
    client.set_terminated(fresh)
    data = client.get_run(fresh).data
    if data.metrics or (data.params and not own_params) or client.list_artifacts(fresh):
        _log.warning(
            "trackstop: training goes on in the checkpoint's MLflow run. What was logged before "
            "the resume stays in run %s.",
            fresh,
        )
    else:
        client.delete_run(fresh)
