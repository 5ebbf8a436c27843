"""Where a run belongs in a store: its experiment, and the user's own run that it may join."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException

from trackstop.errors import TrackstopError
from trackstop.journal.records import Start
from trackstop.store import sqlite
from trackstop.store.uris import sqlite_file

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    """Looks things up in the store at `where`, which need not be the one a run was started for."""

    client: MlflowClient
    where: str
    notify: Callable[[str], None]

    def run(self, run_id: str | None) -> Run | None:
        """The run, if this store knows it. One that has been deleted is the user's to restore."""
        run = _found(self.client.get_run, run_id)
        if run and run.info.lifecycle_stage != "active":
            self._require_active(self.client.get_experiment(run.info.experiment_id))
            raise self._deleted(f"The run {run_id}", f"runs restore --run-id {run_id}")
        return run

    def host(self, start: Start) -> Run | None:
        """The user's own run, to log to or under. Only `nested` reaches across experiments."""
        host = self.run(start.host_run)
        if start.host_run and host is None:
            self.notify(f"{self.where} has no run {start.host_run}, so this training gets its own.")
        if host and start.experiment is not None and not start.nested:
            theirs = self.client.get_experiment(host.info.experiment_id).name
            if theirs != start.experiment:
                self.notify(
                    f"The run {start.host_run} is in the experiment {theirs!r}, so this training "
                    f"gets its own in {start.experiment!r}. To log to it, leave experiment= out."
                )
                return None
        return host

    def experiment(self, start: Start, host: Run | None) -> str:
        """The id of the run's experiment, which is created if need be."""
        if start.experiment is not None:
            experiment = self._named(start.experiment)
        elif host:
            experiment = self.client.get_experiment(host.info.experiment_id)
        else:
            experiment = self._numbered(start) or self.client.get_experiment("0")
        self._require_active(experiment)
        return str(experiment.experiment_id)

    def _named(self, name: str) -> Experiment:
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            try:
                created = self.client.create_experiment(name, self._artifact_location())
                return self.client.get_experiment(created)
            except MlflowException as error:
                lost_race = error.error_code == "RESOURCE_ALREADY_EXISTS"
                if not (lost_race and (experiment := self.client.get_experiment_by_name(name))):
                    raise
        return experiment

    def _artifact_location(self) -> str | None:
        file = sqlite_file(self.where)
        return sqlite.artifact_root(file) if file else None

    def _numbered(self, start: Start) -> Experiment | None:
        # In another store, the same number is somebody else's experiment.
        wanted, moved = start.experiment_id, start.tracking_uri not in (None, self.where)
        experiment = None if moved else _found(self.client.get_experiment, wanted)
        if wanted not in (None, "0") and experiment is None:
            self.notify(
                f"The experiment id {wanted} does not belong to {self.where}, so the run goes to "
                "the default experiment. Pass experiment= with a name, which holds in any store."
            )
        return experiment

    def _require_active(self, experiment: Experiment) -> None:
        if experiment.lifecycle_stage != "active":
            command = f"experiments restore --experiment-id {experiment.experiment_id}"
            raise self._deleted(f"The experiment {experiment.name!r}", command)

    def _deleted(self, what: str, command: str) -> TrackstopError:
        return TrackstopError(
            f"{what} has been deleted from {self.where}. To restore it, set MLFLOW_TRACKING_URI "
            f"to that store and run `mlflow {command}`."
        )


def _found(get: Callable[[str], T], key: str | None) -> T | None:
    try:
        return get(key) if key else None
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        return None
