"""The run that a framework's own MLflow logger has opened, through that logger's client."""

import logging
from typing import TYPE_CHECKING

from trackstop.events import Result
from trackstop.store.names import run_status

if TYPE_CHECKING:
    from mlflow import MlflowClient

_log = logging.getLogger("trackstop")


def status_of(result: Result) -> str:
    """The status that the logger should end its run with."""
    return run_status(result.reason, has_best=result.best_value is not None)


def can_return(client: "MlflowClient", opened: str, earlier: str) -> bool:
    """Whether a logger that has `opened` a run can go back to the `earlier` one of a checkpoint."""
    from mlflow.exceptions import MlflowException

    if earlier == opened:
        return False
    try:
        return bool(client.get_run(earlier).info.lifecycle_stage == "active")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False


def discard(client: "MlflowClient", run_id: str, *, has_default_params: bool) -> None:
    """End the run that a logger opened before a resume, and delete it if it holds nothing.

    Args:
        client: The logger's.
        run_id: That run.
        has_default_params: Whether the logger writes params to every run, so they do not count.
    """
    client.set_terminated(run_id)
    data = client.get_run(run_id).data
    has_users_params = bool(data.params) and not has_default_params
    if data.metrics or has_users_params or client.list_artifacts(run_id):
        _log.warning(
            "trackstop: training goes on in the checkpoint's MLflow run. What was logged before "
            "the resume stays in run %s.",
            run_id,
        )
    else:
        client.delete_run(run_id)
